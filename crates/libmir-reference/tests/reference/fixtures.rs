use std::fs;

use libmir_models::Checkpoint;
use libmir_runtime::backend::Input;

use crate::support::{
    ALL_LOGITS, Fixture, MODELS, logits_in_chunks, options, run, sequence, session, table,
};

fn assert_all_match_transformers(chunk: usize) {
    let names: Vec<_> =
        fs::read_dir(MODELS).unwrap().map(|entry| entry.unwrap().file_name()).collect();
    assert!(!names.is_empty());
    for name in names {
        let fixture = Fixture::open(&name);
        let error = fixture.error(&logits_in_chunks(&fixture.folder, &fixture.tokens, chunk));
        assert!(error < 1e-3, "{name:?} is off by {error}");
    }
}

#[test]
fn prefill_matches_transformers() {
    assert_all_match_transformers(usize::MAX);
}

#[test]
fn chunked_prefill_matches_transformers() {
    assert_all_match_transformers(11);
}

#[test]
fn decode_matches_transformers() {
    assert_all_match_transformers(1);
}

#[test]
fn chunking_changes_no_bit() {
    for name in [
        "gemma3-pattern",
        "qwen3-moe-stacked",
        "qwen3-next",
        "deepseek-v3",
        "compressed-qwen3-moe-fp8-token-128",
    ] {
        let Fixture { folder, tokens, .. } = Fixture::open(name);
        let logits = |chunk| logits_in_chunks(&folder, &tokens[..18], chunk);
        assert_eq!(logits(18), logits(1));
    }
}

#[test]
fn random_weights_give_logits_of_an_ordinary_size() {
    for name in ["llama-biases-f16", "gemma3-multimodal"] {
        let checkpoint = Checkpoint::random(Fixture::open(name).folder, 7).unwrap();
        let table = table(0, 4);
        let prompt = [sequence(0, Input::Tokens(&[3, 1, 4, 1]), &table)];
        let logits = run(&mut session(&checkpoint, options()), &prompt, ALL_LOGITS).values;
        let mean_square = logits.iter().map(|x| x * x).sum::<f32>() / logits.len() as f32;
        assert!((0.5..2.0).contains(&mean_square), "{name}: {mean_square}");
    }
}
