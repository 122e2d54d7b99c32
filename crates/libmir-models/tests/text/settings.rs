use serde_json::json;

use crate::support::{END, EOS, Folder};

fn folder() -> Folder {
    Folder::new("byte-level")
}

#[test]
fn stop_tokens_are_gathered_from_every_source() {
    let model = folder()
        .with("config.json", json!({"eos_token_id": 9, "text_config": {"eos_token_id": [8, 9]}}))
        .with("generation_config.json", json!({"eos_token_id": [END, 7, -1]}))
        .open();
    assert_eq!(model.stop_tokens(), [EOS, END, 7, 8, 9]);
}

#[test]
fn the_tokenizers_end_token_is_read_in_its_older_spellings() {
    let token = json!({"eos_token": {"content": "<|end|>", "lstrip": false}});
    assert_eq!(folder().with("tokenizer_config.json", &token).open().stop_tokens(), [END]);
    let older = folder().without("tokenizer_config.json").with("special_tokens_map.json", &token);
    assert_eq!(older.open().stop_tokens(), [END]);
}

#[test]
fn a_stop_token_of_the_wrong_type_is_refused() {
    let error = folder().with("generation_config.json", json!({"eos_token_id": "</s>"})).error();
    assert!(error.contains("generation_config.json") && error.contains("eos_token_id"), "{error}");
}

#[test]
fn sampling_comes_from_the_generation_file_over_transformers_defaults() {
    let read = |folder: &Folder| {
        let sampling = folder.open().sampling_defaults().clone();
        (sampling.do_sample, sampling.temperature, sampling.top_k, sampling.top_p)
    };
    let folder = folder();
    assert_eq!(read(&folder), (false, 1.0, 0, 1.0));
    let folder = folder.with("config.json", json!({"do_sample": true, "top_k": 5}));
    assert_eq!(read(&folder), (true, 1.0, 5, 1.0));
    let settings = json!({"do_sample": true, "temperature": 0.6, "top_p": 0.9});
    assert_eq!(read(&folder.with("generation_config.json", settings)), (true, 0.6, 50, 0.9));
}

#[test]
fn settings_that_are_not_applied_are_listed() {
    let settings =
        json!({"repetition_penalty": 1.1, "min_p": null, "num_beams": 1, "typical_p": 0.9});
    let model = folder().with("generation_config.json", settings).open();
    let sampling = model.sampling_defaults();
    assert_eq!((sampling.repetition_penalty, sampling.min_p), (1.1, 0.0));
    assert_eq!(sampling.unapplied, ["typical_p"]);
}
