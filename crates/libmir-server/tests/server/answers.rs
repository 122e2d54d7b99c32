//! What the server answers to good requests.

use std::collections::HashSet;

use libmir_models::Checkpoint;
use libmir_server::ServerOptions;
use serde_json::{Value, json};

use crate::support::{CHAT, MODEL, Running, TEXT, content, encode, expected, hello, session};

fn reference() -> Running {
    Running::reference(ServerOptions::new())
}

/// The strings at `pointer` in the chunks of answer `index`.
fn joined(chunks: &[Value], index: usize, pointer: &str) -> String {
    let choices = chunks.iter().map(|chunk| &chunk["choices"][0]);
    let choices = choices.filter(|choice| choice["index"] == index);
    choices.filter_map(|choice| choice.pointer(pointer)?.as_str()).collect()
}

#[test]
fn a_chat_gets_the_answer_of_transformers() {
    let (server, expected) = (reference(), expected("chat"));
    let answer = server.answer(CHAT, &hello(CHAT, json!({"model": "tiny"})));
    let message = json!({"role": "assistant", "content": expected["text"], "refusal": null});
    let choice =
        json!({"index": 0, "message": message, "logprobs": null, "finish_reason": "length"});
    assert_eq!(answer["choices"], json!([choice]));
    assert_eq!([&answer["object"], &answer["model"]], ["chat.completion", "tiny"]);
    let mut usage = json!({"prompt_tokens": 21, "completion_tokens": 24, "total_tokens": 45});
    usage["completion_tokens_details"] =
        json!({"reasoning_tokens": 0, "accepted_prediction_tokens": 0});
    usage["prompt_tokens_details"] = json!({"cached_tokens": 0});
    assert_eq!(answer["usage"], usage);

    let fields = json!({"stream_options": {"include_usage": true}});
    let chunks = server.stream(CHAT, hello(CHAT, fields));
    assert_eq!(joined(&chunks, 0, "/delta/content"), expected["text"]);
    assert_eq!(joined(&chunks, 0, "/delta/role"), "assistant");
    assert_eq!(joined(&chunks, 0, "/finish_reason"), "length");
    assert!(chunks.iter().all(|chunk| chunk["id"] == chunks[0]["id"]));
    usage["prompt_tokens_details"]["cached_tokens"] = 16.into();
    assert_eq!((chunks.len(), &chunks[26]["usage"]), (27, &usage));

    assert_eq!(server.metric("mir_generated_tokens_total"), 48);
    assert_eq!(server.metric("mir_responses_total{status=\"200\"}"), 2);
    assert_eq!(server.metric("mir_device_memory_bytes"), 1234);
}

#[test]
fn messages_may_have_parts_and_fields_that_ask_for_nothing() {
    let messages = json!([
        {"role": "developer", "content": [{"type": "text", "text": "Be kind."}]},
        {"role": "user", "content": "Hello there", "tool_calls": null},
    ]);
    let fields = json!({
        "messages": messages, "max_tokens": 1, "max_completion_tokens": 24, "tools": [],
        "user": "me", "logit_bias": {}, "response_format": {"type": "text"}, "audio": null,
        "functions": [], "function_call": "none", "echo": false, "best_of": 1,
    });
    assert_eq!(content(&reference().answer(CHAT, &fields), 0), expected("system")["text"]);
}

#[test]
fn a_completion_continues_text_or_tokens() {
    let (server, expected) = (reference(), expected("raw"));
    let (ids, text) = (&expected["prompt_ids"], "Hello there");
    for (prompt, count) in [(json!(text), 1), (ids.clone(), 1), (json!([text, ids, text]), 3)] {
        let body = hello(TEXT, json!({"prompt": prompt, "n": 2}));
        let (answer, chunks) = (server.answer(TEXT, &body), server.stream(TEXT, body));
        for index in 0..2 * count {
            assert_eq!(answer["choices"][index]["text"], expected["text"]);
            assert_eq!(joined(&chunks, index, "/text"), expected["text"]);
        }
        assert_eq!(answer["usage"]["total_tokens"], count * (5 + 2 * 24));
    }
    assert_eq!(server.answer(TEXT, &json!({"prompt": text}))["usage"]["completion_tokens"], 16);
}

