//! Tokens, their scores and embeddings.

use std::fs;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use libmir_models::Checkpoint;
use libmir_runtime::backend::Positions;
use libmir_runtime::{Engine, EngineOptions, RequestOptions};
use libmir_server::ServerOptions;
use serde_json::{Value, json};

use crate::support::{
    CHAT, MODEL, Running, TEXT, content, encode, error, expected, hello, model_with, session,
};

const EMBEDDINGS: &str = "/v1/embeddings";

fn numbers(list: &Value) -> Vec<f32> {
    list.as_array().unwrap().iter().filter_map(Value::as_f64).map(|number| number as f32).collect()
}

fn assert_near(actual: &[f32], expected: &[f32]) {
    let is_near = actual.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-4);
    assert!(is_near && actual.len() == expected.len(), "{actual:?}\n{expected:?}");
}

#[test]
fn an_echoed_prompt_has_the_scores_with_which_it_was_generated() {
    let server = Running::reference(ServerOptions::new());
    let fields = json!({"max_tokens": 8, "logprobs": 1, "return_token_ids": true});
    let generated = server.answer(TEXT, &hello(TEXT, fields))["choices"][0].take();
    let ids = [&generated["prompt_token_ids"], &generated["token_ids"]]
        .map(|ids| ids.as_array().unwrap().clone());
    let (prompt, scores) = (ids.concat(), numbers(&generated["logprobs"]["token_logprobs"]));
    assert_eq!(ids[1], expected("raw")["ids"].as_array().unwrap()[..8]);

    let body = json!({"prompt": prompt, "echo": true, "logprobs": 1, "max_tokens": 0});
    let echoed = server.answer(TEXT, &body)["choices"][0].take();
    assert!(echoed["text"].as_str().unwrap().starts_with("Hello there"));
    assert!(
        echoed["logprobs"]["token_logprobs"][0].is_null()
            && echoed["logprobs"]["top_logprobs"][0].is_null()
    );
    assert_near(&numbers(&echoed["logprobs"]["token_logprobs"])[ids[0].len() - 1..], &scores);
    assert_eq!(server.stream(TEXT, body)[0]["choices"][0], echoed);

    // A harness calls a token greedy if its figure equals the best one.
    let columns = &echoed["logprobs"];
    for at in ids[0].len()..prompt.len() {
        let top = Vec::from_iter(columns["top_logprobs"][at].as_object().unwrap().values());
        assert_eq!(top, [&columns["token_logprobs"][at]]);
    }

    // A harness drops the last figure, which must be there even if it is a stop token's.
    let body = json!({"prompt": ids[0], "echo": true, "logprobs": 1, "max_tokens": 1, "stop_token_ids": [ids[1][0]]});
    let stopped = numbers(&server.answer(TEXT, &body)["choices"][0]["logprobs"]["token_logprobs"]);
    assert_near(&stopped[ids[0].len() - 1..], &scores[..1]);
}

#[test]
fn tokenize_gives_a_chats_prompt_and_detokenize_its_text() {
    let server = Running::reference(ServerOptions::new());
    let ids =
        server.answer(CHAT, &hello(CHAT, json!({"return_token_ids": true})))["prompt_token_ids"]
            .take();
    assert_eq!(server.answer("/tokenize", &hello(CHAT, json!({})))["tokens"], ids);
    let bare =
        server.answer("/tokenize", &json!({"prompt": "Hi <|end|>🦀", "add_special_tokens": false}));
    assert_eq!(server.answer("/detokenize", &bare)["prompt"], "Hi <|end|>🦀");
    error(server.post("/detokenize", &json!({"tokens": [9999]})), 400, "outside the vocabulary");
}

#[test]
fn control_tokens_can_be_kept_and_a_grammar_holds() {
    let (server, _) = Running::scripted("a<|start|>b", ServerOptions::new());
    let kept =
        server.answer(CHAT, &hello(CHAT, json!({"max_tokens": 3, "skip_special_tokens": false})));
    assert_eq!(content(&kept, 0), "a<|start|>b");

    let server = Running::reference(ServerOptions::new());
    let fields =
        json!({"structured_outputs": {"regex": "[a-c]{4}"}, "n": 4, "temperature": 2, "seed": 1});
    for choice in server.answer(TEXT, &hello(TEXT, fields))["choices"].as_array().unwrap() {
        let text = choice["text"].as_str().unwrap();
        assert!(
            choice["finish_reason"] == "stop"
                && text.len() == 4
                && text.chars().all(|c| "abc".contains(c))
        );
    }
}

#[test]
fn embeddings_follow_the_models_files() {
    let module =
        |kind| json!({"path": kind, "type": format!("sentence_transformers.models.{kind}")});
    let folder = model_with(
        "modules.json",
        &json!(["Transformer", "Pooling", "Normalize"].map(module)).to_string(),
    );
    fs::create_dir(folder.path().join("Pooling")).unwrap();
    fs::write(folder.path().join("Pooling/config.json"), r#"{"pooling_mode_lasttoken": true}"#)
        .unwrap();
    let (server, tokens) = (Running::in_folder(folder.path()), encode("Hello there"));

    let mut engine =
        Engine::new(session(&Checkpoint::open(MODEL).unwrap(), MODEL), EngineOptions::new())
            .unwrap();
    engine
        .submit(
            &tokens[..],
            RequestOptions::new().with_max_tokens(0).with_hidden_states(Positions::Last),
        )
        .unwrap();
    let state = engine.run().unwrap().remove(0).report.hidden_states;
    let unit = |values: &[f32]| {
        let length = values.iter().map(|value| value * value).sum::<f32>().sqrt();
        Vec::from_iter(values.iter().map(|value| value / length))
    };

    let many = server.answer(EMBEDDINGS, &json!({"input": vec![&tokens; 130]}));
    assert_eq!(
        [&many["usage"]["prompt_tokens"], &many["data"][129]["index"]],
        [130 * tokens.len(), 129]
    );
    assert_near(&numbers(&many["data"][129]["embedding"]), &unit(&state));
    let cut = server.answer(
        EMBEDDINGS,
        &json!({"input": tokens, "dimensions": 5, "encoding_format": "base64"}),
    );
    let bytes = STANDARD.decode(cut["data"][0]["embedding"].as_str().unwrap()).unwrap();
    assert_near(
        &Vec::from_iter(bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes)),
        &unit(&state[..5]),
    );

    error(server.post(EMBEDDINGS, &json!({"input": "Hi", "dimensions": 9999})), 400, "from 1 to");
    error(
        Running::reference(ServerOptions::new()).post(EMBEDDINGS, &json!({"input": "Hi"})),
        400,
        "no modules.json",
    );
}
