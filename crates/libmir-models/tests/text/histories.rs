//! Conversations that a template would refuse or lose a part of.

use libmir_models::text::{Chat, Effort, Message};
use serde_json::{Value, json};

use crate::replies::{chat, models, syntaxes};
use crate::support::{Folder, user};

fn with(mut chat: Chat, messages: Value) -> Chat {
    messages
        .as_array()
        .unwrap()
        .iter()
        .for_each(|message| chat.push(Message::from_json(message.clone()).unwrap()));
    chat
}

#[test]
fn every_template_shows_each_call_and_result_in_order() {
    let call = |id, arguments| json!({"id": id, "type": "function", "function": {"name": "f", "arguments": arguments}});
    let calls = [
        call("call_first", r#"{"a": "Paris"}"#),
        call("call_second", r#"{"a": "Rome"}"#),
        call("call_cut", r#"{"a": "Os"#),
    ];
    let history = json!([
        {"role": "assistant", "content": null, "reasoning_content": "Three cities", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "call_second", "content": [{"type": "text", "text": "warm"}]},
        {"role": "tool", "tool_call_id": "call_first", "content": "rainy"},
        {"role": "tool", "tool_call_id": "call_cut", "content": "bad JSON"},
        {"role": "developer", "content": "Be brief"},
    ]);
    let chat = with(chat(json!({"city_key": {"type": "string"}})), history);
    for syntax in syntaxes() {
        let text = models(syntax)[0].render_chat(&chat).unwrap();
        let place =
            |part| text.find(part).unwrap_or_else(|| panic!("{syntax} lacks {part}: {text}"));
        assert!(
            place("Paris") < place("Rome")
                && place("Paris") < place("rainy")
                && place("rainy") < place("warm")
        );
        assert!(
            ["city_key", "Be brief", "bad JSON"].iter().all(|part| text.contains(part)),
            "{syntax}: {text}"
        );
        assert!(
            !text.contains("\\\"") && text.contains("Three cities") == (syntax == "harmony"),
            "{syntax}: {text}"
        );
    }
}

#[test]
fn a_call_that_is_written_as_text_keeps_its_token_but_a_result_gets_none() {
    let history = json!([
        {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": "{}"}}]},
        {"role": "tool", "tool_call_id": "a", "content": "<|tool_call|>"},
    ]);
    let [_, model] = models("granite-3");
    let tokens = model.encode_chat(&with(chat(json!({})), history)).unwrap();
    assert_eq!(
        tokens
            .iter()
            .filter(|&&token| Some(token) == model.tokenizer().token_id("<|tool_call|>"))
            .count(),
        1
    );
}

#[test]
fn an_effort_becomes_the_nearest_level_that_the_template_knows() {
    let shows = "{{ enable_thinking }} {{ reasoning_effort }}";
    let checks =
        "{% if reasoning_effort not in ['none', 'high'] %}{{ raise_exception('no') }}{% endif %}";
    for (check, expected) in [
        ("", ["False low", "True low", "True high"]),
        (checks, ["False none", "True high", "True high"]),
    ] {
        let model =
            Folder::new("byte-level").with("chat_template.jinja", [check, shows].concat()).open();
        let model = model
            .with_variables([("enable_thinking".into(), "unset".into())].into_iter().collect());
        let texts = [Effort::None, Effort::Minimal, Effort::Max].map(|effort| {
            let mut chat = user("Hi");
            chat.reasoning_effort = Some(effort);
            model.render_chat(&chat).unwrap()
        });
        assert_eq!(texts, expected);
    }
}

#[test]
fn a_final_message_is_left_open_to_be_continued() {
    let mut chat = user("Count").with_message("assistant", "One, ");
    chat.continue_final_message = true;
    assert!(models("glm")[0].render_chat(&chat).unwrap().ends_with("assistant\nOne, "));
    let trims = Folder::new("byte-level")
        .with("chat_template.jinja", "{% for m in messages %}[{{ m.content | trim }}]{% endfor %}");
    assert_eq!(trims.open().render_chat(&chat).unwrap(), "[Count][One,");
}
