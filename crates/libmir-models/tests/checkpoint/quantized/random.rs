use std::fs;

use libmir_models::{Checkpoint, Encoding, Matrix, Quantization};
use serde_json::{Value, json};

use super::{
    formulas::{assert_close, decode},
    synthetic::{config, up},
};
use crate::support::{fixture, random, values};

const SHAPE: [usize; 2] = [128, 512];

/// A mean of half a code would outgrow the noise in a wide product.
fn assert_keeps_variance(matrix: Matrix) {
    let values = values(matrix);
    assert_close(&values, &decode(matrix));
    let unit = values.iter().map(|value| value * (matrix.columns() as f32).sqrt());
    let mean = unit.clone().sum::<f32>() / values.len() as f32;
    let variance = unit.map(|value| value * value).sum::<f32>() / values.len() as f32;
    assert!(mean.abs() < 0.04 && (0.5..2.0).contains(&variance), "{matrix:?}: {mean}, {variance}");
}

#[test]
fn random_codes_have_no_mean_and_keep_the_variance() {
    for format in Quantization::all() {
        let checkpoint = random(&config(SHAPE, Value::Null), 1).unwrap().quantize(format).unwrap();
        assert_keeps_variance(up(&checkpoint));
    }
    for settings in [
        json!({"quant_method": "gptq", "bits": 2, "group_size": 32}),
        json!({"quant_method": "awq"}),
        json!({"quant_method": "fp8"}),
        json!({"quant_method": "fp8", "weight_block_size": [128, 128]}),
    ] {
        assert_keeps_variance(up(&random(&config(SHAPE, settings), 1).unwrap()));
    }
}

#[test]
fn random_codes_depend_on_the_seed_and_the_row_alone() {
    let open =
        |seed| random(&config([130, 75], json!({"bits": 3, "group_size": 75})), seed).unwrap();
    let codes = |seed, rows| up(&open(seed)).read_quantized(rows).unwrap().codes;
    assert_eq!(codes(1, 0..130)[67 * 8..], codes(1, 67..130));
    assert_ne!(codes(1, 0..1), codes(1, 1..2));
    assert_ne!(codes(1, 0..1), codes(2, 0..1));
    assert_close(&values(up(&open(1))), &decode(up(&open(1))));
}

#[test]
fn a_config_alone_gives_the_encodings_that_its_tool_wrote() {
    for folder in fs::read_dir(fixture("")).unwrap().map(|entry| entry.unwrap().path()) {
        let (stored, random) =
            (Checkpoint::open(&folder).unwrap(), Checkpoint::random(&folder, 0).unwrap());
        for (spec, twin) in stored.spec().matrices().zip(random.spec().matrices()) {
            let [stored, random]: [Encoding; 2] =
                [stored.matrix(spec), random.matrix(twin)].map(|one| one.unwrap().encoding());
            // MLX does not list the modules that it was told to skip, nor a sigmoid router, which it cannot pack.
            let is_router =
                folder.ends_with("mlx-glm4-moe-lite") && spec.name.ends_with(".gate.weight");
            let is_skipped =
                stored == Encoding::Dense && (is_router || folder.ends_with("mlx-affine-mixed"));
            assert!(random == stored || is_skipped, "{} in {}", spec.name, folder.display());
        }
    }
}
