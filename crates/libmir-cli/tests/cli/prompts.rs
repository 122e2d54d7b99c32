//! `mir generate --prompts`

use std::process::Command;

use serde_json::{Value, json};

use crate::folder::{Folder, expected_answer};
use crate::support::{CHAT_MODEL, Run};

const HELLO: &str = r#"{"prompt": "Hello there"}"#;

/// The chat model, with a file of prompts in its folder.
fn with_prompts(file: impl AsRef<[u8]>) -> Folder {
    Folder::copy(CHAT_MODEL).with("prompts.jsonl", file)
}

fn generate(model: &Folder, flags: &str) -> Command {
    let mut command = model.mir(&format!("generate --max-tokens 24 {flags}"));
    command.arg("--prompts").arg(model.path().join("prompts.jsonl"));
    command
}

/// The lines of a run in which some fail, and the one line on standard error.
fn with_failures(command: &mut Command) -> (Vec<Value>, String) {
    let output = command.output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    assert_eq!((output.status.code(), stderr.lines().count()), (Some(1), 1), "{stderr}");
    (stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect(), stderr)
}

fn expected_line(kind: &str) -> Value {
    let answer = expected_answer(kind);
    json!({"text": answer["text"], "tokens": answer["ids"], "finish_reason": "length"})
}

#[test]
fn prompts_and_chats_get_the_answers_of_transformers() {
    let user = json!({"role": "user", "content": "Hello there"});
    let system = json!({"role": "system", "content": "Be kind."});
    let (chat, instructed) = (json!({"messages": [user]}), json!({"messages": [system, user]}));
    let model = with_prompts(format!("{HELLO}\n{chat}\n{instructed}"));
    let answers = |flags| generate(&model, flags).json_lines();
    assert_eq!(answers(""), ["chat", "chat", "system"].map(expected_line));
    assert_eq!(answers("--raw"), ["raw", "chat", "system"].map(expected_line));
    let answers = generate(&model, "").args(["--system", "Be kind."]).json_lines();
    assert_eq!(answers, ["system"; 3].map(expected_line));

    let developer = json!({"role": "developer", "content": [{"type": "text", "text": "Be kind."}]});
    let model = with_prompts(json!({"messages": [developer, user]}).to_string());
    assert_eq!(generate(&model, "").json_lines(), [expected_line("system")]);
}

