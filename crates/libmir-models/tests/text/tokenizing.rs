use serde::Deserialize;
use serde_json::Value;

use crate::support::{BOS, Folder, PAD, TOKENIZERS, expected, open, user};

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
