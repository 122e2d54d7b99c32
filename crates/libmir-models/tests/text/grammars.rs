//! What a model that knows nothing writes under a grammar.

use fastrand::Rng;
use libmir_models::text::{Chat, Grammar, RequestOverrides, Syntax, TextModel, ToolChoice};
use serde_json::{Value, json};

use crate::calls::rendered;
use crate::replies::{Reply, models, request, syntaxes};
use crate::support::{EOS, open, user};

const MAX_TOKENS: usize = 4000;

/// Takes the allowed token that `choose` picks, until that is a stop token.
fn generate(
    model: &TextModel,
    chat: &Chat,
    overrides: RequestOverrides,
    mut choose: impl FnMut(&[u32]) -> u32,
) -> Reply {
    let (mut options, mut tokens) = (request(model, chat, overrides), Vec::new());
    let mut constraint = options.constraint.take().unwrap();
    for _ in 0..MAX_TOKENS {
        let all = 0..model.tokenizer().vocabulary() as u32;
        let token =
            choose(&Vec::from_iter(all.filter(|&token| constraint.allowed().allows(token))));
        if options.stop_tokens.contains(&token) {
            return Reply::of(options, &tokens);
        }
        constraint.advance(token).unwrap();
        tokens.push(token);
    }
    panic!("it never ends: {:?}", model.tokenizer().decode_with_controls(&tokens));
}

/// Whether the grammar takes `text` as a whole reply.
fn accepts(model: &TextModel, chat: &Chat, overrides: &RequestOverrides, text: &str) -> bool {
    let mut constraint = request(model, chat, overrides.clone()).constraint.unwrap();
    let mut tokens = model.tokenizer().encode_without_added_tokens(text).unwrap().into_iter();
    tokens.all(|token| constraint.allowed().allows(token) && constraint.advance(token).is_ok())
        && constraint.allowed().allows(EOS)
}

fn under(grammar: Grammar) -> RequestOverrides {
    RequestOverrides::new().with_grammar(grammar)
}

fn strict_chat(choice: ToolChoice) -> Chat {
    let point = json!({"type": "object", "properties": {"x": {"type": "boolean"}}, "required": ["x"], "additionalProperties": false});
    let properties = json!({
        "a": {"type": "string", "minLength": 2, "maxLength": 6},
        "b": {"anyOf": [{"type": "integer", "minimum": 1, "maximum": 99}, {"type": "null"}]},
        "c": {"enum": ["red", "5"]},
        "d": {"$ref": "#/$defs/Point"},
        "e": {"type": "array", "items": {"$ref": "#/$defs/Point"}, "maxItems": 2},
        "f": {"type": "string", "pattern": "^[0-9]{3}$"},
    });
    let (mut chat, required) = (user("Go"), ["a", "c", "f"]);
    let schema = json!({"type": "object", "properties": properties, "required": required, "additionalProperties": false, "$defs": {"Point": point}});
    chat.add_tool("f", "", schema, true);
    chat.tool_choice = choice;
    chat
}

fn meets_schema(arguments: &Value) -> bool {
    let is_point = |point: &Value| point["x"].is_boolean();
    arguments["a"].as_str().is_some_and(|text| (2..=6).contains(&text.chars().count()))
        && (arguments["b"].is_null()
            || arguments["b"].as_u64().is_some_and(|it| (1..=99).contains(&it)))
        && (arguments["c"] == "red" || arguments["c"] == "5")
        && arguments.get("d").is_none_or(is_point)
        && arguments
            .get("e")
            .is_none_or(|all| all.as_array().is_some_and(|all| all.iter().all(is_point)))
        && arguments["f"]
            .as_str()
            .is_some_and(|text| text.len() == 3 && text.parse::<u32>().is_ok())
}

#[test]
fn random_tokens_make_a_valid_call_in_each_syntax() {
    let mut random = Rng::with_seed(7);
    for (syntax, choice) in syntaxes().flat_map(|syntax| {
        [(syntax, ToolChoice::Required), (syntax, ToolChoice::Named("f".into()))]
    }) {
        // Random text would never close the reasoning, so it is never opened.
        let plain = |model: TextModel| {
            if syntax == "harmony" { model } else { model.with_syntax(&Syntax::PLAIN) }
        };
        for model in models(syntax).map(plain).iter().cycle().take(4) {
            let mut written = Vec::new();
            let choose = |allowed: &[u32]| {
                let bytes = |token: &u32| model.tokenizer().token_bytes(*token).unwrap();
                let has_opened = written == b"<|channel|>";
                let calls = allowed.iter().filter(|token| !has_opened || bytes(token)[0] == b'c');
                let token = *random.choice(Vec::from_iter(calls)).unwrap();
                written.extend(bytes(&token));
                token
            };
            let reply =
                generate(model, &strict_chat(choice.clone()), RequestOverrides::new(), choose);
            let calls = reply.whole_calls().as_array().unwrap().clone();
            assert!(
                calls.len() == 1 || calls.len() > 1 && choice == ToolChoice::Required,
                "{syntax}: {reply:?}"
            );
            assert!(
                reply.text.is_empty() && calls.iter().all(|call| meets_schema(&call[1])),
                "{syntax}: {reply:?}"
            );
        }
    }
}