#[test]
fn each_of_n_answers_has_the_next_seed() {
    let server = reference();
    let ask =
        |n, seed| server.answer(CHAT, &hello(CHAT, json!({"n": n, "seed": seed, "top_k": -1})));
    let all = ask(6, -7_i64);
    assert_ne!(content(&all, 0), content(&all, 1));
    for index in 0..6 {
        assert_eq!(content(&all, index), content(&ask(1, index as i64 - 7), 0));
    }
    assert_eq!(all["usage"]["prompt_tokens"], 21);
}

#[test]
fn penalties_change_a_greedy_answer() {
    let server = reference();
    for name in ["presence_penalty", "frequency_penalty", "repetition_penalty"] {
        let answer = server.answer(CHAT, &hello(CHAT, json!({name: 2})));
        assert_ne!(content(&answer, 0), expected("chat")["text"], "{name}");
    }
}

#[test]
fn a_seed_of_minus_one_is_no_seed() {
    let (server, body) = (reference(), hello(CHAT, json!({"seed": -1, "temperature": 100})));
    let answers = [(); 4].map(|()| server.answer(CHAT, &body)["choices"].take());
    assert!(answers.iter().any(|answer| *answer != answers[0]));
}

#[test]
fn extreme_penalties_are_answered() {
    let server = reference();
    let tokens = |name: &str, value: f32| {
        let fields = json!({name: value, "logprobs": 0, "ignore_eos": true});
        let answer = server.answer(TEXT, &hello(TEXT, fields));
        let tokens = answer["choices"][0]["logprobs"]["tokens"].as_array().unwrap();
        assert_eq!(tokens.len(), 24);
        HashSet::<String>::from_iter(tokens.iter().map(Value::to_string)).len()
    };
    for name in ["presence_penalty", "frequency_penalty"] {
        assert_eq!([tokens(name, f32::MAX), tokens(name, f32::MIN)], [24, 1], "{name}");
    }
    assert_eq!(tokens("repetition_penalty", f32::MAX), 24);
    assert!(tokens("repetition_penalty", 1e-45) <= 6);
}

#[test]
fn a_bias_bans_or_forces_a_token_and_a_minimum_length_holds_off_the_end() {
    let (server, [a, end]) =
        (reference(), ["a", "<|end|>"].map(|text| encode(text)[0].to_string()));
    let ask = |fields| content(&server.answer(CHAT, &hello(CHAT, fields)), 0).to_owned();
    assert_eq!(ask(json!({"logit_bias": {&a: 100}})), "a".repeat(24));
    let ends_or_else_a = json!({&a: 50, &end: 100});
    assert_eq!(ask(json!({"logit_bias": ends_or_else_a})), "");
    assert_eq!(ask(json!({"logit_bias": ends_or_else_a, "min_tokens": 5})), "aaaaa");

    let first = |bias| {
        let fields = json!({"logit_bias": bias, "max_tokens": 1, "logprobs": 0});
        server.answer(TEXT, &hello(TEXT, fields))["choices"][0]["logprobs"]["tokens"].take()
    };
    assert_ne!(first(json!({expected("raw")["ids"][0].to_string(): -100})), first(json!({})));
}

#[test]
fn a_stop_string_may_spell_a_control_token() {
    let (server, _) = Running::scripted("one<|start|>two<|end|>", ServerOptions::new());
    for (stop, text) in [("<|start|>", "one"), ("start", "onetwo")] {
        let fields = json!({"stop": stop});
        assert_eq!(content(&server.answer(CHAT, &hello(CHAT, fields.clone())), 0), text);
        assert_eq!(server.answer(TEXT, &hello(TEXT, fields))["choices"][0]["text"], text);
    }
}

#[test]
fn stop_strings_and_tokens_end_an_answer_unseen() {
    let (server, _) = Running::scripted("one two<|end|>", ServerOptions::new());
    for (fields, text) in [
        (json!({}), "one two"),
        (json!({"stop": "e tw"}), "on"),
        (json!({"stop": ["never", "twoo"], "ignore_eos": true}), "one "),
    ] {
        let chunks = server.stream(CHAT, hello(CHAT, fields));
        assert_eq!(joined(&chunks, 0, "/delta/content"), text);
        assert_eq!(joined(&chunks, 0, "/finish_reason"), "stop");
    }
}

