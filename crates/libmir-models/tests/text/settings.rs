use libmir_models::text::{Error, RequestOverrides, SamplingOverrides};
use libmir_runtime::backend::Bias;
use serde_json::{Value, json};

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

#[test]
fn every_setting_that_changes_the_result_and_is_not_applied_is_named() {
    let on = json!({
        "num_beams": 2, "num_beam_groups": 2, "num_return_sequences": 2, "force_words_ids": [[5]],
        "top_h": 0.4, "epsilon_cutoff": 3e-4, "eta_cutoff": 3e-4, "penalty_alpha": 0.6,
        "dola_layers": "high", "guidance_scale": 1.5, "watermarking_config": {"bias": 2.0},
        "token_healing": true,
    });
    let unapplied = |settings: &Value| {
        folder()
            .with("generation_config.json", settings)
            .open()
            .sampling_defaults()
            .unapplied
            .clone()
    };
    assert!(unapplied(&on).into_iter().eq(on.as_object().unwrap().keys()));
    let off = json!({"guidance_scale": 1.0, "eta_cutoff": 0.0, "token_healing": false, "use_cache": true});
    assert_eq!(unapplied(&off), [""; 0]);
}

#[test]
fn a_token_that_hands_over_to_a_tool_stops_where_no_file_lists_it() {
    let model = folder().with_tokens(&["<|call|>", "<|channel|>", "<|eom_id|>"], true).open();
    let id = |spelling| model.tokenizer().token_id(spelling).unwrap();
    assert_eq!(model.stop_tokens(), [EOS, id("<|call|>"), id("<|eom_id|>")]);
}

#[test]
fn qwens_end_of_turn_stops_where_the_config_names_only_the_end_of_text() {
    let folder = folder().with_tokens(&["<|im_end|>"], true);
    let model = folder.with("config.json", json!({"text_config": {"eos_token_id": EOS}})).open();
    assert_eq!(model.stop_tokens(), [EOS, model.tokenizer().token_id("<|im_end|>").unwrap()]);
}

#[test]
fn settings_are_read_as_python_writes_them() {
    let settings = r#"{"do_sample": true, "top_k": 50.0, "eos_token_id": [3.0], "a": NaN,
        "max_time": Infinity, "b": [1e999], "stop_strings": "NaN \" Infinity",
        "sequence_bias": [[[7], -Infinity]]}"#;
    let model = folder().with("generation_config.json", settings).open();
    assert_eq!((model.sampling_defaults().top_k, model.stop_tokens()), (50, &[EOS, END][..]));
    let request = model.request(&[0], &RequestOverrides::new()).unwrap();
    assert_eq!((request.biases, request.max_time), (vec![Bias::ban(7)], None));
    assert_eq!(request.stop_strings, ["NaN \" Infinity"]);

    let error = folder().with("generation_config.json", r#"{"repetition_penalty": NaN}"#).error();
    assert!(error.contains("`repetition_penalty` must be a positive number"), "{error}");
}

#[test]
fn an_old_config_gives_its_settings_but_not_transformers_own_length() {
    let config =
        json!({"max_length": 20, "text_config": {"suppress_tokens": [9], "max_length": 20}});
    let model = folder().with("config.json", config).open();
    let request = model.request(&[0], &RequestOverrides::new()).unwrap();
    assert_eq!((request.biases, request.max_length), (vec![Bias::ban(9)], None));
}

#[test]
fn a_callers_overrides_lie_over_the_models_settings() {
    let settings = json!({"max_new_tokens": 9, "min_length": 4, "stop_strings": ["b"], "suppress_tokens": [5]});
    let model = folder().with("generation_config.json", settings).open();
    let mut given = RequestOverrides::new();
    given.default_max_tokens = Some(16);
    assert_eq!(model.request(&[0], &given).unwrap().max_tokens, Some(9));

    (given.max_tokens, given.min_tokens, given.ignore_eos) = (Some(30), Some(2), true);
    (given.stop_strings, given.stop_tokens) = (vec!["a".into()], vec![8]);
    given.logit_bias = vec![(6, 1.5)];
    let request = model.request(&[0], &given).unwrap();
    assert_eq!((request.max_tokens, request.min_tokens, request.min_length), (Some(30), 2, 0));
    assert_eq!(
        (request.stop_strings, request.stop_tokens),
        (vec!["a".into(), "b".into()], vec![8])
    );
    assert_eq!(request.biases, [Bias::ban(5), Bias::new(6, 1.5)]);

    given.logit_bias = vec![(9999, 1.0)];
    assert!(matches!(model.request(&[0], &given), Err(Error::Setting { name: "logit_bias", .. })));
}

#[test]
fn a_seed_of_minus_one_is_no_seed() {
    let seed = |seed| SamplingOverrides::default().with_seed(seed).for_answer(1).seed;
    assert_eq!([-1, 0, -3].map(seed), [None, Some(1), Some(u64::MAX - 1)]);
}
