//! A model's generation settings, from its files to its answers, against what transformers gives.

use std::{fs, path::Path};

use libmir_models::Checkpoint;
use libmir_models::text::{RequestOverrides, TextModel};
use libmir_reference::{ReferenceModel, ReferenceSession};
use libmir_runtime::{Answer, Engine, EngineOptions, FinishReason, SessionOptions};
use serde_json::{Value, json};

const FIXTURES: &str = "../../fixtures/text";

fn answer(settings: &Value, prompt: &[u32], overrides: &RequestOverrides) -> Answer {
    let folder = tempfile::tempdir().unwrap();
    for file in fs::read_dir(Path::new(FIXTURES).join("byte-level")).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
    }
    fs::write(folder.path().join("generation_config.json"), settings.to_string()).unwrap();
    let text = TextModel::open(&folder).unwrap();
    let model = ReferenceModel::load(&Checkpoint::open(&folder).unwrap(), |_, _| {}).unwrap();
    let options = SessionOptions::new().with_sampled_vocabulary(text.tokenizer().vocabulary());
    let session = ReferenceSession::new(&model, options).unwrap();
    let mut engine = Engine::new(session, EngineOptions::new()).unwrap();
    engine.submit(prompt, text.request(prompt, overrides).unwrap()).unwrap();
    engine.run().unwrap().remove(0)
}

#[test]
fn each_setting_gives_the_tokens_of_transformers() {
    let expected = fs::read(Path::new(FIXTURES).join("expected.json")).unwrap();
    let expected: Value = serde_json::from_slice(&expected).unwrap();
    let cases = expected["settings"].as_array().unwrap();
    assert!(!cases.is_empty());
    for case in cases {
        let prompt: Vec<u32> = serde_json::from_value(case["prompt_ids"].clone()).unwrap();
        let Answer { mut tokens, outcome, .. } =
            answer(&case["settings"], &prompt, &RequestOverrides::new());
        if let FinishReason::Stop(token) = outcome.unwrap() {
            tokens.push(token);
        }
        assert_eq!(json!(tokens), case["ids"], "{}", case["settings"]);
    }
}

#[test]
fn a_stop_string_that_spells_a_control_token_ends_the_answer() {
    const PAD: u32 = 4;
    let mut overrides = RequestOverrides::new().with_max_tokens(8);
    overrides.logit_bias = vec![(PAD, 100.0)];
    let answer = answer(&json!({"stop_strings": "<pad><pad>"}), &[0], &overrides);
    assert_eq!((answer.tokens, answer.outcome), (vec![PAD; 2], Ok(FinishReason::StopString(0))));
}
