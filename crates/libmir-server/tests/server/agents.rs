//! Calls of tools, and the two APIs beside chat completions.

use std::sync::{Arc, Mutex};

use libmir_models::text::TextModel;
use libmir_runtime::{Engine, EngineOptions};
use libmir_server::{Server, ServerOptions};
use serde_json::{Value, json};

use crate::script::{Control, Script};
use crate::support::{CHAT, MODEL, Running, encode, error, hello};

const RESPONSES: &str = "/v1/responses";
const MESSAGES: &str = "/v1/messages";
const END: u32 = 1;

fn call(name: &str, arguments: Value) -> String {
    format!("<tool_call>\n{}\n</tool_call>", json!({"name": name, "arguments": arguments}))
}

/// A server whose model says `answer`, and stops.
fn reciting(answer: &str) -> (Running, Arc<Mutex<Control>>) {
    let script = Script::new([encode(answer), vec![END]].concat());
    let text = TextModel::open(MODEL)
        .unwrap()
        .with_chat_template("../../fixtures/text/calls/qwen-json.jinja");
    let (control, engine) = (
        script.control.clone(),
        Engine::new(script, EngineOptions::new().with_prefix_cache(false)),
    );
    (
        Running::serve(Server::new("tiny", text.unwrap(), engine.unwrap(), ServerOptions::new())),
        control,
    )
}

fn last_prompt(control: &Mutex<Control>) -> String {
    TextModel::open(MODEL)
        .unwrap()
        .tokenizer()
        .decode(&control.lock().unwrap().last_prompt)
        .unwrap()
}

fn with_tools(fields: Value) -> Value {
    let mut body = hello(
        CHAT,
        json!({"max_tokens": -1, "tools": [{"type": "function", "function": {"name": "f"}}]}),
    );
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    body
}

/// The data of a stream whose events are named by their type.
fn typed_events(server: &Running, path: &str, mut body: Value) -> Vec<Value> {
    body["stream"] = true.into();
    let event = |text: &str| {
        let (name, data) = text.strip_prefix("event: ").unwrap().split_once("\ndata: ").unwrap();
        Some(serde_json::from_str::<Value>(data).unwrap())
            .filter(|data| data["type"] == name)
            .unwrap()
    };
    server.post(path, &body).1.split_terminator("\n\n").map(event).collect()
}

#[test]
fn the_chunks_of_two_calls_join_to_the_whole_answer() {
    let (server, _) = reciting(&[call("f", json!({"a": 1})), call("f", json!({}))].join("\n"));
    let choice = server.answer(CHAT, &with_tools(json!({})))["choices"][0].take();
    assert_eq!(
        [&choice["finish_reason"], &choice["message"]["content"]],
        [&json!("tool_calls"), &Value::Null]
    );
    let (mut arguments, mut ids) = ([String::new(), String::new()], Vec::new());
    for chunk in server.stream(CHAT, with_tools(json!({}))) {
        for part in chunk["choices"][0]["delta"]["tool_calls"].as_array().into_iter().flatten() {
            arguments[part["index"].as_u64().unwrap() as usize] +=
                part["function"]["arguments"].as_str().unwrap();
            assert_eq!(part["id"].is_string(), part["function"]["name"] == "f");
            ids.extend(part["id"].as_str().map(String::from));
        }
    }
    assert!(ids.len() == 2 && ids[0] != ids[1]);
    assert_eq!(
        arguments,
        [0, 1].map(|index| choice["message"]["tool_calls"][index]["function"]["arguments"]
            .as_str()
            .unwrap())
    );

    let single = server.answer(CHAT, &with_tools(json!({"parallel_tool_calls": false})))["choices"]
        [0]
    .take();
    assert!(
        single["finish_reason"] == "tool_calls" && single["message"]["tool_calls"][1].is_null()
    );
}

