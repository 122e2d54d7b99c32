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
fn weights_are_gaussian_near_zero_and_in_the_tails() {
    let checkpoint = random(&json!({"model_type": "llama"}), 1).unwrap();
    let mut weights = vec![0.0; 2048 * 4096];
    let head = checkpoint.matrix(&checkpoint.spec().head).unwrap();
    head.read_f32(0..2048, 0..4096, &mut weights).unwrap();
    let mut counts = [0_u32; 256];
    weights.iter().for_each(|weight| counts[(weight.abs().to_bits() >> 23) as usize] += 1);

    // The deviation is 2^-6. A share is erf(2^power / √2), the chance of a lesser magnitude.
    let shares = [
        (-17, 6.087_38e-6),
        (-12, 1.947_96e-4),
        (-8, 3.116_73e-3),
        (-4, 0.049_835_3),
        (-1, 0.382_924_9),
        (0, 0.682_689_5),
        (1, 0.954_499_7),
        (2, 0.999_936_66),
    ];
    for (power, share) in shares {
        let count: u32 = counts[..(127 - 6 + power) as usize].iter().sum();
        let expected = share * weights.len() as f64;
        let error = (f64::from(count) - expected) / (expected * (1.0 - share)).sqrt();
        assert!(error.abs() < 4.0, "{count} below 2^{power}, not {expected}");
    }
    let largest = weights.iter().fold(0.0, |most, weight| weight.abs().max(most)) * 64.0;
    assert!((4.8..6.5).contains(&largest), "{largest}");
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
    let whole = values(head);
    for columns in [3..10, 1..3, 4..8, 7..64] {
        let mut part = vec![bf16::NAN; 100 * columns.len()];
        head.read_bf16(0..100, columns.clone(), &mut part).unwrap();
        let expected = whole.chunks(64).take(100).flat_map(|row| &row[columns.clone()]);
        assert!(part.into_iter().map(bf16::to_f32).eq(expected.copied()), "{columns:?}");
    }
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
