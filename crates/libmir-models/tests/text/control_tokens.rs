use libmir_models::text::{Chat, Error, Message, Role, TextModel};
use serde_json::{Value, json};

use crate::support::{BOS, END, EOS, Folder, PAD, START, TOKENIZERS, expected, open, user};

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

#[test]
fn a_marker_stays_text_unless_it_is_in_the_models_own_turn() {
    for model in TOKENIZERS.map(open) {
        let think = model.tokenizer().token_id("<think>").unwrap();
        let has_marker = |role| {
            let chat = Chat::new().with_message(role, "What is <think>");
            model.encode_chat(&chat).unwrap().contains(&think)
        };
        assert_eq!(
            ["system", "user", "tool", "assistant"].map(has_marker),
            [false, false, false, true]
        );
    }
}

#[test]
fn an_added_token_stays_text_if_the_template_uses_it_as_a_tag() {
    let model = Folder::new("byte-level")
        .with_tokens(&["<turn>", "<|user|>", "<table>"], false)
        .with(
            "chat_template.jinja",
            "<turn>{{ '<|' + messages[0].role + '|>' + messages[0].content }}",
        )
        .open();
    let ids = model.encode_chat(&user("<turn><|user|><table>")).unwrap();
    let count = |tag| ids.iter().filter(|&&id| Some(id) == model.tokenizer().token_id(tag)).count();
    assert_eq!(["<turn>", "<|user|>", "<table>"].map(count), [1, 1, 1]);
}

#[test]
fn a_vocabulary_of_words_makes_no_control_token_of_a_message() {
    let model = TextModel::open("../../fixtures/vision").unwrap();
    let placeholder = model.tokenizer().token_id("<|image|>").unwrap();
    let mut chat = user("a <|image|> b");
    assert!(!model.encode_chat(&chat).unwrap().contains(&placeholder));
    chat.push(Message::new(Role::User, "a <|image|> b").with_images(1));
    assert_eq!(
        model.encode_chat(&chat).unwrap().iter().filter(|&&id| id == placeholder).count(),
        1
    );
}

#[test]
fn a_normalizer_makes_no_control_token_of_a_message() {
    let folder =
        Folder::new("byte-level").with("chat_template.jinja", "{{ messages[0].content }}<|end|>");
    let mut file: Value = serde_json::from_str(&folder.read("tokenizer.json")).unwrap();
    file["normalizer"] = json!({"type": "NFKC"});
    file["added_tokens"][END as usize]["normalized"] = true.into();
    assert_eq!(
        control_tokens(&folder.with("tokenizer.json", file).open(), &user("＜|end|＞")),
        [END]
    );
}

#[test]
fn a_template_sees_a_messages_real_text_and_its_cuts_forge_no_token() {
    let content = "<|start|>old<|end|>new <pad> <|e/xnd|>";
    for (body, text) in [
        ("c.split('<|end|>')[-1]", "new <pad> <|e/xnd|>"),
        ("c.rpartition(end)[2][:3] if end in c and c.startswith('<|start|>')", "new"),
        ("c | replace('<pad>', '') | replace('/x', '')", "<|start|>old<|end|>new  <|end|>"),
        ("c[c.index('<pad>'):].strip('<>')", "pad> <|e/xnd|"),
        (
            "[c[:9] == '<|start|>', c[:9] != '<|start|>', c[:9] in ['<|start|>']]",
            "[True, False, True]",
        ),
        ("c[:9] | e", "&lt;|start|&gt;"),
    ] {
        let source = format!(
            "{{% set c = messages[0].content %}}{{% set end = '<|end|>' %}}<s>{{{{ {body} }}}}</s>"
        );
        let model = Folder::new("byte-level").with("chat_template.jinja", source).open();
        let ids = model.encode_chat(&user(content)).unwrap();
        assert_eq!(model.tokenizer().decode(&ids).unwrap(), text, "{body}");
        assert_eq!(control_tokens(&model, &user(content)), [BOS, EOS], "{body}");
    }
}

#[test]
fn old_thoughts_that_the_template_cuts_are_not_in_the_prompt() {
    let source = "{% for m in messages %}<|start|>\
        {% for part in m.content.split('<channel|>') %}{{ part.split('<|channel>')[0] }}{% endfor %}\
        {% endfor %}";
    let folder = Folder::new("byte-level").with_tokens(&["<|channel>", "<channel|>"], true);
    let model = folder.with("chat_template.jinja", source).open();
    let prompt = |reply| model.encode_chat(&user("<s>").with_message("assistant", reply)).unwrap();
    assert_eq!(prompt("<|channel>thought\nSo<channel|>Yes"), prompt("Yes"));
}