#[test]
fn a_strict_tool_leaves_text_free_and_a_format_allows_an_answer_or_a_call() {
    let mut chat = strict_chat(ToolChoice::Auto);
    chat.tools.as_mut().unwrap()[0]["function"]["parameters"]["required"] = json!(["a"]);
    chat.add_tool("loose", "", json!({"type": "object", "uniqueItems": true}), false);
    let (free, formatted) = (RequestOverrides::new(), under(Grammar::JsonObject));
    // That template writes ids, which a model may leave out.
    for syntax in syntaxes().filter(|&syntax| syntax != "mistral-list") {
        for model in &models(syntax) {
            let call = |name, arguments| rendered(model, &chat, &json!([[name, arguments]]));
            let good = call("f", json!({"a": "abc", "b": 7, "c": "5", "d": {"x": true}}));
            let answer = |text| {
                [if syntax == "harmony" { "<|channel|>final<|message|>" } else { "" }, text]
                    .concat()
            };
            let verdicts = [
                accepts(model, &chat, &free, &good),
                accepts(model, &chat, &free, &call("loose", json!({"any": ["thing", 1]}))),
                accepts(model, &chat, &free, &answer("Some <text>")),
                accepts(model, &chat, &formatted, &good),
                accepts(model, &chat, &formatted, &answer(r#"{"x": 1}"#)),
                !accepts(model, &chat, &free, &call("f", json!({"a": "far too long"}))),
                !accepts(model, &chat, &formatted, &answer("Some text")),
            ];
            assert_eq!(verdicts, [true; 7], "{syntax}: {good}");
        }
    }
}

#[test]
fn a_grammar_binds_after_reasoning_or_at_once_without_it() {
    let overrides = under(Grammar::JsonSchema(json!({"type": "boolean"})));
    for model in models("qwen-json") {
        let encode = |text: &str| model.tokenizer().encode_without_added_tokens(text).unwrap();
        for (prompt, expected) in [
            ("Hi", [true, true, false]),
            ("<think>\n", [false, true, true]),
            ("<think>\n\n</think>\n\n", [true, false, false]),
        ] {
            let verdicts =
                ["true", "<think>Hm, {</think>\n\ntrue", "Hm</think>true"].map(|reply| {
                    let mut constraint =
                        model.request(&encode(prompt), &overrides).unwrap().constraint.unwrap();
                    encode(reply).into_iter().all(|token| constraint.advance(token).is_ok())
                        && constraint.allowed().allows(EOS)
                });
            // Open reasoning cannot hold the token that opens it.
            let is_token = model.tokenizer().token_id("<think>").is_some();
            assert_eq!(
                verdicts,
                [expected[0], expected[1] && !(is_token && expected[2]), expected[2]],
                "{prompt}"
            );
        }
    }
}

#[test]
fn a_model_that_prefers_blank_text_still_finishes_its_json() {
    let (model, chat) = (open("byte-level"), user("Go"));
    let schema = json!({"type": "array", "items": {"type": "boolean"}, "minItems": 3, "maxItems": 3, "x-guidance": {"lenient": true}});
    let is_blank =
        |token: &&u32| model.tokenizer().token_bytes(**token).unwrap().trim_ascii().is_empty();
    let choose = |allowed: &[u32]| *allowed.iter().find(is_blank).unwrap_or(&allowed[0]);
    let reply = generate(&model, &chat, under(Grammar::JsonSchema(schema)), choose);
    assert_eq!(serde_json::from_str::<Vec<bool>>(&reply.text).unwrap().len(), 3);
}

#[test]
fn regexes_choices_and_lark_grammars_hold_with_either_tokenizer() {
    let lark = "start: item (\",\" item)?\nitem: \"a\" | \"b\"";
    let mut random = Rng::with_seed(3);
    for model in crate::support::TOKENIZERS.map(open).iter().cycle().take(20) {
        let mut answer = |overrides| {
            generate(model, &user("Go"), overrides, |all| all[random.usize(..all.len())]).text
        };
        let date = answer(under(Grammar::Regex(r"^\d{2}/\d{2}$".into())));
        assert!(
            date.len() == 5 && date.split('/').all(|part| part.parse::<u8>().is_ok()),
            "{date}"
        );
        let choices = ["ja", "né \"no\"", "j"].map(String::from);
        assert!(choices.contains(&answer(under(Grammar::Choice(choices.to_vec())))));
        let mut longest = under(Grammar::Lark(lark.into()));
        longest.ignore_eos = true;
        assert!(["a,a", "a,b", "b,a", "b,b"].contains(&answer(longest).as_str()));
    }
}

#[test]
fn what_cannot_be_enforced_is_refused_with_its_keyword() {
    let error = |model: &TextModel, overrides: RequestOverrides| {
        model.request(&[5], &overrides).unwrap_err().to_string()
    };
    let [model, _] = models("qwen-xml");
    for (grammar, cause) in [
        (Grammar::JsonSchema(json!({"type": "array", "uniqueItems": true})), "uniqueItems"),
        (
            Grammar::JsonSchema(json!({"not": {"type": "null"}, "x-guidance": {"lenient": true}})),
            "not",
        ),
        (Grammar::JsonSchema(json!({"$ref": "other.json"})), "other.json"),
        (Grammar::JsonSchema(json!(5)), "must be an object"),
        (Grammar::Regex("(".into()), "regex"),
        (Grammar::Regex("a".repeat(5 << 20)), "over the limit"),
        (Grammar::Choice(Vec::new()), "no choice"),
        (Grammar::Lark("start: missing".into()), "missing"),
    ] {
        let text = error(&model, under(grammar));
        assert!(text.contains(cause) && text.len() < 400, "{text}");
    }
    for (schema, keyword) in [
        (json!({"minProperties": 1}), "minProperties"),
        (json!({"properties": {"a": {"type": "string", "if": {}}}}), "if"),
    ] {
        let mut chat = user("Go");
        chat.add_tool("f", "", schema, true);
        assert!(error(&model, RequestOverrides::new().for_chat(&chat).unwrap()).contains(keyword));
    }
}
