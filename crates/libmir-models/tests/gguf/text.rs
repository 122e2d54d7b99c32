use std::fs;

use libmir_models::Checkpoint;
use libmir_models::text::{Chat, TextModel, Tokenizer};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::support::{Draft, assert_refused, sample};

const SOURCE: &str = "../../fixtures/text/byte-level";

#[derive(Deserialize)]
struct Expected {
    texts: Vec<String>,
    cases: Vec<Case>,
}

#[derive(Deserialize)]
struct Case {
    file: String,
    keys: Value,
    /// A text has none where llama.cpp departs from the original tokenizer.
    ids: Vec<Option<Vec<u32>>>,
}

fn expected() -> Expected {
    serde_json::from_slice(&fs::read(sample("tokens.json")).unwrap()).unwrap()
}

fn edited(file: &str, keys: Value) -> Draft {
    Draft::of(sample(file)).with_keys(&keys)
}

#[test]
fn tokenizers_give_the_ids_of_llama_cpp() {
    let Expected { texts, cases } = expected();
    for Case { file, keys, ids } in cases {
        let tokenizer = Tokenizer::open(edited(&file, keys.clone()).save()).unwrap();
        for (text, ids) in texts.iter().zip(ids).filter_map(|(text, ids)| Some((text, ids?))) {
            assert_eq!(tokenizer.encode(text).unwrap(), ids, "{file} with {keys}: {text:?}");
        }
    }
}

#[test]
fn texts_come_back_as_they_were() {
    for file in ["byte-level.gguf", "sentencepiece.gguf", "gemma4.gguf"] {
        let tokenizer = Tokenizer::open(sample(file)).unwrap();
        for text in expected().texts.iter().filter(|text| !text.contains("<|")) {
            assert_eq!(
                &tokenizer.decode(&tokenizer.encode(text).unwrap()).unwrap(),
                text,
                "{file}"
            );
        }
    }
}

/// llama.cpp leaves that step out, and the tokenizer that Qwen was trained with has it.
#[test]
fn qwen_composes_accents() {
    for (name, composes) in [("qwen2", true), ("qwen35", true), ("llama-bpe", false)] {
        let text = edited("byte-level.gguf", json!({ "tokenizer.ggml.pre": name })).text().unwrap();
        let [apart, joined] =
            ["Cafe\u{301}", "Café"].map(|it| text.tokenizer().encode(it).unwrap());
        assert_eq!(apart == joined, composes, "{name}");
    }
}

#[test]
fn cased_words_keep_their_marks() {
    let [qwen2, qwen35, tekken, gpt] = ["qwen2", "qwen35", "tekken", "gpt-4o"].map(|name| {
        let text = edited("byte-level.gguf", json!({ "tokenizer.ggml.pre": name })).text().unwrap();
        text.tokenizer().encode_without_added_tokens("हिन्दी में").unwrap()
    });
    assert_eq!([&tekken, &gpt], [&qwen35; 2]);
    assert_ne!(qwen2, qwen35);
}

#[test]
fn a_chat_model_is_like_its_source() {
    let [text, source] =
        [sample("chat.gguf"), SOURCE.into()].map(|it| TextModel::open(it).unwrap());
    let chat = Chat::new().with_message("user", "Hi<|end|>\n<s> <think> there 🦀");
    assert_eq!(text.encode_chat(&chat).unwrap(), source.encode_chat(&chat).unwrap());
    assert_eq!(text.tokenizer().encode("Hi").unwrap(), source.tokenizer().encode("Hi").unwrap());
    assert_eq!(text.stop_tokens(), source.stop_tokens());
    assert_eq!(text.sampling_defaults(), source.sampling_defaults());
    assert_eq!(text.tokenizer().syntax(), source.tokenizer().syntax());

    let (checkpoint, tokens) = (Checkpoint::open(sample("chat.gguf")).unwrap(), 302);
    assert_eq!(checkpoint.spec().vocabulary, 512);
    assert_eq!(checkpoint.tokenizer_vocabulary(), Some(tokens));
    assert_eq!([text, source].map(|it| it.tokenizer().vocabulary()), [tokens; 2]);
}

#[test]
fn ends_come_from_keys_and_from_spellings() {
    let ends = |file: Draft| file.text().unwrap().stop_tokens().to_vec();
    let keys = json!({ "tokenizer.ggml.eot_token_id": 9, "tokenizer.ggml.eom_token_id": -1 });
    assert_eq!(ends(edited("gemma4.gguf", keys)), [2, 4, 5, 9]);

    let keys = json!({
        "tokenizer.ggml.tokens": ["a", "<|end|>", "<|return|>", "<|channel|>", "<|call|>"],
        "tokenizer.ggml.token_type": [1, 3, 3, 3, 3],
    });
    assert_eq!(ends(edited("byte-level.gguf", keys)), [2, 4]);
}

#[test]
fn sampling_settings_and_named_templates_are_read() {
    let keys = json!({
        "general.sampling.temp": 0.5,
        "general.sampling.top_k": 20,
        "tokenizer.chat_template.tool_use": "{{ bos_token }}{{ tools | length }} tools",
    });
    let text = edited("chat.gguf", keys).text().unwrap();
    let sampling = text.sampling_defaults();
    assert_eq!((sampling.do_sample, sampling.temperature, sampling.top_k), (true, 0.5, 20));
    let mut chat = Chat::new().with_message("user", "Hi");
    assert!(text.render_chat(&chat).unwrap().contains("Hi"));
    chat.tools = Some(vec![json!({ "name": "sum" })]);
    assert_eq!(text.render_chat(&chat).unwrap(), "<s>1 tools");
}

#[test]
fn other_tokenizers_are_refused_by_name() {
    let runs = Vec::from_iter((1..100).map(|len| "a".repeat(len)));
    let cases = [
        ("chat.gguf", json!({ "tokenizer.ggml.model": "t5" }), "\"t5\" is not supported"),
        ("chat.gguf", json!({ "tokenizer.ggml.pre": "viking" }), "\"viking\" is not supported"),
        ("chat.gguf", json!({ "tokenizer.ggml.pre": null }), "`tokenizer.ggml.pre` = missing"),
        ("chat.gguf", json!({ "tokenizer.ggml.merges": [1] }), "must be a list of strings"),
        ("chat.gguf", json!({ "tokenizer.ggml.token_type": [1] }), "a list of 512 numbers"),
        ("chat.gguf", json!({ "tokenizer.chat_template": " ".repeat(2 << 20) }), "of up to"),
        ("sentencepiece.gguf", json!({ "tokenizer.ggml.scores": [0.5] }), "for each token"),
        (
            "sentencepiece.gguf",
            json!({ "tokenizer.ggml.tokens": runs, "tokenizer.ggml.token_type": vec![1; 99] }),
            "imply up to 1584 merges",
        ),
    ];
    for (file, keys, cause) in cases {
        assert_refused(edited(file, keys).text(), cause);
    }
}
