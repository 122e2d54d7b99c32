use libmir_models::{Activation, FeedForwardSpec};
use serde_json::{Value, json};

use crate::support::{assert_mentions, spec};

fn windows(model_type: &str, mut settings: Value) -> Vec<Option<usize>> {
    settings["num_hidden_layers"] = 2.into();
    spec(model_type, settings)
        .unwrap()
        .layers
        .iter()
        .map(|layer| layer.attention().unwrap().window)
        .collect()
}

fn refusal(model_type: &str, settings: Value) -> String {
    spec(model_type, settings).unwrap_err().to_string()
}

#[test]
fn an_unknown_architecture_is_refused_with_the_known_ones() {
    assert_mentions(&refusal("mamba", json!({})), &["\"mamba\"", "mistral, mistral3, mixtral"]);
    assert_mentions(
        &refusal("gemma3", json!({"text_config": {"model_type": "gemma2"}})),
        &["gemma2"],
    );
}

#[test]
fn settings_that_would_change_the_result_are_refused_by_name() {
    for (key, value) in [
        ("attn_logit_softcapping", json!(50.0)),
        ("use_bidirectional_attention", json!(true)),
        ("is_causal", json!(false)),
        ("rope_interleaved", json!(true)),
        ("per_layer_config", json!({"05": {"head_dim": 512}})),
        ("hidden_activation", json!("gelu")),
        ("layer_types", json!(["linear_attention"])),
        ("architectures", json!(["Gemma3TextForSequenceClassification"])),
    ] {
        let parts = [key, &value.to_string(), "not supported"];
        assert_mentions(&refusal("gemma3_text", json!({key: value})), &parts);
        assert_mentions(&refusal("gemma3", json!({"text_config": {key: value}})), &parts);
    }
}

#[test]
fn settings_that_are_off_or_harmless_change_nothing() {
    let settings = json!({
        "attn_logit_softcapping": null, "rope_interleaved": false, "rope_scaling": null,
        "head_dim": null,
        "pretraining_tp": 2, "attention_dropout": 0.1, "sliding_window": 8, "hidden_size": 4096.0,
    });
    assert_eq!(spec("llama", settings).unwrap(), spec("llama", json!({})).unwrap());
}

#[test]
fn absurd_sizes_are_refused() {
    for key in [
        "vocab_size",
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
        "num_key_value_heads",
        "head_dim",
        "max_position_embeddings",
        "sliding_window",
    ] {
        for value in [json!(0), json!(-1), json!(1.5), json!("8"), json!(1_u64 << 40), json!(1e300)]
        {
            assert_mentions(&refusal("mistral", json!({key: value})), &[key, &value.to_string()]);
        }
    }
}

#[test]
fn settings_at_odds_are_refused() {
    for (settings, key) in [
        (json!({"num_key_value_heads": 3}), "num_key_value_heads"),
        (json!({"head_dim": 63}), "head_dim"),
        (json!({"head_dim": null, "hidden_size": 4}), "head_dim"),
        (json!({"layer_types": ["full_attention"]}), "a list of 26 layers"),
        (json!({"sliding_window": null}), "sliding_window"),
        (json!({"sliding_window_pattern": 0}), "sliding_window_pattern"),
        (json!({"rms_norm_eps": -1}), "rms_norm_eps"),
    ] {
        assert_mentions(&refusal("gemma3_text", settings), &[key]);
    }
}

#[test]
fn each_family_chooses_its_sliding_layers() {
    let mixed = json!(["sliding_attention", "full_attention"]);
    assert_eq!(windows("mistral", json!({})), [Some(4096); 2]);
    assert_eq!(windows("mistral", json!({"sliding_window": null})), [None; 2]);
    assert_eq!(windows("mistral", json!({"layer_types": mixed})), [Some(4096), None]);
    assert_eq!(windows("qwen2", json!({"max_window_layers": 1})), [None; 2]);
    assert_eq!(
        windows("qwen3", json!({"max_window_layers": 1, "use_sliding_window": true})),
        [None, Some(4096)]
    );
    assert_eq!(windows("gemma3_text", json!({"sliding_window_pattern": 2})), [Some(4096), None]);
}

#[test]
fn the_sparse_config_of_gemma_3_4b_takes_the_family_defaults() {
    let text_config = json!({
        "model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240,
        "num_hidden_layers": 34, "sliding_window": 1024,
    });
    let spec = spec("gemma3", json!({"text_config": text_config})).unwrap();
    let (local, global) =
        (spec.layers[0].attention().unwrap(), spec.layers[5].attention().unwrap());
    assert_eq!((local.query_heads, local.kv_heads, local.head_size), (8, 4, 256));
    assert_eq!((local.window, local.rope.theta, local.scale), (Some(1024), 1e4, 0.0625));
    assert_eq!((global.window, global.rope.theta), (None, 1e6));
    let FeedForwardSpec::Dense(mlp) = &spec.layers[0].feed_forward else { panic!("not dense") };
    assert_eq!(mlp.activation, Activation::GeluTanh);
    assert_eq!(spec.parameter_count(), 3_880_263_168);
}
