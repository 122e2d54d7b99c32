//! Requests that are large, or ask for much, beside small ones.

use std::io::read_to_string;
use std::time::Duration;

use libmir_server::ServerOptions;
use serde_json::{Value, json};

use crate::support::{CHAT, Running, TEXT, chunks, endless, error, hello, model_with, read_head};

fn impatient() -> ServerOptions {
    ServerOptions::new().with_keep_alive(Duration::from_millis(1))
}

#[test]
fn a_small_request_is_answered_before_large_ones_are_tokenized() {
    let (server, _) = Running::scripted("a", impatient());
    let large = json!({"prompt": vec!["Hello there ".repeat(22_000); 32], "stream": true});
    let mut large = [(); 4].map(|()| server.open(&large));
    assert_eq!(large.each_mut().map(read_head), [200; 4]);
    let small = server.answer(TEXT, &json!({"prompt": "Hi", "max_tokens": 1}));
    assert_eq!(small["usage"]["prompt_tokens"], server.metric("mir_prompt_tokens_total"));

    drop(large);
    server.finish().unwrap();
}

#[test]
fn a_refusal_that_comes_after_a_stream_has_begun_is_its_last_event() {
    let (server, _) = Running::scripted("a", impatient());
    let mut late =
        server.open(&json!({"prompt": ["Hello ".repeat(50_000), [512]], "stream": true}));
    assert_eq!(read_head(&mut late), 200);
    let events = chunks(&read_to_string(late).unwrap());
    assert_eq!((events.len(), &events[0]["error"]["param"]), (1, &json!("prompt")));
}

#[test]
fn a_request_without_places_is_refused_before_its_prompt_is_looked_at() {
    let (server, _) = Running::scripted("a", ServerOptions::new().with_max_queue(0));
    let unusable = json!({"prompt": [512], "n": 2});
    error(server.post(TEXT, &unusable), 400, "outside the vocabulary");
    let _first = server.open(&endless(true));
    server.wait_for("mir_running", 1);
    error(server.post(TEXT, &unusable), 429, "the queue is full");

    let _second = server.open(&endless(true));
    server.wait_for("mir_running", 2);
    let mut unsent = server.connect(&format!("POST {TEXT} HTTP/1.1\r\ncontent-length: 9\r\n\r\n"));
    assert_eq!(read_head(&mut unsent), 429);
}

#[test]
fn queued_prompts_are_bounded_and_leave_room_for_smaller_ones() {
    let (server, _) = Running::scripted("a", ServerOptions::new().with_prompt_memory(100_000));
    let body = |tokens, n| json!({"prompt": vec![40; tokens], "n": n, "max_tokens": 1 << 20});
    error(server.post(TEXT, &body(1000, 13)), 400, "take more than the limit of 50000 bytes");
    let held = server.open(&body(10_000, 1));
    server.wait_for("mir_running", 1);
    error(server.post(TEXT, &body(1000, 10)), 429, "the memory for prompts and images is full");
    let stops = json!({"stop": vec!["z".repeat(1000); 40]});
    error(server.post(TEXT, &hello(TEXT, stops.clone())), 429, "is full");
    server.answer(TEXT, &hello(TEXT, json!({})));

    drop(held);
    server.wait_for_free_pages();
    server.answer(TEXT, &hello(TEXT, stops));
}

#[test]
fn a_template_is_stopped_when_it_writes_more_than_could_fit() {
    let folder = model_with(
        "chat_template.jinja",
        "{% for message in messages %}{{ message.content + eos_token }}{% endfor %}",
    );
    let server = Running::in_folder(folder.path());
    let messages = vec![json!({"role": "user", "content": ""}); 400];
    let body =
        json!({"messages": messages, "chat_template_kwargs": {"eos_token": "a".repeat(2000)}});
    assert_eq!(error(server.post(CHAT, &body), 400, "2048")["code"], "context_length_exceeded");
}

fn scored(fields: Value) -> Value {
    let mut body = hello(CHAT, fields);
    (body["logprobs"], body["top_logprobs"]) = (true.into(), 20.into());
    body
}

#[test]
fn answers_that_are_not_streamed_are_bounded() {
    let (server, control) =
        Running::scripted("a", ServerOptions::new().with_answer_memory(1 << 20));
    control.lock().unwrap().step_time = Duration::ZERO;
    let cause = "unstreamed answers take more than the limit of 524288 bytes";
    for certain in [json!({"n": 128, "ignore_eos": true}), json!({"n": 128, "min_tokens": 24})] {
        error(server.post(CHAT, &scored(certain)), 400, cause);
    }
    assert_eq!(server.metric("mir_generated_tokens_total"), 0);

    control.lock().unwrap().step_time = Duration::from_micros(200);
    error(server.post(CHAT, &scored(json!({"n": 128, "max_tokens": null}))), 400, cause);
    server.wait_for("mir_cancelled_total", 128);
    server.wait_for_free_pages();
    assert_eq!(server.stream(CHAT, scored(json!({"n": 128}))).len(), 128 * 26);
}

#[test]
fn a_long_response_is_written_in_parts_from_a_few_hundred_bytes_a_token() {
    let options = ServerOptions::new().with_answer_memory(2 * 128 * 8 * 300);
    let (server, _) = Running::scripted("a", options);
    let body = scored(json!({"n": 128, "max_tokens": 8}));
    let answer = server.answer(CHAT, &body);
    let first = &answer["choices"][0];
    assert_eq!(first["logprobs"]["content"][7]["top_logprobs"].as_array().unwrap().len(), 20);
    for index in 0..128 {
        assert_eq!(answer["choices"][index]["index"], index);
        assert_eq!(answer["choices"][index]["logprobs"], first["logprobs"]);
    }

    let states_length =
        |body| read_to_string(server.open(&body)).unwrap().contains("content-length");
    assert_eq!([scored(json!({})), body].map(states_length), [true, false]);
}
