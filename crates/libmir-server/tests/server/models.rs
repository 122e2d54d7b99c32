//! What a model's files and its session mean for a server.

use libmir_models::Checkpoint;
use libmir_models::text::TextModel;
use libmir_reference::{ReferenceModel, ReferenceSession};
use libmir_runtime::{Engine, EngineOptions, SessionOptions};
use libmir_server::{Server, ServerOptions};
use serde_json::{Value, json};

use crate::script::Script;
use crate::support::{CHAT, MODEL, Running, TEXT, content, encode, expected, hello, model_with};

#[test]
fn a_session_that_is_wider_than_the_tokenizer_gives_only_tokens_with_text() {
    let model = ReferenceModel::load(&Checkpoint::open(MODEL).unwrap(), |_, _| {}).unwrap();
    let sizes = SessionOptions::new().with_capacity(4, 256).with_sampled_vocabulary(512);
    let server =
        Running::start(ReferenceSession::new(&model, sizes).unwrap(), ServerOptions::new());
    assert_eq!(content(&server.answer(CHAT, &hello(CHAT, json!({}))), 0), expected("chat")["text"]);

    let fields = json!({
        "temperature": 100, "seed": 1, "max_tokens": 40, "logprobs": 20, "ignore_eos": true,
    });
    let scores = &server.answer(TEXT, &hello(TEXT, fields))["choices"][0]["logprobs"];
    for position in 0..40 {
        assert_ne!(scores["tokens"][position].as_str().unwrap(), "");
        assert_eq!(scores["top_logprobs"][position].get(""), None);
    }
}

#[test]
fn the_models_generation_settings_are_applied() {
    let tokens = |settings: Value| {
        let folder = model_with("generation_config.json", &settings.to_string());
        let body = json!({"prompt": "Hello there", "logprobs": 0});
        let answer = Running::in_folder(folder.path()).answer(TEXT, &body);
        answer["choices"][0]["logprobs"]["tokens"].as_array().unwrap().clone()
    };
    let (plain, second) = (tokens(json!({})), expected("raw")["ids"][1].take());
    let suppressed = tokens(json!({"suppress_tokens": [second]}));
    assert!(suppressed[0] == plain[0] && !suppressed.contains(&plain[1]), "{suppressed:?}");
    assert_eq!(tokens(json!({"max_new_tokens": 3})), plain[..3]);
    assert_eq!(tokens(json!({"eos_token_id": second})), plain[..1]);
    assert!(tokens(json!({"eos_token_id": second, "min_new_tokens": 4})).len() >= 4);
}

#[test]
fn a_template_that_does_not_parse_keeps_the_server_from_starting() {
    let folder = model_with("chat_template.jinja", "{% for message in messages %}");
    let error = Running::in_folder(folder.path()).finish().unwrap_err().to_string();
    assert!(error.contains("chat template"), "{error}");
}

#[test]
fn a_template_that_reads_only_parts_gets_the_message() {
    let template = "{% for m in messages %}{% for part in m.content %}\
                    {% if part.type == 'text' %}[{{ part.text }}]{% endif %}\
                    {% endfor %}{% endfor %}";
    let (folder, script) = (model_with("chat_template.jinja", template), Script::new(encode("a")));
    let (text, control) = (TextModel::open(folder.path()).unwrap(), script.control.clone());
    let engine = Engine::new(script, EngineOptions::new()).unwrap();
    let server = Running::serve(Server::new("tiny", text, engine, ServerOptions::new()));
    for content in [json!("Hi"), json!([{"type": "text", "text": "Hi"}])] {
        server.answer(
            CHAT,
            &hello(CHAT, json!({"messages": [{"role": "user", "content": content}]})),
        );
        assert_eq!(std::mem::take(&mut control.lock().unwrap().last_prompt), encode("[Hi]"));
    }
}
