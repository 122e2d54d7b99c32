use std::fs::{self, File};
use std::process::Command;

use libmir_models::text::Tokenizer;
use safetensors::SafeTensors;
use serde_json::Value;

use crate::folder::Folder;
use crate::support::{CHAT_MODEL, Run, mir, perplexity};

const TEXT: &str = "Hello there.\nThe quick brown fox jumps over the lazy dog.\n\nGoodbye.\n";
const FILE: &str = "text.txt";

fn command(model: &Folder, flags: &str) -> Command {
    let mut command = model.mir(&format!("perplexity {flags}"));
    command.arg(model.path().join(FILE));
    command
}

/// The loss of each token but the first, from `mir logits`.
fn losses(model: &Folder, tokens: &[u32]) -> Vec<f64> {
    let ids: Vec<_> = tokens.iter().map(u32::to_string).collect();
    let out = model.path().join("logits.safetensors");
    model.mir(&format!("logits --tokens {}", ids.join(","))).arg("--out").arg(&out).succeeds();
    let bytes = fs::read(out).unwrap();
    let file = SafeTensors::deserialize(&bytes).unwrap();
    let logits: Vec<f32> = bytemuck::pod_collect_to_vec(file.tensor("logits").unwrap().data());
    let rows = logits.chunks(logits.len() / tokens.len()).zip(&tokens[1..]);
    let odds = |logit: &f32| f64::from(*logit).exp();
    rows.map(|(row, &next)| (row.iter().map(odds).sum::<f64>() / odds(&row[next as usize])).ln())
        .collect()
}

/// `start` is what the tokenizer puts before a text.
fn assert_follows_the_method(model: Folder, start: &[u32], text: &str, context: usize) {
    let model = model.with(FILE, text);
    let tokens = Tokenizer::open(model.path()).unwrap().encode_without_added_tokens(text).unwrap();
    let windows = tokens.chunks(context - start.len()).map(|tokens| [start, tokens].concat());
    let losses: Vec<_> = windows.flat_map(|window| losses(&model, &window)).collect();
    let expected = (losses.iter().sum::<f64>() / losses.len() as f64).exp();

    let (report, _) = command(&model, &format!("--context {context}")).succeeds();
    assert!((perplexity(&report) / expected - 1.0).abs() < 1e-5, "{expected}: {report}");
    assert!(report.contains(&format!(" {} tokens\n", losses.len())), "{report}");
}

#[test]
fn every_window_starts_with_bos() {
    let bos = Tokenizer::open(CHAT_MODEL).unwrap().encode("").unwrap();
    assert_eq!(bos.len(), 1);
    assert_follows_the_method(Folder::copy(CHAT_MODEL), &bos, TEXT, 16);
}

#[test]
fn a_window_without_bos_may_take_several_steps() {
    let model = Folder::copy(CHAT_MODEL)
        .edit("tokenizer.json", |tokenizer| tokenizer["post_processor"] = Value::Null)
        .edit("config.json", |config| config["max_position_embeddings"] = 300.into());
    assert_follows_the_method(model, &[], &TEXT.repeat(12), 300);
}

#[test]
fn a_byte_order_mark_and_crlf_change_nothing_but_a_format_does() {
    let report =
        |text: &str, flags| command(&Folder::copy(CHAT_MODEL).with(FILE, text), flags).succeeds().0;
    let clean = report(TEXT, "");
    assert_eq!(report(&format!("\u{feff}{}", TEXT.replace('\n', "\r\n")), ""), clean);
    assert_ne!(report(TEXT, "--quantize affine3-row"), clean);
}

#[test]
fn bad_files_and_contexts_are_refused() {
    let model = Folder::copy(CHAT_MODEL);
    command(&model, "").fails_with("cannot read");
    let model = model.with(FILE, "");
    command(&model, "").fails_with("no token to predict");
    let model = model.with(FILE, b"caf\xe9");
    command(&model, "").fails_with("not UTF-8");
    let model = model.with(FILE, TEXT);
    command(&model, "--context 1").fails_with("from 2 to");
    command(&model, "--context 99999999").fails_with("from 2 to");
    File::create(model.path().join(FILE)).unwrap().set_len(1 << 30).unwrap();
    command(&model, "").fails_with("over the limit");
}

#[test]
fn help_states_the_method() {
    assert!(mir("perplexity --help").succeeds().0.contains("negative log-likelihood"));
}
