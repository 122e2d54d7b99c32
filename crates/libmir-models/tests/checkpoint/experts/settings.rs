use libmir_models::{DecoderSpec, Encoding, RopeScaling, Weighting};
use serde_json::{Value, json};

use super::routed;
use crate::support::{assert_mentions, random, spec};

fn gemma4(mut settings: Value) -> libmir_models::Result<DecoderSpec> {
    settings["hidden_size_per_layer_input"] = json!(0);
    spec("gemma4_text", settings)
}

#[test]
fn published_models_have_their_published_sizes() {
    let qwen = json!({"num_hidden_layers": 48, "head_dim": 128});
    let gpt_oss = json!({"num_hidden_layers": 24, "num_local_experts": 32});
    for (family, settings, total, active) in [
        ("mixtral", json!({}), 46_702_792_704, 12_879_925_248),
        ("qwen3_moe", qwen, 30_532_122_624, 3_353_032_704),
        ("gpt_oss", gpt_oss, 20_914_757_184, 4_187_440_704),
    ] {
        let spec = spec(family, settings).unwrap();
        assert_eq!((spec.parameter_count(), spec.active_parameter_count()), (total, active));
    }
}

#[test]
fn mxfp4_settings_quantize_the_experts_alone() {
    let settings = json!({
        "model_type": "gpt_oss", "num_hidden_layers": 1, "num_local_experts": 4,
        "quantization_config": {"quant_method": "mxfp4"},
    });
    let checkpoint = random(&settings, 0).unwrap();
    for matrix in checkpoint.spec().matrices() {
        let expected =
            if matrix.name.contains("experts") { Encoding::MxFp4 } else { Encoding::Dense };
        assert_eq!(checkpoint.matrix(matrix).unwrap().encoding(), expected, "{}", matrix.name);
    }
}

#[test]
fn qwen_chooses_its_routed_layers_and_their_weighting() {
    let settings = json!({
        "num_hidden_layers": 6, "num_local_experts": 9, "decoder_sparse_step": 2,
        "mlp_only_layers": [3],
    });
    let spec = spec("qwen3_moe", settings).unwrap();
    let experts = spec.layers.iter().map(|layer| layer.feed_forward.routed());
    let counts: Vec<_> = experts.map(|routed| routed.map_or(0, |one| one.experts.len())).collect();
    assert_eq!(counts, [0, 9, 0, 0, 0, 9]);
    assert_eq!(routed(&spec, 1).router.weighting, Weighting::AmongAll);
}

#[test]
fn a_stated_scaling_inherits_nothing_from_the_default_one() {
    let truncates = |mut settings: Value| {
        settings["num_hidden_layers"] = json!(1);
        let scaling =
            spec("gpt_oss", settings).unwrap().layers[0].attention().unwrap().rope.scaling;
        let RopeScaling::Yarn { truncate, .. } = scaling else { panic!("{scaling:?}") };
        truncate
    };
    assert!(!truncates(json!({})));
    assert!(truncates(json!({"rope_scaling": {"rope_type": "yarn", "factor": 4}})));
}

#[test]
fn both_spellings_of_full_layers_agree() {
    let sizes = json!({"head_dim": 128, "num_key_value_heads": 2});
    let older = json!({
        "num_hidden_layers": 8, "attention_k_eq_v": true, "global_head_dim": 128,
        "num_global_key_value_heads": 2,
    });
    let newer = json!({
        "num_hidden_layers": 8, "attention_k_eq_v": true,
        "per_layer_config": {"05": sizes, "07": sizes},
    });
    let spec = gemma4(older).unwrap();
    assert_eq!(spec, gemma4(newer).unwrap());
    let layers = spec.layers[4..].iter().map(|layer| layer.attention().unwrap());
    let layers = layers.map(|one| (one.window, one.kv_heads, one.head_size, one.key == one.value));
    let (sliding, full) = ((Some(512), 4, 256, false), (None, 2, 128, true));
    assert_eq!(layers.collect::<Vec<_>>(), [sliding, full, sliding, full]);
}

#[test]
fn full_layers_keep_their_kv_heads_unless_keys_are_values() {
    let spec = gemma4(json!({"num_global_key_value_heads": 1})).unwrap();
    let full = spec.layers[5].attention().unwrap();
    assert_eq!((full.kv_heads, full.head_size), (4, 512));
    let frequencies = full.rope.frequencies();
    assert_eq!(
        (frequencies.len(), frequencies.iter().position(|&one| one == 0.0)),
        (256, Some(64))
    );
}

#[test]
fn gemma_4_has_layer_inputs_unless_it_says_otherwise_and_refuses_other_settings_by_name() {
    assert_eq!(spec("gemma4", json!({})).unwrap().layer_inputs.unwrap().norm.size, 256);
    for (key, value) in [
        ("use_bidirectional_attention", json!("all")),
        ("per_layer_config", json!({"05": {"intermediate_size": 64}})),
    ] {
        let refusal = gemma4(json!({key: value})).unwrap_err().to_string();
        assert_mentions(&refusal, &[key, &value.to_string(), "not supported"]);
    }
}

#[test]
fn gemma_4s_last_layers_read_the_keys_of_the_last_earlier_layer_of_their_kind() {
    let settings = |shared| json!({"num_hidden_layers": 12, "num_kv_shared_layers": shared, "use_double_wide_mlp": true});
    let layers = gemma4(settings(3)).unwrap().layers;
    let lenders: Vec<_> =
        layers[8..].iter().map(|layer| layer.attention().unwrap().shares).collect();
    assert_eq!(lenders, [None, Some(8), Some(8), Some(5)]);
    assert_eq!(layers[11].attention().unwrap().key, layers[5].attention().unwrap().key);
    let width = |index: usize| layers[index].feed_forward.dense().unwrap().up.weight.rows;
    assert_eq!(width(9), 2 * width(8));
    for shared in [7, 12] {
        assert_mentions(
            &gemma4(settings(shared)).unwrap_err().to_string(),
            &["num_kv_shared_layers"],
        );
    }
}

#[test]
fn impossible_routing_is_refused() {
    for (family, key, value) in [
        ("mixtral", "num_local_experts", json!(0)),
        ("mixtral", "num_local_experts", json!(1025)),
        ("mixtral", "num_experts_per_tok", json!(0)),
        ("mixtral", "num_experts_per_tok", json!(9)),
        ("qwen3_moe", "moe_intermediate_size", json!(1_u64 << 40)),
        ("qwen3_moe", "decoder_sparse_step", json!(0)),
        ("qwen3_moe", "mlp_only_layers", json!([-1])),
        ("granitemoe", "logits_scaling", json!(0)),
        ("gpt_oss", "swiglu_limit", json!(-7)),
    ] {
        let refusal = spec(family, json!({key: value})).unwrap_err().to_string();
        assert_mentions(&refusal, &[key, &value.to_string()]);
    }
    let refusal = gemma4(json!({"enable_moe_block": true})).unwrap_err().to_string();
    assert_mentions(&refusal, &["`num_experts`", "missing"]);
}
