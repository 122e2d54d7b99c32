//! Bad requests get an error that names the cause.

use libmir_server::ServerOptions;
use serde_json::{Value, json};

use crate::support::{CHAT, Running, TEXT, error, hello, read_head};

#[test]
fn a_field_that_cannot_be_honoured_is_named() {
    let server = Running::reference(ServerOptions::new());
    for (path, name, value, cause) in [
        (
            CHAT,
            "tools",
            json!([{"type": "function", "function": {"name": "f"}}]),
            "cannot call tools",
        ),
        (CHAT, "tool_choice", json!("required"), "that `tools` lacks"),
        (CHAT, "response_format", json!({"type": "xml"}), "must have the type"),
        (CHAT, "response_format", json!({"type": "json_object", "schema": {"not": {}}}), "not"),
        (CHAT, "functions", json!([{"name": "f"}]), "not supported"),
        (CHAT, "reasoning_effort", json!("some"), "unknown variant"),
        (CHAT, "stop_token_ids", json!([512]), "outside the vocabulary"),
        (CHAT, "use_beam_search", json!(true), "not supported"),
        (CHAT, "logit_bias", json!({"five": 1}), "token ids to numbers"),
        (CHAT, "logit_bias", json!({"-5": 1}), "token ids to numbers"),
        (CHAT, "logit_bias", json!({"512": 1}), "512"),
        (CHAT, "logit_bias", Value::from_iter((0..1025).map(|id| (id.to_string(), 1))), "1024"),
        (CHAT, "min_tokens", json!(-1), "at least 0"),
        (CHAT, "temperature", json!(-1), "at least 0"),
        (CHAT, "temperature", json!(1e300), "finite"),
        (CHAT, "top_p", json!("all"), "invalid type"),
        (CHAT, "top_k", json!(-2), "positive"),
        (CHAT, "repetition_penalty", json!(0), "above 0"),
        (CHAT, "seed", json!(0.5), "invalid"),
        (CHAT, "n", json!(0), "from 1 to 128"),
        (CHAT, "n", json!(129), "from 1 to 128"),
        (CHAT, "max_tokens", json!(-2), "at least 0"),
        (CHAT, "max_tokens", json!(0), "at least 1"),
        (CHAT, "top_logprobs", json!(1), "needs `logprobs`"),
        (CHAT, "stop", json!(""), "from 1 to 1024 bytes"),
        (CHAT, "stop", json!(vec!["a"; 65]), "at most 64"),
        (CHAT, "stop", json!([1]), "list of strings"),
        (CHAT, "messages", json!(null), "is missing"),
        (CHAT, "messages", json!([]), "1 to 4096"),
        (CHAT, "chat_template_kwargs", json!({"a": "a".repeat(3000)}), "limit of 2048"),
        (TEXT, "logprobs", json!(21), "from 0 to 20"),
        (TEXT, "suffix", json!("end"), "not supported"),
        (TEXT, "best_of", json!(2), "not supported"),
        (TEXT, "prompt", json!([]), "no tokens"),
        (TEXT, "prompt", json!([1, "a"]), "must be a string"),
        (TEXT, "prompt", json!([[1], [512]]), "outside the vocabulary of 512"),
        (TEXT, "prompt", json!(vec!["a"; 129]), "the limit is 128"),
    ] {
        let response = server.post(path, &hello(path, json!({name: value})));
        assert_eq!(error(response, 400, cause)["param"], name);
    }
    error(server.post(CHAT, &hello(CHAT, json!({"model": "other"}))), 404, "only the model `tiny`");
    assert_eq!(server.metric("mir_prompt_tokens_total"), 0);
}

