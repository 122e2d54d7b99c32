//! Calls of tools, in each syntax.

use libmir_models::text::{Call, Chat, Message, RequestOverrides, TextModel, ToolChoice};
use libmir_runtime::Delta;
use serde_json::{Value, json};

use crate::replies::{Reply, chat, models, read, request, syntaxes};
use crate::support::open;

/// What the template writes for these calls, as far as the model would write it.
pub fn rendered(model: &TextModel, chat: &Chat, calls: &Value) -> String {
    let (mut answered, mut message) = (chat.clone(), Message::empty("assistant"));
    let call =
        |call: &Value| Call::new("call_0123456789", call[0].as_str().unwrap(), call[1].clone());
    message.tool_calls = calls.as_array().unwrap().iter().map(call).collect();
    answered.push(message);
    answered.add_generation_prompt = false;
    let [prompt, whole] = [chat, &answered].map(|chat| model.render_chat(chat).unwrap());
    whole.strip_prefix(&prompt).unwrap().strip_suffix("</turn>").unwrap().into()
}

fn xml(key: &str, value: &str) -> String {
    format!(
        "<tool_call>\n<function=f>\n<parameter={key}>\n{value}\n</parameter>\n</function>\n</tool_call>"
    )
}

#[test]
fn a_rendered_call_parses_back_to_itself_however_it_is_cut() {
    let types = [
        ("a", "string"),
        ("b", "string"),
        ("c", "number"),
        ("d", "array"),
        ("e", "object"),
        ("z", "boolean"),
    ];
    let chat = chat(types.into_iter().map(|(key, kind)| (key, json!({"type": kind}))).collect());
    let first = json!(["f", {
        "a": "x</parameter>\n</arg_value> \"quoted\" \\ 🦀 <|\"|> and } </tool_call> end",
        "b": "    x\n",
        "c": -1.5,
        "d": [1, "two, ]", null, []],
        "e": {"inner key": {"deep": "it's"}},
        "z": true,
    }]);
    for syntax in syntaxes() {
        let model = &models(syntax)[0];
        assert_eq!(model.call_syntax().unwrap().name(), syntax);
        let mut cases = vec![json!([first]), json!([["g", {}]])];
        if !["harmony", "llama-3"].contains(&syntax) {
            cases.push(json!([["f", {"a": ""}], ["f", {"a": "5"}], ["g", {}]]));
        }
        for calls in cases {
            let reply = read(syntax, &chat, &rendered(model, &chat, &calls));
            assert_eq!(
                (reply.whole_calls(), &reply.text[..], &reply.reasoning[..]),
                (calls, "", ""),
                "{syntax}"
            );
        }
    }
}

#[test]
fn a_call_follows_text_or_reasoning_and_ends_reasoning_that_is_open() {
    let (chat, call) = (chat(json!({})), xml("a", "1"));
    for (before, after, text, reasoning) in [
        ("Let me look.\n\n", "", "Let me look.", ""),
        ("<think>\n\n</think>\n\n", "", "", ""),
        ("<think>Hm</think>\n\n", "\nDone.", "Done.", "Hm"),
        ("<think>Hm", "\n</think>", "", "Hm"),
    ] {
        let reply = read("qwen-xml", &chat, &format!("{before}{call}{after}"));
        assert_eq!(
            (reply.whole_calls(), &reply.text[..], reply.reasoning.trim()),
            (json!([["f", {"a": 1}]]), text, reasoning)
        );
    }
}

#[test]
fn a_call_parses_behind_a_prompt_that_has_closed_the_reasoning() {
    for model in models("qwen-xml") {
        let encode = |text: &str| model.tokenizer().encode_without_added_tokens(text).unwrap();
        let overrides = RequestOverrides::new().for_chat(&chat(json!({}))).unwrap();
        let options =
            model.request(&encode("assistant\n<think>\n\n</think>\n\n"), &overrides).unwrap();
        assert_eq!(
            Reply::of(options, &encode(&xml("a", "x"))).whole_calls(),
            json!([["f", {"a": "x"}]])
        );
    }
}

