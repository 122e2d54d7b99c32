//! The architectures that are read.

use serde_json::json;

use super::adjustments;
use super::names::{self, Name};
use crate::Result;
use crate::config::Config;
use crate::gguf::settings::{Keys, Settings};

const KEY: &str = "general.architecture";

pub(in crate::gguf) struct Architecture {
    pub(in crate::gguf) name: &'static str,
    pub(in crate::gguf) model_type: &'static str,
    /// Those that are a setting as they are, beyond the keys that all architectures have.
    pub(in crate::gguf) keys: Keys,
    /// Sets RoPE, and whatever else follows from the file or is known of the architecture.
    pub(in crate::gguf) settings: fn(&mut Settings) -> Result<()>,
    /// The names that add to `names::MODEL`, or take the place of one there.
    model: &'static [Name],
    /// The same for `names::LAYER`. Of two names, the first counts.
    layer: &'static [&'static [Name]],
}

const QWEN2: Architecture = Architecture {
    name: "qwen2",
    model_type: "qwen2",
    keys: &[],
    settings: |settings| settings.rope(json!({})),
    model: &[],
    layer: &[],
};

const GRANITE: Architecture = Architecture {
    name: "granite",
    model_type: "granite",
    keys: &[
        ("embedding_scale", "embedding_multiplier"),
        ("attention.scale", "attention_multiplier"),
        ("residual_scale", "residual_multiplier"),
        ("logit_scale", "logits_scaling"),
    ],
    settings: adjustments::granite,
    layer: &[names::PAIRED, names::GRANITE_ROUTER, names::MIXTRAL_EXPERTS],
    ..QWEN2
};

const QWEN3_5: Architecture = Architecture {
    name: "qwen35",
    model_type: "qwen3_5_text",
    keys: &[
        ("ssm.group_count", "linear_num_key_heads"),
        ("ssm.time_step_rank", "linear_num_value_heads"),
        ("ssm.state_size", "linear_key_head_dim"),
        ("ssm.conv_kernel", "linear_conv_kernel_dim"),
        ("expert_shared_feed_forward_length", "shared_expert_intermediate_size"),
    ],
    settings: adjustments::hybrid,
    model: names::OFFSET_MODEL,
    layer: &[
        names::OFFSET_NORMS,
        names::QWEN3_5_DELTA,
        names::QWEN_EXPERTS,
        names::QWEN_SHARED_EXPERT,
    ],
};

const GLM4_MOE: Architecture = Architecture {
    name: "glm4moe",
    model_type: "glm4_moe",
    keys: &[
        ("leading_dense_block_count", "first_k_dense_replace"),
        ("expert_shared_count", "n_shared_experts"),
        ("expert_group_count", "n_group"),
        ("expert_group_used_count", "topk_group"),
        ("expert_weights_scale", "routed_scaling_factor"),
    ],
    settings: adjustments::glm4_moe,
    layer: &[names::QWEN_EXPERTS, names::DEEPSEEK_EXPERTS],
    ..QWEN2
};

const WINDOW: Keys = &[("attention.sliding_window", "sliding_window")];

