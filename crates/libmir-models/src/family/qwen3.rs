use super::{Blueprint, HeadNorms, Norms, Switch, qwen2::QWEN2};

pub(super) const QWEN3: Blueprint = Blueprint {
    model_type: "qwen3",
    defaults: || {
        let mut defaults = (QWEN2.defaults)();
        defaults["head_dim"] = 128.into();
        defaults
    },
    query_key_value_bias: Switch::Setting("attention_bias"),
    output_bias: Switch::Setting("attention_bias"),
    norms: Norms { heads: HeadNorms::EachHead(Switch::On), ..QWEN2.norms },
    ..QWEN2
};
