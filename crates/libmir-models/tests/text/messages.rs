use libmir_models::text::{Chat, Error, Message};
use serde_json::{Value, json};

fn cleaned(message: Value) -> Value {
    let mut chat = Chat::new();
    chat.push(Message::from_json(message).unwrap());
    chat.messages.remove(0)
}

#[test]
fn a_message_takes_the_form_that_templates_read() {
    let text = |text| json!({"type": "text", "text": text});
    assert_eq!(
        cleaned(json!({"role": "developer", "content": [text("a"), text("b")], "name": null})),
        json!({"role": "system", "content": "a\nb"})
    );
    let call = |arguments| json!({"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}});
    let image = json!({"type": "image_url", "image_url": {"url": "data:,"}});
    assert_eq!(
        cleaned(json!({"role": "user", "content": [image, text("a")], "mood": 1})),
        json!({"role": "user", "content": [{"type": "image"}, text("a")], "mood": 1})
    );
    assert_eq!(
        cleaned(
            json!({"role": "assistant", "tool_calls": [call(json!("{\"a\": 1}"))], "reasoning": "so"})
        ),
        json!({"role": "assistant", "content": "", "tool_calls": [call(json!({"a": 1}))],
               "reasoning": "so", "reasoning_content": "so"})
    );
}

#[test]
fn a_malformed_message_is_refused_with_its_field() {
    for (message, path) in [
        (json!("Hi"), ""),
        (json!({"content": "Hi"}), "role"),
        (json!({"role": "user", "tool_calls": []}), "content"),
        (json!({"role": "user", "content": ["Hi"]}), "content[0]"),
        (json!({"role": "user", "content": [{"type": "audio"}]}), "content[0].type"),
        (json!({"role": "user", "content": [{"type": "text", "text": 1}]}), "content[0].text"),
    ] {
        let error = Message::from_json(message).unwrap_err();
        assert!(matches!(&error, Error::Field { field, .. } if field == path), "{error}");
    }
}
