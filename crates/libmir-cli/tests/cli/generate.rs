use std::process::Command;

use libmir_models::text::Tokenizer;
use serde_json::{Value, json};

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
    assert!(report.contains("read in place") && !report.contains("GB/s"), "{report}");
    assert_eq!(hello(&model, "--raw").succeeds().0, expected_stdout("raw"));
    let (answer, _) = hello(&model, "").args(["--system", "Be kind."]).succeeds();
    assert_eq!(answer, expected_stdout("system"));
}

#[test]
fn two_tokens_are_too_few_for_a_rate() {
    let (_, report) = Folder::copy(CHAT_MODEL).mir("generate --max-tokens 2 Hi").succeeds();
    assert!(report.contains("2 generated") && !report.contains("tokens/s"), "{report}");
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
fn a_seed_of_minus_one_is_none() {
    let model = Folder::copy(CHAT_MODEL);
    let answer = |seed: &str| hello(&model, &format!("--temperature 5 --seed {seed}")).succeeds().0;
    assert_ne!(answer("-1"), answer("-1"));
    assert_eq!(answer("-2"), answer("18446744073709551614"));
}

/// The tokens of the answer to `hello`, under these settings of the model's.
fn tokens(settings: Value, flags: &str) -> Vec<u32> {
    let model = Folder::copy(CHAT_MODEL)
        .with("generation_config.json", settings.to_string())
        .with("prompts", r#"{"prompt": "Hello there"}"#);
    let mut command = model.mir(&format!("generate {flags}"));
    let mut lines = command.arg("--prompts").arg(model.path().join("prompts")).json_lines();
    serde_json::from_value(lines[0]["tokens"].take()).unwrap()
}

#[test]
fn a_token_is_suppressed_by_the_model_or_biased_by_a_flag() {
    let (usual, flags) = (ids("ids"), "--max-tokens 24");
    let suppressed = tokens(json!({"suppress_tokens": [usual[0]]}), flags);
    assert!(suppressed.len() == 24 && !suppressed.contains(&usual[0]), "{suppressed:?}");
    assert_eq!(tokens(json!({}), &format!("{flags} --logit-bias {}=-100", usual[0])), suppressed);
    assert_eq!(tokens(json!({}), &format!("{flags} --logit-bias 7=-1,258=100")), [258; 24]);
    let both = tokens(json!({"suppress_tokens": [258]}), &format!("{flags} --logit-bias 258=100"));
    assert!(!both.contains(&258), "{both:?}");
}

#[test]
fn lengths_are_the_models_unless_a_flag_sets_them() {
    let usual = ids("ids");
    assert_eq!(tokens(json!({"max_new_tokens": 3}), ""), usual[..3]);
    assert_eq!(tokens(json!({"max_new_tokens": 3}), "--max-tokens 5"), usual[..5]);
    let ends_at_once = json!({"eos_token_id": usual[0]});
    assert_eq!(tokens(ends_at_once.clone(), "--max-tokens 5"), [0; 0]);
    assert_eq!(tokens(ends_at_once, "--max-tokens 5 --min-tokens 5").len(), 5);
}

#[test]
fn a_stop_string_may_spell_a_control_token() {
    let token = Tokenizer::open(CHAT_MODEL).unwrap().token_id("<|start|>").unwrap();
    let model = Folder::copy(CHAT_MODEL).with("generation_config.json", "{}");
    let (text, report) =
        hello(&model, &format!("--logit-bias {token}=100 --stop <|start|>")).succeeds();
    assert!(text == "\n" && !report.contains("cut off"), "{text} {report}");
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
    // Biases make the model say these tokens, each after the one before.
    let tokenizer = Tokenizer::open(CHAT_MODEL).unwrap();
    let said =
        ["<think>", "x", "</think>", "y", "<|end|>"].map(|it| tokenizer.token_id(it).unwrap());
    let chain = [&[*ids("prompt_ids").last().unwrap()], &said[..]].concat();
    let biases = Vec::from_iter(chain.windows(2).map(|pair| json!([pair, 100.0])));
    let model = Folder::copy(CHAT_MODEL)
        .edit("generation_config.json", |config| config["sequence_bias"] = biases.into())
        .with("prompts", r#"{"prompt": "Hello there"}"#);

    let (text, aside) = hello(&model, "").succeeds();
    assert!(text == "y\n" && aside.starts_with("x\n"), "{text} {aside}");
    let lines =
        model.mir("generate").arg("--prompts").arg(model.path().join("prompts")).json_lines();
    assert_eq!([&lines[0]["reasoning"], &lines[0]["text"]], ["x", "y"]);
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

#[test]
fn drafts_change_no_answer_and_the_last_line_counts_them() {
    let model = Folder::copy(CHAT_MODEL);
    let (answer, report) = hello(&model, &format!("--speculate {CHAT_MODEL}")).succeeds();
    assert_eq!(answer, expected_stdout("chat"));
    assert!(report.ends_with("drafts accepted\n"), "{report}");
    hello(&model, "--speculate mtp").fails_with("no head for multi-token prediction");
}
