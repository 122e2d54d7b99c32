use libmir_models::{RopeScaling, RopeSpec};
use serde_json::{Value, json};

use crate::support::{assert_mentions, spec};

fn ropes(model_type: &str, settings: Value) -> Vec<RopeSpec> {
    spec(model_type, settings)
        .unwrap()
        .layers
        .iter()
        .map(|layer| layer.attention().unwrap().rope)
        .collect()
}

#[test]
fn frequencies_fall_by_powers_of_theta() {
    let rope = |scaling| RopeSpec::new(6, 64.0, scaling);
    assert_eq!(rope(RopeScaling::None).frequencies(), [1.0, 0.25, 0.0625]);
    assert_eq!(rope(RopeScaling::Linear { factor: 2.0 }).frequencies(), [0.5, 0.125, 0.03125]);
    assert_eq!(rope(RopeScaling::None).amplitude(), 1.0);
}

#[test]
fn old_and_new_spellings_agree() {
    let expected = RopeSpec::new(64, 500.0, RopeScaling::Linear { factor: 2.0 });
    for settings in [
        json!({
            "rope_theta": 500, "partial_rotary_factor": 0.5,
            "rope_scaling": {"type": "linear", "factor": 2},
        }),
        json!({"rope_parameters": {
            "rope_type": "linear", "factor": 2.0, "rope_theta": 500.0, "partial_rotary_factor": 0.5,
        }}),
    ] {
        assert_eq!(ropes("llama", settings)[0], expected);
    }
}

#[test]
fn each_layer_type_has_its_own_rotation() {
    let old = json!({
        "rope_theta": 900, "rope_local_base_freq": 50,
        "rope_scaling": {"rope_type": "linear", "factor": 8},
    });
    let new = json!({"rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8, "rope_theta": 900},
        "sliding_attention": {"rope_type": "default", "rope_theta": 50},
    }});
    let local = RopeSpec::new(256, 50.0, RopeScaling::None);
    let global = RopeSpec::new(256, 900.0, RopeScaling::Linear { factor: 8.0 });
    for settings in [old, new] {
        assert_eq!(ropes("gemma3_text", settings)[4..7], [local, global, local]);
    }
}

#[test]
fn yarn_added_to_a_config_stretches_its_context() {
    let settings = json!({
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
        "rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 32768},
    });
    let spec = spec("qwen2", settings).unwrap();
    let rope = spec.layers[0].attention().unwrap().rope;
    assert_eq!((spec.max_context, rope.theta), (131_072, 1e6));
    assert!((rope.amplitude() - 1.138_629_4).abs() < 1e-6);
}

#[test]
fn yarn_takes_its_amplitude_from_mscale() {
    let settings = json!({"rope_scaling": {
        "type": "yarn", "factor": 40, "mscale": 0.7, "mscale_all_dim": 0.7,
    }});
    assert_eq!(ropes("llama", settings)[0].amplitude(), 1.0);
}

#[test]
fn unknown_and_incomplete_scalings_are_refused() {
    for (settings, cause) in [
        (json!({"rope_scaling": {"type": "dynamic", "factor": 2}}), "dynamic"),
        (json!({"rope_parameters": {"rope_type": "longrope"}}), "longrope"),
        (json!({"rope_parameters": {"full_attention": {"rope_type": "mrope"}}}), "mrope"),
        (json!({"rope_scaling": {"factor": 2}}), "`rope_type`"),
        (json!({"rope_scaling": {"type": "linear"}}), "`factor`"),
        (json!({"rope_scaling": {"type": "llama3", "factor": 8}}), "`low_freq_factor`"),
        (json!({"partial_rotary_factor": 1.5}), "`partial_rotary_factor`"),
        (json!({"rope_theta": 0}), "`rope_theta`"),
    ] {
        assert_mentions(&spec("llama", settings).unwrap_err().to_string(), &[cause]);
    }
}

#[test]
fn longrope_ends_the_context_where_its_long_factors_would_begin() {
    let phi = |kind: &str, factors: Vec<f32>| {
        let scaling = json!({"type": kind, "short_factor": factors});
        spec("phi3", json!({"max_position_embeddings": 131072, "rope_scaling": scaling}))
    };
    for kind in ["longrope", "su", "yarn"] {
        assert_eq!(phi(kind, vec![2.0; 48]).unwrap().max_context, 4096);
    }
    for factors in [vec![2.0; 47], vec![0.0; 48]] {
        let refusal = phi("longrope", factors).unwrap_err().to_string();
        assert_mentions(&refusal, &["short_factor", "48 positive numbers"]);
    }
}