#[test]
fn a_bad_message_is_named_by_its_path() {
    let server = Running::reference(ServerOptions::new());
    let with_part = |part| json!({"role": "user", "content": [part]});
    for (message, path) in [
        (json!("Hi"), ""),
        (json!({"content": "Hi"}), ".role"),
        (json!({"role": "function", "content": "Hi"}), ".role"),
        (json!({"role": "user", "content": 1}), ".content"),
        (
            json!({"role": "assistant", "content": "", "tool_calls": [{}]}),
            ".tool_calls[0].function.name",
        ),
        (with_part(json!({"type": "input_audio"})), ".content[0].type"),
        (
            with_part(json!({"type": "image_url", "image_url": {"url": ""}})),
            ".content[0].image_url.url",
        ),
    ] {
        let (path, body) = (format!("messages[0]{path}"), json!({"messages": [message]}));
        assert_eq!(error(server.post(CHAT, &body), 400, &path)["param"], path);
    }
}

#[test]
fn a_long_prompt_is_refused_and_a_huge_one_is_not_tokenized() {
    let server = Running::reference(ServerOptions::new());
    for (bytes, cause) in [(200, "do not fit in the context of 128"), (1 << 20, "limit of 2048")] {
        let text = "~".repeat(bytes);
        let chat = json!({"messages": [{"role": "user", "content": text}], "stream": true});
        for (path, body) in [(CHAT, chat), (TEXT, json!({"prompt": text}))] {
            let error = error(server.post(path, &body), 400, cause);
            assert_eq!(error["code"], "context_length_exceeded");
            assert!(error["message"].as_str().unwrap().contains("the prompt is too long"));
        }
    }
}

#[test]
fn a_body_must_be_a_json_object_of_bounded_shape() {
    let server = Running::reference(ServerOptions::new());
    for (body, cause) in [
        (String::new(), "not JSON"),
        ("[]".into(), "must be a JSON object"),
        ("[".repeat(100_000), "nests more than 32"),
        (format!("[{}0]", "0,".repeat(1 << 20)), "more than 1048576 values"),
    ] {
        error(server.send("POST", CHAT, None, body.as_bytes()), 400, cause);
    }
    server.answer(TEXT, &json!({"prompt": format!("\"{}", "[".repeat(40))}));
    error(server.get(CHAT), 405, "no GET /v1/chat/completions");
    error(server.get("/v1/files"), 404, "no GET /v1/files");
}

#[test]
fn a_large_body_gets_413() {
    let server = Running::reference(ServerOptions::new().with_max_body_bytes(100));
    let padded = |width| format!("{:width$}", json!({"prompt": "Hi"}).to_string());
    assert_eq!(server.send("POST", TEXT, None, padded(100).as_bytes()).0, 200);
    error(server.send("POST", TEXT, None, padded(101).as_bytes()), 413, "limit of 100 bytes");
    error(server.send("POST", TEXT, None, &vec![b' '; 8 << 20]), 413, "limit of 100 bytes");
    for rest in [
        "content-length: 99999999999\r\n\r\n".into(),
        format!("transfer-encoding: chunked\r\n\r\n65\r\n{}\r\n", padded(101)),
    ] {
        assert_eq!(read_head(&mut server.connect(&format!("POST {TEXT} HTTP/1.1\r\n{rest}"))), 413);
    }
}

#[test]
fn the_keys_guard_the_api_but_not_health_or_metrics() {
    let options = ServerOptions::new().with_api_key("sesame").with_api_key("simsim");
    assert!(!format!("{options:?}").contains("sesame"));
    let server = Running::reference(options);
    let body = hello(CHAT, json!({})).to_string();
    for (method, path, body) in [("GET", "/v1/models", ""), ("POST", CHAT, &body)] {
        let send = |key| server.send(method, path, key, body.as_bytes());
        for key in [None, Some("sesame"), Some("Bearer sesam"), Some("Bearer Sesame")] {
            assert_eq!(error(send(key), 401, "API key")["code"], "invalid_api_key");
        }
        for key in ["Bearer sesame", "bearer sesame", "Bearer simsim"] {
            assert_eq!(send(Some(key)).0, 200);
        }
    }
    assert_eq!([server.get("/health").0, server.get("/metrics").0], [200; 2]);
}
