//! However a request is mutated, it is answered or refused, and the server stays whole.

use libmir_server::ServerOptions;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{RngSeed, TestRunner};
use serde_json::{Value, json};

use crate::support::{CHAT, Running, TEXT, chunks, expected, hello};

/// A good request that uses most fields.
fn request() -> impl Strategy<Value = (&'static str, Value)> {
    (select(vec![CHAT, TEXT]), any::<bool>()).prop_map(|(path, stream)| {
        let mut body = json!({
            "model": "tiny", "max_tokens": 3, "n": 2, "seed": 1, "temperature": 0.8, "top_p": 0.9,
            "top_k": 5, "min_p": 0.1, "frequency_penalty": 0.1, "repetition_penalty": 1.1,
            "stop": ["is", "é"], "stream": stream, "stream_options": {"include_usage": true},
        });
        if path == CHAT {
            body["messages"] = json!([
                {"role": "system", "content": "Be kind."},
                {"role": "user", "content": [{"type": "text", "text": "Hi"}], "name": "me"},
            ]);
            body["chat_template_kwargs"] = json!({"bos_token": "<s>"});
            (body["logprobs"], body["top_logprobs"]) = (true.into(), 2.into());
        } else {
            (body["prompt"], body["logprobs"]) = (json!(["Hi", [5, 6]]), 2.into());
        }
        (path, body)
    })
}

fn value() -> impl Strategy<Value = Value> {
    let edges = json!([
        null,
        true,
        false,
        0,
        1,
        -1,
        0.5,
        20,
        511,
        1e-45,
        3e38,
        -1e308,
        u32::MAX,
        u64::MAX,
        i64::MIN,
        "",
        "user",
        "text",
        "image_url",
        "<|end|>",
        "\0",
        "\u{100000}",
        [],
        {},
    ]);
    let edges = select(edges.as_array().unwrap().clone());
    prop_oneof![4 => edges, 1 => ".{0,40}".prop_map(Value::from)].prop_recursive(2, 6, 3, |inner| {
        let key = select(vec!["role", "content", "type", "text", "messages", ""]);
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
            prop::collection::vec((key, inner), 0..3).prop_map(Value::from_iter),
        ]
    })
}

/// The JSON pointers of all that is inside `value`.
fn pointers(value: &Value) -> Vec<String> {
    let children: Vec<_> = match value {
        Value::Array(items) => (0..).map(|at: usize| at.to_string()).zip(items).collect(),
        Value::Object(fields) => fields.keys().cloned().zip(fields.values()).collect(),
        _ => Vec::new(),
    };
    let below = |(key, child): (String, _)| {
        pointers(child).into_iter().chain([String::new()]).map(move |rest| format!("/{key}{rest}"))
    };
    children.into_iter().flat_map(below).collect()
}

fn check(bodies: impl Strategy<Value = (&'static str, Vec<u8>)>) {
    let server = Running::reference(ServerOptions::new());
    let rng_seed = RngSeed::Fixed(8);
    let config =
        ProptestConfig { cases: 500, rng_seed, failure_persistence: None, ..<_>::default() };
    let outcome = TestRunner::new(config).run(&bodies, |(path, body)| {
        let (status, text) = server.send("POST", path, None, &body);
        let is_stream = text.starts_with("data: ");
        for object in if is_stream { chunks(&text) } else { vec![serde_json::from_str(&text)?] } {
            let is_refusal = matches!(status, 400 | 404) && object["error"]["message"].is_string();
            prop_assert!(is_refusal || (status == 200 && object["choices"].is_array()), "{text}");
        }
        Ok(())
    });
    outcome.unwrap();

    let statuses = [200, 400].map(|status| format!("mir_responses_total{{status=\"{status}\"}}"));
    assert!(statuses.iter().all(|name| server.metric(name) >= 10));
    server.wait_for_free_pages();
    let answer = server.answer(TEXT, &hello(TEXT, json!({})));
    assert_eq!(answer["choices"][0]["text"], expected("raw")["text"]);
    server.finish().unwrap();
}

#[test]
fn any_value_in_any_place_is_answered_or_refused() {
    let changes = prop::collection::vec((any::<Index>(), value()), 1..3);
    check((request(), changes).prop_map(|((path, mut body), changes)| {
        for (place, value) in changes {
            let pointers = pointers(&body);
            *body.pointer_mut(place.get::<String>(&pointers)).unwrap() = value;
        }
        (path, body.to_string().into())
    }));
}

#[test]
fn any_bytes_in_any_place_are_answered_or_refused() {
    let bytes = prop::collection::vec(prop_oneof![any::<u8>(), b'0'..=b'9'], 0..2);
    check((request(), any::<Index>(), 0..2_usize, bytes).prop_map(
        |((path, body), place, cut, bytes)| {
            let mut body = body.to_string().into_bytes();
            let start = place.index(body.len());
            body.splice(start..start + cut, bytes);
            (path, body)
        },
    ));
}
