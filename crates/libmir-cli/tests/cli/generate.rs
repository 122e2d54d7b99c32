use std::process::Command;

use libmir_models::text::Tokenizer;
use serde_json::json;

use crate::folder::{Folder, expected_answer, expected_stdout};
use crate::support::{CHAT_MODEL, Run, mir};

fn hello(model: &Folder, flags: &str) -> Command {
    let mut command = model.mir(&format!("generate --max-tokens 24 {flags}"));
    command.arg("Hello there");
    command
}

fn ids(key: &str) -> Vec<u32> {
    serde_json::from_value(expected_answer("chat")[key].take()).unwrap()
}

fn decode(ids: &[u32]) -> String {
    Tokenizer::open(CHAT_MODEL).unwrap().decode(ids).unwrap()
}

#[test]
fn greedy_answers_are_those_of_transformers() {
    let model = Folder::copy(CHAT_MODEL);
    let (answer, report) = hello(&model, "").succeeds();
    assert_eq!(answer, expected_stdout("chat"));
    assert!(report.contains("--max-tokens") && report.contains("tokens/s"), "{report}");
    assert!(report.contains("of weights in") && report.contains("GB/s"), "{report}");
    assert_eq!(hello(&model, "--raw").succeeds().0, expected_stdout("raw"));
    let (answer, _) = hello(&model, "").args(["--system", "Be kind."]).succeeds();
    assert_eq!(answer, expected_stdout("system"));
}

#[test]
fn a_stop_token_ends_the_answer_unseen() {
    let answer = ids("ids");
    let end = answer.iter().position(|&id| id == answer[9]).unwrap();
    let model = Folder::copy(CHAT_MODEL)
        .edit("generation_config.json", |config| config["eos_token_id"] = json!([3, answer[end]]));
    let (text, report) = hello(&model, "").succeeds();
    assert_eq!(text, decode(&answer[..end]) + "\n");
    assert!(!report.contains("cut off"), "{report}");
}

#[test]
fn a_full_context_ends_the_answer() {
    let context = ids("prompt_ids").len() + 2;
    let model = Folder::copy(CHAT_MODEL)
        .edit("config.json", |config| config["max_position_embeddings"] = context.into());
    let (text, report) = hello(&model, "").succeeds();
    assert_eq!(text, decode(&ids("ids")[..3]) + "\n");
    assert!(report.contains("context is full"), "{report}");
}

#[test]
fn sampling_follows_the_model_unless_a_flag_overrides_it() {
    let settings = json!({"do_sample": true, "temperature": 5.0, "typical_p": 0.9});
    let model = Folder::copy(CHAT_MODEL).with("generation_config.json", settings.to_string());
    let answer = |flags| hello(&model, flags).succeeds().0;
    assert_eq!(answer("--seed 1"), answer("--seed 1"));
    assert_ne!(answer("--seed 1"), answer("--seed 2"));
    for greedy in ["--temperature 0", "--top-k 1", "--top-p 0", "--min-p 1"] {
        assert_eq!(answer(greedy), expected_stdout("chat"));
    }
    assert!(hello(&model, "").succeeds().1.contains("typical_p is not applied"));
}

#[test]
fn each_penalty_changes_a_greedy_answer() {
    let model = Folder::copy(CHAT_MODEL);
    let answer = |model: &Folder, flags: &str| hello(model, flags).succeeds().0;
    for flag in ["--repetition-penalty 3", "--presence-penalty -9", "--frequency-penalty -9"] {
        assert_ne!(answer(&model, flag), expected_stdout("chat"), "{flag}");
    }
    let flagged = answer(&model, "--repetition-penalty 3");
    let model = model.with("generation_config.json", r#"{"repetition_penalty": 3}"#);
    assert_eq!(answer(&model, ""), flagged);
    assert_eq!(answer(&model, "--repetition-penalty 1"), expected_stdout("chat"));
}

#[test]
fn the_first_stop_string_ends_the_answer_unseen() {
    let whole = expected_stdout("chat");
    let stop: String = whole.chars().skip(12).take(6).collect();
    let stops = ["--stop", "--- never", "--stop", &stop];
    let (text, report) = hello(&Folder::copy(CHAT_MODEL), "").args(stops).succeeds();
    assert_eq!(text, format!("{}\n", &whole[..whole.find(&stop).unwrap()]));
    assert!(!report.contains("cut off"), "{report}");
}

#[test]
fn reasoning_goes_to_standard_error() {
    // Swapping spellings in the vocabulary makes two of the answer's tokens the markers.
    let (prompt, answer) = (ids("prompt_ids"), ids("ids"));
    let is_unique =
        |&at: &usize| prompt.iter().chain(&answer).filter(|&&id| id == answer[at]).count() == 1;
    let unique: Vec<_> = (0..answer.len()).filter(is_unique).collect();
    let (start, end) = (unique[0], unique[5]);
    let model = Folder::copy(CHAT_MODEL).edit("tokenizer.json", |tokenizer| {
        let vocabulary = tokenizer["model"]["vocab"].as_object_mut().unwrap();
        let spares = vocabulary.len();
        for (spare, (marker, at)) in (spares..).zip([("<think>", start), ("</think>", end)]) {
            *vocabulary.values_mut().find(|id| **id == answer[at]).unwrap() = spare.into();
            vocabulary.insert(marker.into(), answer[at].into());
        }
    });

    let ascii = |text: &str| text.replace(|c: char| !c.is_ascii_graphic(), "");
    let (text, aside) = hello(&model, "").succeeds();
    let reasoning = ascii(&decode(&answer[start + 1..end]));
    assert!(!reasoning.is_empty() && ascii(&aside).starts_with(&reasoning), "{aside}");
    assert_eq!(ascii(&text), ascii(&decode(&[&answer[..start], &answer[end + 1..]].concat())));

    let model = model.with("prompts", r#"{"prompt": "Hello there"}"#);
    let mut batch = model.mir("generate --max-tokens 24");
    let line = batch.arg("--prompts").arg(model.path().join("prompts")).json_lines().remove(0);
    let parts = ["reasoning", "text"].map(|part| ascii(line[part].as_str().unwrap()));
    assert_eq!(parts, [reasoning, ascii(&text)]);
}

#[test]
fn a_closed_pipe_ends_quietly() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let model = Folder::copy(CHAT_MODEL);
    assert_eq!(hello(&model, "").stdout(writer).succeeds().1, "");
}

#[test]
fn without_a_gpu_auto_says_why_and_cuda_fails() {
    let without_gpu = |device: &str| {
        let mut command = mir(&format!("generate --model {CHAT_MODEL} --device {device} Hi"));
        command.env("CUDA_VISIBLE_DEVICES", "");
        command
    };
    let (_, report) = without_gpu("auto").succeeds();
    let cause = report.lines().next().unwrap().strip_prefix("using the CPU: ").unwrap();
    without_gpu("cuda").fails_with(cause);
}

#[test]
fn a_prompt_that_cannot_run_is_refused() {
    let model = Folder::copy(CHAT_MODEL);
    model.mir("generate").arg("x ".repeat(200)).fails_with("do not fit in the context of 128");
    let model = model.without("chat_template.jinja");
    model.mir("generate Hi").fails_with("use --raw");
    let model = model.edit("tokenizer.json", |file| file["post_processor"] = json!(null));
    model.mir("generate --raw").arg("").fails_with("no tokens");
    model.without("tokenizer.json").mir("generate Hi").fails_with("tokenizer.json");
}
