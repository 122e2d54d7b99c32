//! What `mir chat` and `mir generate` read from standard input.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, Command, Stdio};

use serde_json::Value;

use crate::folder::{Folder, expected_answer};
use crate::support::{CHAT_MODEL, Run, mir};

fn start(command: &mut Command, input: &str) -> Child {
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    child
}

fn piped(line: &str, input: &str) -> [String; 2] {
    let output = start(&mut mir(&format!("{line} --model {CHAT_MODEL} --device cpu")), input)
        .wait_with_output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap())
}

fn hello() -> String {
    format!("{}\n", expected_answer("chat")["text"].as_str().unwrap())
}

#[test]
fn a_piped_prompt_is_the_one_on_the_command_line() {
    for (argument, input) in [("", "Hello there"), ("-", "\u{feff}Hello there\r\n")] {
        assert_eq!(piped(&format!("generate --max-tokens 24 {argument}"), input)[0], hello());
    }
    mir(&format!("generate --model {CHAT_MODEL}")).stdin(Stdio::null()).fails_with("no prompt");
}

#[test]
fn a_schema_and_a_template_come_from_flags() {
    let [text, _] = piped(r#"generate --json-schema {"enum":[1,"two"]}"#, "Hi");
    assert!(["1\n", "\"two\"\n"].contains(&text.as_str()), "{text}");

    let model =
        Folder::copy(CHAT_MODEL).with("own.jinja", "{{ greeting }} {{ messages[0].content }}");
    let answer = |line: &str, prompt| {
        model.mir(&format!("generate --max-tokens 9 {line}")).arg(prompt).succeeds().0
    };
    let flags = format!(
        r#"--chat-template {}/own.jinja --chat-template-kwargs {{"greeting":"Hello"}}"#,
        model.path().display()
    );
    let spelled = Folder::copy(CHAT_MODEL).with("chat_template.jinja", "Hello there");
    assert_eq!(answer(&flags, "there"), spelled.mir("generate --max-tokens 9 unused").succeeds().0);
}

#[test]
fn a_line_keeps_its_id_and_has_its_own_settings() {
    let lines = [
        r#"{"id": "a", "prompt": "Hello there", "max_tokens": 2}"#,
        r#"{"id": 7, "prompt": "Hi", "guided_choice": ["yes"]}"#,
    ];
    let [output, _] = piped("generate --max-tokens 24 --prompts -", &lines.join("\n"));
    let lines =
        Vec::from_iter(output.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    assert!(
        lines[0]["id"] == "a"
            && lines[0]["tokens"].as_array().unwrap()[..]
                == expected_answer("chat")["ids"].as_array().unwrap()[..2]
    );
    assert!(lines[1]["id"] == 7 && lines[1]["text"] == "yes", "{output}");
}

#[test]
fn a_chat_serves_its_turns_from_the_cache_and_outlives_an_overflow() {
    let input = format!("Hello there\n{}\nMore\n/clear\nHello there\n", "~".repeat(200));
    let [answers, notes] = piped("chat --max-tokens 24", &input);
    assert!(answers.starts_with(&hello()) && answers.ends_with(&hello()), "{answers}");
    let cached = Vec::from_iter(
        notes
            .lines()
            .filter(|line| line.contains("cached"))
            .map(|line| !line.contains("(0 cached)")),
    );
    assert!(cached == [false, true, true] && notes.contains("error: "), "{notes}");
}

#[test]
fn an_interrupt_stops_the_answer_and_not_the_chat() {
    let config = std::fs::read_to_string(format!("{CHAT_MODEL}/config.json")).unwrap();
    let mut config: Value = serde_json::from_str(&config).unwrap();
    config["max_position_embeddings"] = (1 << 20).into();
    let model = Folder::copy(CHAT_MODEL).with("config.json", config.to_string());
    let model = model.with("generation_config.json", r#"{"min_new_tokens": 1000000}"#);
    let mut child = start(&mut model.mir("chat"), "Hello there\n");
    let mut answer = BufReader::new(child.stdout.take().unwrap());
    answer.fill_buf().unwrap();
    Command::new("sh").args(["-c", &format!("kill -INT {}", child.id())]).status().unwrap();
    answer.read_to_end(&mut Vec::new()).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(
        output.status.success() && String::from_utf8_lossy(&output.stderr).contains("generated in"),
        "{output:?}"
    );
}