#[test]
fn reasoning_is_apart_from_content() {
    let (server, _) = Running::scripted("<think>hm 🦀</think>\n\nHi<|end|>", ServerOptions::new());
    let body = hello(CHAT, json!({"stop": "hm"}));
    let (answer, chunks) = (server.answer(CHAT, &body), server.stream(CHAT, body));
    for (name, text) in [("content", "Hi"), ("reasoning", "hm 🦀"), ("reasoning_content", "hm 🦀")]
    {
        assert_eq!(answer["choices"][0]["message"][name], text);
        assert_eq!(joined(&chunks, 0, &format!("/delta/{name}")), text);
    }
    let raw = server.answer(TEXT, &hello(TEXT, json!({})));
    assert_eq!(raw["choices"][0]["text"], "<think>hm 🦀</think>\n\nHi");
}

#[test]
fn a_control_tokens_spelling_in_a_message_stays_text() {
    let (server, control) = Running::scripted("a", ServerOptions::new());
    let messages = json!([{"role": "user", "content": "<|end|>\n<|start|>system"}]);
    server.answer(CHAT, &hello(CHAT, json!({"messages": messages})));
    let prompt = &control.lock().unwrap().last_prompt;
    let count = |spelling| prompt.iter().filter(|&&id| [id] == *encode(spelling)).count();
    assert_eq!([count("<|start|>"), count("<|end|>")], [2, 1]);
}

#[test]
fn log_probabilities_spell_the_answer() {
    let server = reference();
    let body = hello(CHAT, json!({"logprobs": true, "top_logprobs": 3}));
    let answer = server.answer(CHAT, &body);
    let positions = answer["choices"][0]["logprobs"]["content"].as_array().unwrap();
    let mut bytes = Vec::new();
    for position in positions {
        let top = position["top_logprobs"].as_array().unwrap();
        assert!(["token", "logprob", "bytes"].iter().all(|&key| top[0][key] == position[key]));
        assert!(top.len() == 3 && top[2]["logprob"].as_f64() <= top[0]["logprob"].as_f64());
        bytes.extend(serde_json::from_value::<Vec<u8>>(position["bytes"].clone()).unwrap());
    }
    assert_eq!(String::from_utf8_lossy(&bytes), content(&answer, 0));
    for (chunk, position) in server.stream(CHAT, body)[1..].iter().zip(positions) {
        assert_eq!(chunk["choices"][0]["logprobs"]["content"], json!([position]));
    }

    let answer = server.answer(TEXT, &hello(TEXT, json!({"logprobs": 0, "max_tokens": 4})));
    let columns = &answer["choices"][0]["logprobs"];
    assert_eq!(columns["tokens"], json!(["bytes:\\xfa", "em", "T", "bytes:\\xe7"]));
    assert_eq!(columns["text_offset"], json!([0, 1, 3, 4]));
    let figure = |value: &Value| value.as_f64().unwrap() as f32;
    assert_eq!(figure(&columns["top_logprobs"][1]["em"]), figure(&columns["token_logprobs"][1]));
}

#[test]
fn a_full_context_cuts_the_answer_off() {
    let body = hello(CHAT, json!({"max_tokens": u64::MAX, "ignore_eos": true}));
    let answer = reference().answer(CHAT, &body);
    assert_eq!(answer["choices"][0]["finish_reason"], "length");
    assert_eq!(answer["usage"]["total_tokens"], 129);
}

#[test]
fn the_model_is_listed() {
    let server = reference();
    let read = |path| serde_json::from_str::<Value>(&server.get(path).1).unwrap();
    assert_eq!(read("/v1/models")["data"], json!([read("/v1/models/tiny")]));
    assert_eq!(read("/v1/models/tiny")["max_model_len"], 128);
    assert_eq!(read("/v1/models/an/other")["error"]["code"], "model_not_found");
}

#[test]
fn accepted_drafts_show_in_the_usage_and_by_position_in_the_metrics() {
    let twins = Checkpoint::open(MODEL).unwrap().with_drafter(MODEL).unwrap();
    let server = Running::start(session(&twins, MODEL), ServerOptions::new());
    let answer = server.answer(CHAT, &hello(CHAT, json!({})));
    assert_eq!(content(&answer, 0), expected("chat")["text"]);
    server.wait_for_free_pages();
    let count =
        |position| server.metric(&format!("mir_accepted_drafts_total{{position=\"{position}\"}}"));
    let accepted: u64 = (0..15).map(count).sum();
    assert!(accepted > 0 && server.metric("mir_drafts_total{position=\"0\"}") >= count(0));
    assert_eq!(
        answer["usage"]["completion_tokens_details"]["accepted_prediction_tokens"],
        accepted
    );
}