#[test]
fn line_endings_byte_order_marks_and_blank_lines_change_nothing() {
    let lines = [HELLO, r#"{"prompt": "#, r#"{"prompt": "A\r\nB"}"#];
    let answers = |file: String| with_failures(&mut generate(&with_prompts(file), "")).0;
    let plain = answers(lines.join("\n"));
    assert_eq!((plain.len(), &plain[0]), (3, &expected_line("chat")));
    assert_eq!(answers(format!("\u{feff}{}\r\n", lines.join("\r\n"))), plain);
    assert_eq!(answers(format!("\u{feff}\n{}\n\n", lines.join("\n \t\r\n\n\u{feff}"))), plain);
    assert_eq!(generate(&with_prompts("\r\n"), "").succeeds().0, "");
}

#[test]
fn a_bad_line_spoils_no_other() {
    let [long_prompt, long_line] =
        [200, 3 << 20].map(|n| json!({"prompt": "x ".repeat(n)}).to_string());
    let deep = "[".repeat(100_000);
    let bad: [(&[u8], &str); 14] = [
        (b"Hello", "not JSON"),
        (b"{\"prompt\": \"caf\xe9\"}", "not UTF-8"),
        (br#"{"prompt": "\ud800"}"#, "not JSON"),
        (deep.as_bytes(), "not JSON"),
        (br#"["Hello"]"#, "must be a JSON object"),
        (br#"{"text": "Hello"}"#, "neither"),
        (br#"{"prompt": "Hello", "messages": []}"#, "both"),
        (br#"{"prompt": 7}"#, "must be a string"),
        (br#"{"messages": []}"#, "at least one message"),
        (br#"{"messages": ["Hello"]}"#, "in message 1: it must be an object"),
        (br#"{"messages": [{"role": "user"}]}"#, "in message 1: `content` must be"),
        (br#"{"messages": [{"role": "user", "content": [{"type": "image"}]}]}"#, "is not text"),
        (long_prompt.as_bytes(), "do not fit in the context of 128"),
        (long_line.as_bytes(), "the limit is 4194304"),
    ];
    let file = bad.map(|(line, _)| [b"\n", line, b"\n", HELLO.as_bytes()].concat()).concat();
    let (lines, summary) = with_failures(&mut generate(&with_prompts(file), "--max-batch 4"));
    assert_eq!(lines.len(), 2 * bad.len());
    for (pair, (_, cause)) in lines.chunks(2).zip(bad) {
        assert!(pair[0]["error"].as_str().unwrap().contains(cause), "{cause}: {}", pair[0]);
        assert_eq!((pair[0].as_object().unwrap().len(), &pair[1]), (1, &expected_line("chat")));
    }
    assert!(
        summary.starts_with("error: 14 of 28 prompts failed, the first on line 2"),
        "{summary}"
    );
}

#[test]
fn answers_keep_their_order_and_tokens_in_any_batch_and_pool() {
    let line = |index: usize| json!({"prompt": "Hi there ".repeat(index % 4) + &index.to_string()});
    let model = with_prompts((0..9).map(|index| format!("{}\n", line(index))).collect::<String>());
    let sampled = "--deterministic --temperature 2 --seed 5 --presence-penalty 0.5 --stop e";
    let (alone, _) = generate(&model, &format!("{sampled} --max-batch 1")).succeeds();
    for reason in ["stop", "length"] {
        assert!(alone.contains(&format!(r#""finish_reason":"{reason}""#)), "{alone}");
    }
    assert_eq!(generate(&model, sampled).succeeds().0, alone);
    let (crowded, report) = generate(&model, &format!("{sampled} --kv-budget 11KiB")).succeeds();
    assert_eq!(crowded, alone);
    assert!(report.contains("preemptions") && !report.contains(" 0 preemptions"), "{report}");

    let last: Value = serde_json::from_str(alone.lines().last().unwrap()).unwrap();
    let mut single = model.mir(&format!("generate --max-tokens 24 {sampled}"));
    let (text, _) = single.arg(line(8)["prompt"].as_str().unwrap()).succeeds();
    assert_eq!(text.strip_suffix('\n'), last["text"].as_str());
}

#[test]
fn a_request_beyond_the_budget_is_refused_alone() {
    let model = with_prompts(format!("{}\n{HELLO}", json!({"prompt": "x ".repeat(45)})));
    let (lines, summary) = with_failures(&mut generate(&model, "--raw --kv-budget 8KiB"));
    assert!(summary.contains("KV pages of 16 tokens, but the pool has"), "{summary}");
    assert_eq!(lines[1], expected_line("raw"));
    generate(&model, "--kv-budget 100").fails_with("100 bytes, but the shortest request takes");
}

#[test]
fn log_probabilities_list_each_token_with_the_best_ones() {
    let model = with_prompts(HELLO);
    let line = generate(&model, "--logprobs 3").json_lines().remove(0);
    let positions = line["logprobs"].as_array().unwrap();
    assert_eq!(positions.len(), 24);
    for (position, token) in positions.iter().zip(line["tokens"].as_array().unwrap()) {
        assert_eq!(position["top"][0], json!({"token": token, "logprob": position["logprob"]}));
        let top = [0, 1, 2].map(|rank| position["top"][rank]["logprob"].as_f64().unwrap().exp());
        assert!(top.is_sorted_by(|a, b| a >= b) && top.iter().sum::<f64>() <= 1.0, "{position}");
    }
    assert_eq!(generate(&model, "--logprobs 0").json_lines()[0]["logprobs"][0]["top"], json!([]));
}

#[test]
fn a_field_without_meaning_is_noted() {
    let model = with_prompts(r#"{"prompt": "Hello there", "messages": null, "mood": 9}"#);
    let (line, notes) = generate(&model, "").succeeds();
    assert_eq!(serde_json::from_str::<Value>(&line).unwrap(), expected_line("chat"));
    assert!(notes.contains("`mood` is no setting"), "{notes}");
}

#[test]
fn a_file_past_a_limit_is_refused_whole() {
    generate(&with_prompts("x\n".repeat(1_000_001)), "").fails_with("limit of 1000000 prompts");
    let model = Folder::copy(CHAT_MODEL);
    generate(&model, "").fails_with("cannot read");
    model.mir("generate --prompts /dev/zero").fails_with("over the limit of 268435456 bytes");
}
