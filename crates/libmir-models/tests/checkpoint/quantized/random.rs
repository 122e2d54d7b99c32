use libmir_models::{Checkpoint, Encoding, Matrix, Quantization};
use serde_json::{Value, json};

use super::{
    formulas::{assert_close, decode},
    synthetic::{config, up},
};
use crate::support::{configured_fixtures, random, values};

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
fn random_codes_are_those_of_gaussian_weights() {
    // The fourth moment over the square of the second is 3 for a Gaussian, and 1.8 for even codes.
    // Clipping at the largest code lowers it, and the spread of the scales raises it.
    for format in Quantization::all() {
        let checkpoint = random(&config(SHAPE, Value::Null), 1).unwrap().quantize(format).unwrap();
        let values = values(up(&checkpoint));
        let moment = |power| values.iter().map(|&it| f64::from(it).powi(power)).sum::<f64>();
        let kurtosis = moment(4) * values.len() as f64 / moment(2).powi(2);
        assert!((2.5..4.5).contains(&kurtosis), "{format:?}: {kurtosis}");
    }
}

#[test]
fn random_fp8_codes_use_all_their_bits() {
    let checkpoint = random(&config([1024, 1024], json!({"quant_method": "fp8"})), 1).unwrap();
    let words = up(&checkpoint).read_quantized(0..1024).unwrap().codes;
    let mut counts = [0_u32; 256];
    words.iter().flat_map(|it| it.to_le_bytes()).for_each(|code| counts[usize::from(code)] += 1);
    for half in counts.chunks(128) {
        // The last code is NaN, and the one before it 448.
        assert!(half[127] == 0 && half[126] > 0, "{half:?}");
        assert!(half.chunks(8).all(|exponent| exponent.iter().sum::<u32>() > 0), "{half:?}");
    }
    // Quantized Gaussian weights have about 6.5 bits of entropy in a code.
    let shares =
        counts.iter().filter(|&&count| count > 0).map(|&it| f64::from(it) / 1024.0 / 1024.0);
    let entropy: f64 = shares.map(|share| -share * share.log2()).sum();
    assert!((6.4..6.7).contains(&entropy), "{entropy}");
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
    for folder in configured_fixtures() {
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
