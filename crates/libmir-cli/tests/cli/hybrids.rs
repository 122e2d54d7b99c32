//! Each command on a model that keeps states.

use std::fs;

use serde_json::{Value, json};

use crate::folder::Folder;
use crate::support::{Run, logits_error, mir};

const HYBRID: &str = "../../fixtures/models/qwen3.5";

/// The hybrid, with a token for each of some letters.
fn with_tokenizer() -> Folder {
    let vocabulary = Value::from_iter(('a'..='z').zip(0..).map(|(it, id)| (it.to_string(), id)));
    let model = json!({"type": "BPE", "vocab": vocabulary, "merges": []});
    Folder::copy(HYBRID).with("tokenizer.json", json!({"model": model}).to_string())
}

#[test]
fn logits_match_transformers_wherever_prefill_ends() {
    for prefill in ["", "--prefill 0", "--prefill 67"] {
        let (error, _) = logits_error(HYBRID, &format!("--device cpu {prefill}"));
        assert!(error < 1e-3, "{prefill}: {error}");
    }
}

#[test]
fn each_window_of_a_text_starts_from_an_empty_state() {
    let model = with_tokenizer();
    let perplexity = |text: &str| {
        let file = model.path().join("text.txt");
        fs::write(&file, text).unwrap();
        crate::support::perplexity(&model.mir("perplexity --context 5").arg(file).succeeds().0)
    };
    assert_eq!(perplexity("hellohellohello"), perplexity("hello"));
}

#[test]
fn bench_decodes_a_batch_and_finds_a_prefix() {
    let cells = "--batch 3 --prompt 6 --generate 4 --prefix 64 --runs 1 --sustain 0";
    let rows = mir(&format!("bench --model {HYBRID} --device cpu --json {cells}")).json_lines();
    let cell = |row: &Value| json!([row["phase"], row["batch"], row["cached_tokens"]]);
    let expected = json!([["decode", 3, null], ["prefill", 1, null], ["cached", 1, 64]]);
    assert_eq!(Value::from_iter(rows.iter().map(cell)), expected);
}

#[test]
fn inspect_shows_the_states_beside_the_keys_and_values() {
    let (report, _) = mir("inspect --model ../../bench/shapes/qwen3.5-9b").succeeds();
    for fact in ["24 with 32 gated delta states of 128 x 128", "32.77 kB a token beside 5"] {
        assert!(report.contains(fact), "{fact}: {report}");
    }
    assert!(report.trim_end().ends_with("nothing"), "{report}");
}
