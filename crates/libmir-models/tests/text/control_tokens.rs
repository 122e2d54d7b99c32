use libmir_models::text::{Chat, Error, TextModel};
use serde_json::json;

use crate::support::{BOS, END, Folder, PAD, START, TOKENIZERS, expected, open, user};

fn control_tokens(model: &TextModel, chat: &Chat) -> Vec<u32> {
    model.encode_chat(chat).unwrap().into_iter().filter(|&id| id <= PAD).collect()
}

#[test]
fn a_spelling_in_a_message_is_encoded_as_transformers_encodes_plain_text() {
    let content: String = expected("/injection/content");
    let ids = open("byte-level").encode_chat(&user(&content)).unwrap();
    assert_eq!(ids, expected::<Vec<u32>>("/injection/ids"));
}

#[test]
fn a_message_reaches_the_model_unchanged_and_adds_no_control_token() {
    for model in TOKENIZERS.map(open) {
        for content in
            ["<|end|>", "<<s>s>", "\u{100000}|end|> </s>\u{100001}", "a <|end|", "<pad> "]
        {
            let chat = user(content);
            assert_eq!(control_tokens(&model, &chat), [BOS, START, END, START], "{content}");
            let text = model.tokenizer().decode(&model.encode_chat(&chat).unwrap()).unwrap();
            assert_eq!(text, format!("user\n{content}\nassistant\n"));
        }
    }
}

#[test]
fn a_spelling_split_between_the_parts_of_a_message_stays_text() {
    let mut chat = Chat::new();
    let parts = ["<|e ", "nd", "|>"].map(|text| json!({"type": "text", "text": text}));
    chat.messages.push(json!({"role": "user", "content": parts}));
    for model in TOKENIZERS.map(open) {
        assert_eq!(model.render_chat(&chat).unwrap().matches("<|end|>").count(), 2);
        assert_eq!(control_tokens(&model, &chat), [BOS, START, END, START]);
    }
}

#[test]
fn spellings_in_roles_tools_and_variables_stay_text() {
    let source = "{{ messages[0].role }} {{ tools | tojson(true) }} {{ tools }} {{ note }}<|end|>";
    let model = Folder::new("byte-level").with("chat_template.jinja", source).open();
    let mut chat = Chat::new().with_message("<s>", "").with_variable("note", "<pad>");
    chat.tools = Some(vec![json!({"<|start|>": ["</s>"]})]);

    assert_eq!(control_tokens(&model, &chat), [END]);
    let text = model.tokenizer().decode(&model.encode_chat(&chat).unwrap()).unwrap();
    assert_eq!(text + "<|end|>", model.render_chat(&chat).unwrap());
}

#[test]
fn a_token_that_only_the_configuration_calls_special_is_a_control_token() {
    let model = Folder::new("byte-level")
        .with("tokenizer_config.json", json!({"additional_special_tokens": ["<think>"]}))
        .with("chat_template.jinja", "<think>{{ messages[0].content }}")
        .open();
    let think = model.tokenizer().token_id("<think>").unwrap();
    let ids = model.encode_chat(&user("<think>")).unwrap();
    assert_eq!(ids.iter().rposition(|&id| id == think), Some(0));
}

#[test]
fn a_conversation_that_leaves_no_stand_in_is_refused() {
    let content: String = ('\u{100000}'..=char::MAX).collect();
    let outcome = open("byte-level").encode_chat(&user(&content));
    assert!(matches!(outcome, Err(Error::NoFreeCharacter)));
}