#[test]
fn the_schema_decides_the_type_of_a_value_between_tags() {
    let any_of = |other: &str| json!({"anyOf": [{"type": "string"}, {"type": other}]});
    for (schema, expected) in [
        (json!({"type": "string"}), json!(["5", "null", "[1]", "True", "[x"])),
        (json!({"$ref": "#/$defs/Name"}), json!(["5", "null", "[1]", "True", "[x"])),
        (json!({"enum": ["5"]}), json!(["5", "null", "[1]", "True", "[x"])),
        (json!({"type": ["string", "null"]}), json!(["5", null, "[1]", "True", "[x"])),
        (any_of("integer"), json!([5, "null", "[1]", "True", "[x"])),
        (any_of("array"), json!(["5", "null", [1], "True", "[x"])),
        (json!({}), json!([5, null, [1], true, "[x"])),
    ] {
        let chat = chat(json!({"a": schema}));
        let texts = ["5", "null", "[1]", "True", "[x"].map(|text| xml("a", text));
        let calls = read("qwen-xml", &chat, &texts.join("\n")).whole_calls();
        assert_eq!(
            Value::from_iter(calls.as_array().unwrap().iter().map(|call| call[1]["a"].clone())),
            expected
        );
    }
    let python = read(
        "qwen-xml",
        &chat(json!({"a": {"type": "object"}})),
        &xml("a", "{'b': [True, None,]}"),
    );
    assert_eq!(python.whole_calls(), json!([["f", {"a": {"b": [true, null]}}]]));
}

#[test]
fn a_long_argument_streams_as_it_is_generated() {
    let (chat, long) = (chat(json!({"a": {"type": ["string", "null"]}})), "a line\n".repeat(7200));
    for syntax in syntaxes() {
        let [_, model] = models(syntax);
        let text = rendered(&model, &chat, &json!([["f", {"a": long}]]));
        let tokens = model.tokenizer().encode_without_added_tokens(&text).unwrap();
        let mut decoder = request(&model, &chat, RequestOverrides::new()).decoder.unwrap();
        let lengths =
            tokens.iter().flat_map(|&token| decoder.push_deltas(token).unwrap()).map(|delta| {
                match delta {
                    Delta::Arguments(text) => text.len(),
                    _ => 0,
                }
            });
        let (longest, sum) =
            lengths.fold((0, 0), |(longest, sum), length| (length.max(longest), sum + length));
        assert!(longest < 100 && sum > long.len(), "{syntax}: {longest}, {sum}");
    }
}

#[test]
fn a_call_that_is_cut_off_never_looks_complete_and_leaks_no_marker() {
    let chat = chat(json!({"a": {"type": "string"}, "b": {"type": "integer"}}));
    for syntax in syntaxes() {
        let [_, model] = models(syntax);
        let text = rendered(&model, &chat, &json!([["f", {"a": "some text", "b": 12}]]));
        let tokens = model.tokenizer().encode_without_added_tokens(&text).unwrap();
        for end in 0..tokens.len() {
            let reply = Reply::of(request(&model, &chat, RequestOverrides::new()), &tokens[..end]);
            // Llama's call begins as an answer in JSON would.
            assert!(
                reply.text.is_empty() || syntax == "llama-3" && reply.calls.is_empty(),
                "{syntax}: {reply:?}"
            );
            for call in reply.calls {
                let parsed = serde_json::from_str::<Value>(&call.arguments).ok();
                assert_eq!(
                    parsed,
                    call.is_complete.then(|| json!({"a": "some text", "b": 12})),
                    "{syntax}"
                );
            }
        }
    }
}