static ARCHITECTURES: &[Architecture] = &[
    Architecture {
        name: "llama",
        model_type: "llama",
        settings: adjustments::llama,
        layer: &[names::PAIRED, names::MIXTRAL_EXPERTS],
        ..QWEN2
    },
    Architecture {
        name: "mistral3",
        model_type: "ministral3",
        settings: adjustments::ministral3,
        layer: &[names::PAIRED],
        ..QWEN2
    },
    Architecture { name: "smollm3", model_type: "smollm3", layer: &[names::PAIRED], ..QWEN2 },
    GRANITE,
    Architecture { name: "granitemoe", model_type: "granitemoe", ..GRANITE },
    Architecture {
        name: "phi3",
        model_type: "phi3",
        keys: WINDOW,
        layer: &[names::FUSED],
        ..QWEN2
    },
    Architecture { name: "olmo2", model_type: "olmo2", settings: adjustments::olmo, ..QWEN2 },
    QWEN2,
    Architecture { name: "qwen3", model_type: "qwen3", ..QWEN2 },
    Architecture {
        name: "qwen3moe",
        model_type: "qwen3_moe",
        settings: adjustments::qwen3_moe,
        layer: &[names::QWEN_EXPERTS],
        ..QWEN2
    },
    QWEN3_5,
    Architecture { name: "qwen35moe", model_type: "qwen3_5_moe_text", ..QWEN3_5 },
    // The converter sorts its inputs by kind, as Qwen3.5 has them.
    Architecture {
        name: "qwen3next",
        model_type: "qwen3_5_moe_text",
        layer: &[
            names::OFFSET_NORMS,
            names::QWEN3_NEXT_DELTA,
            names::QWEN_EXPERTS,
            names::QWEN_SHARED_EXPERT,
        ],
        ..QWEN3_5
    },
    Architecture {
        name: "gemma3",
        model_type: "gemma3_text",
        keys: &[("final_logit_softcapping", "final_logit_softcapping")],
        settings: adjustments::gemma3,
        model: names::OFFSET_MODEL,
        layer: &[names::OFFSET_NORMS],
    },
    Architecture {
        name: "gemma4",
        model_type: "gemma4_text",
        keys: &[
            ("final_logit_softcapping", "final_logit_softcapping"),
            ("attention.key_length_swa", "head_dim"),
            ("attention.shared_kv_layers", "num_kv_shared_layers"),
            ("embedding_length_per_layer_input", "hidden_size_per_layer_input"),
            ("expert_used_count", "top_k_experts"),
        ],
        settings: adjustments::gemma4,
        model: names::GEMMA4_MODEL,
        layer: &[names::GEMMA4],
    },
    Architecture {
        name: "gpt-oss",
        model_type: "gpt_oss",
        keys: &[("expert_feed_forward_length", "intermediate_size")],
        settings: adjustments::gpt_oss,
        layer: &[names::GPT_OSS],
        ..QWEN2
    },
    Architecture {
        name: "glm4",
        model_type: "glm4",
        settings: adjustments::glm4,
        layer: &[names::GLM4_NORMS, names::FUSED],
        ..QWEN2
    },
    GLM4_MOE,
    Architecture {
        name: "deepseek2",
        model_type: "deepseek_v3",
        settings: adjustments::deepseek,
        layer: &[names::LATENT, names::QWEN_EXPERTS, names::DEEPSEEK_EXPERTS],
        ..GLM4_MOE
    },
    Architecture {
        name: "minimax-m2",
        model_type: "minimax_m2",
        settings: adjustments::minimax,
        layer: &[names::MIXTRAL_EXPERTS],
        ..QWEN2
    },
];

impl Architecture {
    /// The one that a file's keys name.
    pub(in crate::gguf) fn of(keys: &Config) -> Result<&'static Self> {
        let name =
            keys.text(KEY)?.ok_or_else(|| keys.invalid(KEY, "the name of an architecture"))?;
        ARCHITECTURES.iter().find(|known| known.name == name).ok_or_else(|| {
            let mut names = Vec::from_iter(ARCHITECTURES.iter().map(|known| known.name));
            names.sort_unstable();
            keys.unsupported(KEY, format!("architectures: {}", names.join(", ")))
        })
    }

    /// What a tensor of a layer was, and the end that its names lack there.
    pub(in crate::gguf) fn in_layer<'a>(&self, tensor: &'a str) -> Option<(&Name, &'a str)> {
        find(self.layer.iter().copied().flatten().chain(names::LAYER), tensor)
    }

    /// The same for any other tensor.
    pub(in crate::gguf) fn outside_layers<'a>(&self, tensor: &'a str) -> Option<(&Name, &'a str)> {
        find(self.model.iter().chain(names::MODEL), tensor)
    }
}

fn find<'a, 'b>(
    mut names: impl Iterator<Item = &'a Name>,
    tensor: &'b str,
) -> Option<(&'a Name, &'b str)> {
    names.find_map(|name| {
        let end = tensor.strip_prefix(name.stored)?;
        matches!(end, "" | ".weight" | ".bias").then_some((name, end))
    })
}