#[test]
fn a_call_that_is_cut_off_says_so_in_each_api_and_can_be_sent_back() {
    let (server, _) = reciting(&call("f", json!({"a": "x".repeat(200)})));
    let choice = server.answer(CHAT, &with_tools(json!({"max_tokens": 80})))["choices"][0].take();
    assert_eq!(choice["finish_reason"], "length");
    let result = json!({"role": "tool", "tool_call_id": choice["message"]["tool_calls"][0]["id"], "content": "?"});
    server.answer(CHAT, &with_tools(json!({"messages": [choice["message"], result]})));

    let body = json!({"input": "Go", "max_output_tokens": 80, "tools": [{"type": "function", "name": "f"}]});
    let last = typed_events(&server, RESPONSES, body).pop().unwrap();
    assert_eq!(
        [&last["type"], &last["response"]["output"][0]["status"]],
        ["response.incomplete", "incomplete"]
    );
    let body = json!({"messages": [{"role": "user", "content": "Go"}], "max_tokens": 80, "tools": [{"name": "f"}]});
    let message = server.answer(MESSAGES, &body);
    assert!(message["stop_reason"] == "max_tokens" && message["content"][0]["input"] == json!({}));
}

#[test]
fn responses_know_namespaces_and_custom_tools_and_pass_over_hosted_ones() {
    let (server, control) = reciting(
        &[call("patch", json!({"input": "a\nb"})), call("files__read", json!({}))].concat(),
    );
    let read = json!({"type": "function", "name": "read"});
    let tools = json!([{"type": "web_search"}, {"type": "custom", "name": "patch"}, read, {"type": "namespace", "name": "files", "tools": [read]}]);
    let input = json!([
        {"role": "developer", "content": [{"type": "input_text", "text": "Be brief"}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Well"}]},
        {"type": "custom_tool_call", "call_id": "1", "name": "patch", "input": "old"},
        {"type": "custom_tool_call_output", "call_id": "1", "output": "done"},
    ]);
    let events =
        typed_events(&server, RESPONSES, json!({"input": input, "tools": tools, "store": true}));
    let output = &events.last().unwrap()["response"]["output"];
    assert_eq!([&output[0]["type"], &output[0]["input"]], ["custom_tool_call", "a\nb"]);
    assert_eq!([&output[1]["name"], &output[1]["namespace"]], ["read", "files"]);
    let expected = "assistant\nWell<tool_call>\n{\"name\": \"patch\", \"arguments\": {\"input\": \"old\"}}\n</tool_call></turn><turn>tool\ndone";
    assert!(last_prompt(&control).contains(expected), "{}", last_prompt(&control));
    error(
        server.post(RESPONSES, &json!({"input": "Go", "previous_response_id": "1"})),
        400,
        "whole conversation",
    );
}

#[test]
fn an_overflow_and_other_errors_have_the_shape_of_their_api() {
    let server = Running::reference(ServerOptions::new().with_api_key("sesame"));
    let (status, text) = server.post(MESSAGES, &json!({}));
    assert!(
        status == 401
            && text.starts_with(r#"{"type":"error","error":{"type":"authentication_error""#)
    );

    let server = Running::reference(ServerOptions::new());
    for text in [200, 9000].map(|bytes| "~".repeat(bytes)) {
        let last = typed_events(&server, RESPONSES, json!({"input": text})).pop().unwrap();
        assert_eq!(
            [&last["type"], &last["response"]["error"]["code"]],
            ["response.failed", "context_length_exceeded"]
        );
        error(server.post(RESPONSES, &json!({"input": text})), 400, "the prompt is too long");
        let body = json!({"messages": [{"role": "user", "content": text}], "stream": true});
        assert_eq!(
            error(server.post(MESSAGES, &body), 400, "the prompt is too long")["type"],
            "invalid_request_error"
        );
    }
    let long = json!({"messages": [{"role": "user", "content": "~".repeat(200)}]});
    assert!(
        server.answer("/v1/messages/count_tokens?beta=true", &long)["input_tokens"].as_u64()
            > Some(200)
    );
}

#[test]
fn messages_drop_the_billing_header_continue_a_last_turn_and_name_their_stop() {
    let (server, control) = reciting(" two, three");
    let system = json!([{"type": "text", "text": "x-anthropic-billing-header: 1"}, {"type": "text", "text": "Count", "cache_control": {}}]);
    let turns =
        json!([{"role": "user", "content": "Go"}, {"role": "assistant", "content": "One,"}]);
    let body = json!({"system": system, "messages": turns, "max_tokens": 1_000_000, "stop_sequences": ["x", ","]});
    let message = server.answer(MESSAGES, &body);
    assert_eq!(
        last_prompt(&control),
        "<turn>system\nCount</turn><turn>user\nGo</turn><turn>assistant\nOne,"
    );
    assert_eq!(
        [&message["content"][0]["text"], &message["stop_reason"], &message["stop_sequence"]],
        [" two", "stop_sequence", ","]
    );
}
