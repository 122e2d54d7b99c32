//! Random weights measure a routed model's speed only if tokens spread over its experts.

use std::{collections::HashSet, fs};

use libmir_models::Checkpoint;
use libmir_reference::best_candidates;
use libmir_runtime::backend::{Input, Positions, Readback};
use serde_json::{Value, json};

use crate::support::{options, run, sequence, session, table};

const HIDDEN_SIZE: usize = 96;
const EXPERTS: usize = 16;
const SELECTED: usize = 2;
const TOKENS: usize = 48;

/// A narrow model of the depth of a published one.
fn random(mut config: Value, layers: usize) -> Checkpoint {
    let sizes = json!({
        "vocab_size": 4096, "hidden_size": HIDDEN_SIZE, "num_hidden_layers": layers,
        "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "global_head_dim": 32,
        "intermediate_size": 32, "moe_intermediate_size": 32, "num_local_experts": EXPERTS,
        "num_experts_per_tok": SELECTED, "top_k_experts": SELECTED,
    });
    config.as_object_mut().unwrap().extend(sizes.as_object().unwrap().clone());
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    Checkpoint::random(folder, 1).unwrap()
}

/// The tokens of greedy decoding, and the last layer's output for each, up to a factor.
fn decode(checkpoint: &Checkpoint) -> (Vec<u32>, Vec<Vec<f32>>) {
    let mut session = session(checkpoint, options());
    let weights = checkpoint.norm_weights(&checkpoint.spec().final_norm).unwrap();
    let step = |count| {
        let (input, table) =
            (if count == 1 { Input::Tokens(&[7]) } else { Input::Sampled }, table(0, count));
        let output =
            run(&mut session, &[sequence(0, input, &table)], Readback::Hidden(Positions::Last));
        let residual = output.values.iter().zip(&weights).map(|(value, weight)| value / weight);
        (output.tokens[0], residual.collect())
    };
    (1..=TOKENS).map(step).unzip()
}

/// Tokens are most alike after the last layer, so its router is tried on that layer's output.
fn assert_spreads(checkpoint: &Checkpoint) {
    let routed = checkpoint.spec().layers.last().unwrap().feed_forward.routed().unwrap();
    let mut router = [0.0; EXPERTS * HIDDEN_SIZE];
    let matrix = checkpoint.matrix(&routed.router.projection.weight).unwrap();
    matrix.read_f32(0..EXPERTS, 0..HIDDEN_SIZE, &mut router).unwrap();
    let (tokens, residuals) = decode(checkpoint);
    let mut loads = [0; EXPERTS];
    for residual in residuals {
        assert!(residual.iter().all(|value| value.is_finite()));
        let logit = |row: &[f32]| row.iter().zip(&residual).map(|(a, b)| a * b).sum();
        let logits: Vec<f32> = router.chunks(HIDDEN_SIZE).map(logit).collect();
        best_candidates(&logits, SELECTED).iter().for_each(|best| loads[best.token as usize] += 1);
    }
    assert!(tokens.iter().collect::<HashSet<_>>().len() > TOKENS / 2, "{tokens:?}");
    assert!(loads.iter().all(|&load| load <= 4 * TOKENS * SELECTED / EXPERTS), "{loads:?}");
}

#[test]
fn gpt_oss_in_mxfp4() {
    let config = json!({"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}});
    assert_spreads(&random(config, 24));
}

#[test]
fn qwen3_in_affine_codes() {
    let checkpoint = random(json!({"model_type": "qwen3_moe", "norm_topk_prob": true}), 48);
    assert_spreads(&checkpoint.quantize("affine4-g32".parse().unwrap()).unwrap());
}

#[test]
fn gemma_4_with_its_tied_head_in_nvfp4() {
    let config = json!({
        "model_type": "gemma4_text", "hidden_size_per_layer_input": 0, "enable_moe_block": true,
        "attention_k_eq_v": true,
    });
    assert_spreads(&random(config, 30).quantize("nvfp4".parse().unwrap()).unwrap());
}
