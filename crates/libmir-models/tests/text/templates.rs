use libmir_models::text::{Chat, DateTime, Error};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::support::{Folder, TOKENIZERS, expected, template, user};

#[derive(Deserialize)]
struct Case {
    template: String,
    messages: Vec<Value>,
    tools: Option<Vec<Value>>,
    #[serde(default)]
    variables: Map<String, Value>,
    text: String,
    ids: Vec<u32>,
}

/// Runs the cases of one template, with each file passed through `save`.
fn check(name: &str, save: fn(String) -> String) {
    for tokenizer in TOKENIZERS {
        let mut folder = Folder::new(tokenizer).with("chat_template.jinja", template(name));
        for file in ["chat_template.jinja", "tokenizer.json", "tokenizer_config.json"] {
            let content = save(folder.read(file));
            folder = folder.with(file, content);
        }
        let model = folder.open();

        let mut cases: Vec<Case> = expected(&format!("/{tokenizer}/chats"));
        cases.retain(|case| case.template == name);
        assert!(!cases.is_empty());
        for case in cases {
            let mut chat = Chat::new();
            (chat.messages, chat.tools, chat.variables) =
                (case.messages, case.tools, case.variables);
            chat.time = Some("2024-07-06T09:05".parse::<DateTime>().unwrap());
            assert_eq!(model.render_chat(&chat).unwrap(), case.text);
            assert_eq!(model.encode_chat(&chat).unwrap(), case.ids, "{tokenizer}");
        }
    }
}

fn render(folder: &Folder, chat: &Chat) -> String {
    folder.open().render_chat(chat).unwrap()
}

#[test]
fn turns_match_transformers() {
    check("turns", |file| file);
}

#[test]
fn the_dialect_matches_transformers() {
    check("dialect", |file| file);
}

#[test]
fn tojson_matches_transformers() {
    check("tojson", |file| file);
}

#[test]
fn files_saved_on_windows_give_the_same_prompt() {
    check("dialect", |file| format!("\u{feff}{}", file.replace('\n', "\r\n")));
}

#[test]
fn the_template_file_comes_first_and_the_processors_last() {
    let chat = user("Hi");
    let folder =
        Folder::new("byte-level").with("chat_template.json", json!({"chat_template": "processor"}));
    assert_eq!(render(&folder, &chat), "processor");
    let folder = folder.with("tokenizer_config.json", json!({"chat_template": "tokenizer"}));
    assert_eq!(render(&folder, &chat), "tokenizer");
    assert_eq!(render(&folder.with("chat_template.jinja", "file"), &chat), "file");
}

#[test]
fn a_named_template_is_chosen_by_tools_or_by_name() {
    let list = ["tool_use", "default", "rag"].map(|name| json!({"name": name, "template": name}));
    let listed =
        Folder::new("byte-level").with("tokenizer_config.json", json!({"chat_template": list}));
    let files = Folder::new("byte-level")
        .with("chat_template.jinja", "default")
        .with("additional_chat_templates/tool_use.jinja", "tool_use");
    let mut chat = user("Hi");
    assert_eq!([render(&listed, &chat), render(&files, &chat)], ["default"; 2]);
    chat.tools = Some(vec![json!({})]);
    assert_eq!([render(&listed, &chat), render(&files, &chat)], ["tool_use"; 2]);
    chat.template_name = Some("rag".into());
    assert_eq!(render(&listed, &chat), "rag");
    assert!(matches!(files.open().render_chat(&chat), Err(Error::UnknownTemplate { .. })));
}

#[test]
fn no_template_stands_in_for_a_missing_or_broken_one() {
    let model = Folder::new("byte-level").open();
    assert!(!model.has_chat_template());
    assert!(matches!(model.encode_chat(&user("Hi")), Err(Error::NoTemplate)));

    let model = Folder::new("byte-level")
        .with("tokenizer_config.json", json!({"chat_template": "sound"}))
        .with("chat_template.jinja", "{% if %}")
        .open();
    assert!(matches!(model.encode_chat(&user("Hi")), Err(Error::Template { .. })));
    assert!(model.tokenizer().encode("Hi").is_ok());
}

#[test]
fn a_templates_own_refusal_is_passed_on() {
    let model = Folder::new("byte-level").with("chat_template.jinja", template("dialect")).open();
    let error = model.render_chat(&Chat::new().with_message("tool", "42")).unwrap_err().to_string();
    assert!(error.contains("A conversation cannot start with tool"), "{error}");
}

#[test]
fn a_huge_template_is_refused() {
    let folder = Folder::new("byte-level").with("chat_template.jinja", "x".repeat(2 << 20));
    assert!(folder.error().contains("over the limit of 1048576 bytes"));
}

#[test]
fn pythons_methods_and_jinjas_filters_match_transformers() {
    let mut chat = Chat::new();
    chat.messages = expected("/byte-level/chats/0/messages");
    let mut wrong = Vec::new();
    for case in expected::<Vec<Value>>("/snippets") {
        let source = case["source"].as_str().unwrap();
        let model = Folder::new("byte-level").with("chat_template.jinja", source).open();
        let text = model.render_chat(&chat);
        if text.as_deref().ok() != case["text"].as_str() {
            wrong.push(format!("{source}\n gives {text:?}\n   not    {}", case["text"]));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn a_backslash_continues_a_string_on_the_next_line() {
    let folder =
        Folder::new("byte-level").with("chat_template.jinja", "{{ 'a\\\nb\\\r\nc\\\\\nd' }}");
    assert_eq!(render(&folder, &user("Hi")), "abc\\\nd");
}

#[test]
fn content_takes_the_form_that_the_template_reads_for_its_role() {
    let parts = "{% for part in m.content %}{{ part.text }}{% endfor %}";
    let typed = "{% for part in m.content if part.type == 'text' %}{{ part.text }}{% endfor %}";
    let text = "{{ '' + m.content }}";
    let mixed = format!("{{% if m.role == 'user' %}}{parts}{{% else %}}{text}{{% endif %}}");
    let mut chat = Chat::new().with_message("system", "a").with_message("user", "b");
    chat.messages.push(json!({"role": "assistant", "content": [{"type": "text", "text": "c"}]}));
    for body in [parts, typed, "{{ m.content[0].text }}", text, &mixed] {
        let source = format!("{{% for m in messages %}}{body};{{% endfor %}}");
        let model = Folder::new("byte-level").with("chat_template.jinja", source).open();
        let prompt = model.encode_chat(&chat).unwrap();
        assert_eq!(model.tokenizer().decode(&prompt).unwrap(), "a;b;c;", "{body}");
    }
}

#[test]
fn a_template_that_can_never_run_is_found_before_any_chat() {
    let check = |source: &str| {
        Folder::new("byte-level").with("chat_template.jinja", source).open().check_chat_templates()
    };
    for broken in ["{% if %}", "{% if tools %}{{ 1 + }}{% endif %}", "{{ messages | nonsense }}"] {
        assert!(matches!(check(broken), Err(Error::Template { .. })), "{broken}");
    }
    check("{{ raise_exception('A system message must come first') }}").unwrap();
    Folder::new("byte-level").open().check_chat_templates().unwrap();
}
