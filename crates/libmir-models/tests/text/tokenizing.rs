use libmir_models::Checkpoint;
use serde::Deserialize;
use serde_json::Value;
use serde_json::json;

use crate::support::{BOS, Folder, PAD, TOKENIZERS, expected, fixture, open, user};

#[derive(Deserialize)]
struct Case {
    text: String,
    ids: Vec<u32>,
    decoded: String,
}

#[test]
fn raw_prompts_match_transformers() {
    for name in TOKENIZERS {
        let model = open(name);
        let tokenizer = model.tokenizer();
        assert_eq!(tokenizer.vocabulary(), expected::<usize>(&format!("/{name}/vocabulary")));
        for case in expected::<Vec<Case>>(&format!("/{name}/texts")) {
            assert_eq!(tokenizer.encode(&case.text).unwrap(), case.ids, "{name}: {}", case.text);
            assert_eq!(tokenizer.decode(&case.ids).unwrap(), case.decoded);
        }
    }
}

#[test]
fn a_chat_has_one_bos_though_template_and_tokenizer_both_add_it() {
    for model in TOKENIZERS.map(open) {
        let count = |ids: Vec<u32>| ids.into_iter().filter(|&id| id == BOS).count();
        let text = model.render_chat(&user("Hi")).unwrap();
        assert_eq!(count(model.tokenizer().encode(&text).unwrap()), 2);
        assert_eq!(count(model.encode_chat(&user("Hi")).unwrap()), 1);
    }
}

#[test]
fn the_files_length_cap_and_padding_are_cleared() {
    for name in TOKENIZERS {
        let folder = Folder::new(name);
        let file: Value = serde_json::from_str(&folder.read("tokenizer.json")).unwrap();
        assert_eq!(file["truncation"]["max_length"], 4);
        assert!(file["padding"].is_object());

        let model = folder.open();
        let long = "the quick fox ".repeat(100);
        let ids = model.tokenizer().encode(&long).unwrap();
        assert_eq!(model.tokenizer().decode(&ids).unwrap(), long);
        assert!(!model.tokenizer().encode("a").unwrap().contains(&PAD));
    }
}

#[test]
fn a_bad_tokenizer_file_is_named_with_its_cause() {
    let folder = || Folder::new("byte-level");
    let pointer = "version https://git-lfs.github.com/spec/v1\n";
    for (folder, cause) in [
        (folder().without("tokenizer.json"), "cannot read"),
        (folder().with("tokenizer.json", "{\"model\": "), "is malformed"),
        (folder().with("tokenizer.json", "{}"), "is malformed"),
        (folder().with("tokenizer.json", pointer), "Git LFS pointer"),
    ] {
        let error = folder.error();
        assert!(error.contains("tokenizer.json") && error.contains(cause), "{error}");
    }
}

#[test]
fn a_tokenizer_that_contradicts_itself_is_refused() {
    let unknown_start = serde_json::json!({
        "type": "TemplateProcessing",
        "single": [{ "SpecialToken": { "id": "<absent>", "type_id": 0 } }],
        "pair": [],
        "special_tokens": {},
    });
    let long_prefix = ("/model/continuing_subword_prefix", "longer than any token".into());
    for (pointer, value) in [long_prefix, ("/post_processor", unknown_start)] {
        let folder = Folder::new("byte-fallback");
        let mut file: serde_json::Value =
            serde_json::from_str(&folder.read("tokenizer.json")).unwrap();
        *file.pointer_mut(pointer).unwrap() = value;
        let message = folder.with("tokenizer.json", file).error();
        assert!(message.contains("tokenizer.json") && message.contains("contradict"), "{message}");
    }
}

#[test]
fn tokens_that_only_the_files_beside_the_tokenizer_list_are_added() {
    let token = |content| json!({"content": content, "special": true, "normalized": false});
    let by_id = json!({"303": token("<|over|>"), "302": token("<|im_start|>")});
    let eos = "<|over|>";
    let folders = [
        ("tokenizer_config.json", json!({"added_tokens_decoder": by_id, "eos_token": eos})),
        ("added_tokens.json", json!({eos: 303, "<|im_start|>": 302})),
        ("tokenizer_config.json", json!({"bos_token": "<|im_start|>", "eos_token": token(eos)})),
        ("special_tokens_map.json", json!({"additional_special_tokens": ["<|im_start|>", eos]})),
    ];
    for (file, content) in folders {
        let config = std::fs::read_to_string(fixture("byte-level/config.json")).unwrap();
        let folder = Folder::new("byte-level").with(file, &content).with("config.json", config);
        let model = folder.open();
        let ids = model.tokenizer().encode_without_added_tokens("<|im_start|><|over|>");
        assert_eq!(ids.unwrap(), [302, 303], "{content}");
        assert_eq!(model.stop_tokens().contains(&303), content.get("eos_token").is_some());
        assert_eq!(model.tokenizer().vocabulary(), 304);
        assert_eq!(Checkpoint::random(folder.path(), 0).unwrap().tokenizer_vocabulary(), Some(304));
    }
}

#[test]
fn a_checkpoint_knows_how_many_of_its_rows_are_tokens() {
    let rows = |folder| Checkpoint::open(folder).unwrap().tokenizer_vocabulary();
    assert_eq!(rows(fixture("byte-level")), Some(expected("/byte-level/vocabulary")));
    assert_eq!(rows(fixture("../models/llama")), None);
}
