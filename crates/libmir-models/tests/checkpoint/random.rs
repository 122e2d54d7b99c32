use libmir_models::{Checkpoint, bf16};
use serde_json::json;

use crate::support::{fixture, random, values};

#[test]
fn a_config_is_enough_for_a_model_of_any_size() {
    let llama_8b = json!({
        "model_type": "llama", "vocab_size": 128256, "intermediate_size": 14336,
        "num_key_value_heads": 8,
    });
    let checkpoint = random(&llama_8b, 1).unwrap();
    assert_eq!(checkpoint.spec().parameter_count(), 8_030_261_248);
    assert_eq!(checkpoint.stored_bytes(), 2 * 8_030_261_248);

    let head = checkpoint.matrix(&checkpoint.spec().head).unwrap();
    let mut last = vec![0.0; 16 * 4096];
    head.read_f32(128_240..128_256, 0..4096, &mut last).unwrap();
    let mean = |values: &mut dyn Iterator<Item = f32>| values.sum::<f32>() / last.len() as f32;
    assert!(mean(&mut last.iter().map(|x| x * 64.0)).abs() < 0.02);
    assert!((mean(&mut last.iter().map(|x| x * x * 4096.0)) - 1.0).abs() < 0.03);
    assert!(mean(&mut last.windows(2).map(|pair| pair[0] * pair[1] * 4096.0)).abs() < 0.02);
}

#[test]
fn weights_depend_on_the_seed_and_the_tensor_alone() {
    let read = |seed, name| {
        values(Checkpoint::random(fixture("llama"), seed).unwrap().tensor(name).unwrap())
    };
    assert_eq!(read(1, "lm_head.weight"), read(1, "lm_head.weight"));
    assert_ne!(read(1, "lm_head.weight"), read(2, "lm_head.weight"));
    assert_ne!(read(1, "lm_head.weight"), read(1, "model.embed_tokens.weight"));
}

#[test]
fn every_read_sees_the_same_weights() {
    let checkpoint = Checkpoint::random(fixture("llama"), 3).unwrap();
    let head = checkpoint.matrix(&checkpoint.spec().head).unwrap();
    let mut part = [bf16::NAN; 7];
    head.read_bf16(5..6, 3..10, &mut part).unwrap();
    assert_eq!(part.map(bf16::to_f32), values(head)[5 * 64 + 3..][..7]);
}

#[test]
fn norms_multiply_by_about_one() {
    for name in ["qwen3-yarn", "gemma3-multimodal"] {
        let checkpoint = Checkpoint::random(fixture(name), 0).unwrap();
        let mut weights =
            checkpoint.spec().norms().flat_map(|norm| checkpoint.norm_weights(norm).unwrap());
        assert!(weights.all(|weight| (0.85..1.15).contains(&weight)));
    }
}

#[test]
fn a_tower_may_be_added_before_or_after_quantizing() {
    let (folder, format) = (fixture("../vision"), "affine4-g32".parse().unwrap());
    for dense in [Checkpoint::open(&folder).unwrap(), Checkpoint::random(&folder, 3).unwrap()] {
        let first = dense.clone().with_vision().unwrap().quantize(format).unwrap();
        let last = dense.quantize(format).unwrap().with_vision().unwrap();
        let facts = |checkpoint: &Checkpoint| {
            let (spec, tower) = (checkpoint.spec(), checkpoint.vision().unwrap().clone());
            let matrices = spec.matrices().chain(tower.matrices());
            let matrices = matrices.map(|spec| checkpoint.matrix(spec).unwrap());
            let matrices: Vec<_> =
                matrices.map(|matrix| (matrix.encoding(), values(matrix))).collect();
            (matrices, tower, checkpoint.quantization_notes().to_vec())
        };
        assert_eq!(facts(&first), facts(&last));
    }
}
