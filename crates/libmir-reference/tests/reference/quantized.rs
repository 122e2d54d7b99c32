//! Weights that are quantized at load. Those that come quantized are among the fixtures.

use libmir_models::Checkpoint;
use libmir_runtime::backend::Input;

use crate::support::{ALL_LOGITS, Fixture, options, run, sequence, session, table};

fn logits(checkpoint: Checkpoint, format: &str, tokens: &[u32]) -> Vec<f32> {
    let checkpoint = checkpoint.quantize(format.parse().unwrap()).unwrap();
    let table = table(0, tokens.len());
    let prompt = [sequence(0, Input::Tokens(tokens), &table)];
    run(&mut session(&checkpoint, options()), &prompt, ALL_LOGITS).values
}

#[test]
fn wider_formats_come_closer_to_the_dense_model() {
    let fixture = Fixture::open("llama");
    let errors = ["affine8-g32", "mxfp8", "nvfp4", "affine2-g32"].map(|format| {
        fixture.error(&logits(Checkpoint::open(&fixture.folder).unwrap(), format, &fixture.tokens))
    });
    assert!(errors.is_sorted() && (1e-4..0.1).contains(&errors[0]), "{errors:?}");
}

#[test]
fn random_codes_give_logits_of_an_ordinary_size() {
    for format in ["affine2-g32", "affine5-row", "nvfp4", "mxfp4", "mxfp8", "fp8"] {
        let checkpoint = Checkpoint::random(Fixture::open("llama").folder, 7).unwrap();
        let logits = logits(checkpoint, format, &[3, 1, 4, 1]);
        let mean_square = logits.iter().map(|x| x * x).sum::<f32>() / logits.len() as f32;
        assert!((0.5..2.0).contains(&mean_square), "{format}: {mean_square}");
    }
}