#[test]
fn the_slips_of_models_are_read() {
    let chat = chat(json!({"a": {"type": "array"}}));
    for (syntax, text) in [
        ("harmony", r#" to=functions.f<|channel|>commentary<|message|>{"a":["x"]}"#),
        (
            "harmony",
            r#"<|channel|>commentary to=functions.f to=functions.f json<|message|>{"a":["x"]}"#,
        ),
        (
            "harmony",
            r#"<|channel|>analysis<|message|>Hm<|end|><|channel|>analysis to=functions.f<|constrain|>json<|message|>{"a":["x"]}<|end|>"#,
        ),
        ("gemma-4", r#"<|tool_call>call:f{a=["x"]}<tool_call|>"#),
        ("qwen-json", r#"<tool_call>{"arguments": {"a": ["x"]}, "name": "f"}"#),
        (
            "qwen-json",
            r#"<tool_call>{"name": "f", "arguments": "{\"a\": [\"x\"]}"}</tool_call></tool_call>"#,
        ),
        ("qwen-xml", "<function=f><parameter=a>[\"x\"]\n</function>\n</tool_call>"),
        ("glm", "<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>[\"x\"]</arg_value>\n</tool_call>"),
        (
            "llama-3",
            r#"<|python_tag|>{"type": "function", "name": "f", "parameters": {"a": ["x"]}}"#,
        ),
        ("mistral", r#"[TOOL_CALLS]f[CALL_ID]abc123XYZ[ARGS]{"a": ["x"]}"#),
        ("granite-3", r#"<tool_call>[{"name": "f", "arguments": {"a": ["x"]}}]"#),
    ] {
        let reply = read(syntax, &chat, text);
        assert_eq!(
            (reply.whole_calls(), &reply.text[..]),
            (json!([["f", {"a": ["x"]}]]), ""),
            "{text}"
        );
    }
    let garbled = read(
        "qwen-json",
        &chat,
        "<tool_call>{\"name\": \"f\", \"arguments\": {\"a\": [1\n</tool_call>",
    );
    assert!(garbled.text.is_empty() && !garbled.calls[0].is_complete, "{garbled:?}");
}

#[test]
fn text_that_only_begins_like_a_call_stays_text() {
    let chat = chat(json!({}));
    for text in [r#"{"name": "Ada", "parameters": {}}"#, r#" {"age": 36}"#, "{", "Sets: {1}  \n"] {
        assert_eq!(read("llama-3", &chat, text), Reply { text: text.into(), ..Reply::default() });
    }
    for syntax in ["qwen-json", "qwen-xml", "glm"] {
        let ([model, _], text) = (models(syntax), "Write <tool_call> and then, well, more.");
        let tokens = model.tokenizer().encode_without_added_tokens(text).unwrap();
        assert_eq!(Reply::of(request(&model, &chat, RequestOverrides::new()), &tokens).text, text);
    }
}

#[test]
fn no_text_makes_the_parser_panic_or_depend_on_its_cuts() {
    let (chat, mut random) = (chat(json!({"a": {"type": "string"}})), fastrand::Rng::with_seed(16));
    for syntax in syntaxes() {
        let [model, marked] = models(syntax);
        let call = Vec::from_iter(
            rendered(&model, &chat, &json!([["f", {"a": "é", "b": [1, {"c": "d"}]}]])).chars(),
        );
        for _ in 0..200 {
            let mut part = || {
                let start = random.usize(..call.len()) * usize::from(random.bool());
                String::from_iter(&call[start..random.usize(start..=call.len())])
            };
            let text = [part(), part(), part()].concat();
            let decode = |model: &TextModel, pieces: &mut dyn Iterator<Item = String>| {
                let tokens = pieces.flat_map(|piece| {
                    model.tokenizer().encode_without_added_tokens(&piece).unwrap()
                });
                Reply::of(request(model, &chat, RequestOverrides::new()), &Vec::from_iter(tokens))
            };
            let whole = decode(&model, &mut [text.clone()].into_iter());
            assert_eq!(
                decode(&model, &mut text.chars().map(String::from)),
                whole,
                "{syntax}: {text}"
            );
            decode(&marked, &mut [text].into_iter());
        }
    }
}

#[test]
fn tools_that_cannot_be_called_are_refused_or_left_out() {
    let error = |model: &TextModel, chat: &Chat| {
        let overrides = RequestOverrides::new().for_chat(chat);
        overrides.and_then(|overrides| model.request(&[5], &overrides)).unwrap_err().to_string()
    };
    let (mut chat, [_, model]) = (chat(json!({})), models("qwen-json"));
    assert!(error(&open("byte-level"), &chat).contains("cannot call tools"));
    chat.tool_choice = ToolChoice::Named("h".into());
    assert!(error(&model, &chat).contains("`tool_choice` asks for a tool"));

    chat.tool_choice = ToolChoice::None;
    assert!(!model.render_chat(&chat).unwrap().contains("function"));
    let bans = request(&model, &chat, RequestOverrides::new()).biases;
    assert_eq!(
        Vec::from_iter(bans.iter().map(|ban| Some(ban.token()))),
        [model.tokenizer().token_id("<tool_call>")]
    );
    chat.add_tool("two words", "", Value::Null, false);
    assert!(error(&model, &chat).contains("`tools[2]` must have a name"));
}
