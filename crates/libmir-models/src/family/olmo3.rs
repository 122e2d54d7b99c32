use serde_json::json;

use super::{Blueprint, Every, Rotation, SlidingLayers, Switch, olmo2::OLMO2};

pub(super) const OLMO3: Blueprint = Blueprint {
    model_type: "olmo3",
    defaults: || {
        let mut defaults = (OLMO2.defaults)();
        defaults["rope_theta"] = json!(500000);
        defaults["sliding_window"] = json!(4096);
        defaults["sliding_window_pattern"] = json!(4);
        defaults
    },
    sliding: Some((Switch::On, SlidingLayers::Except(Every::Nth("sliding_window_pattern")))),
    rotation: Rotation { local_theta: Some("rope_theta"), ..OLMO2.rotation },
    ..OLMO2
};
