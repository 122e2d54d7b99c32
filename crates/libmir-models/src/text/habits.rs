//! Fits a conversation with tools, reasoning or several system messages to a template.
//!
//! Templates refuse or drop much of that, each in its own way. So each is tried with small
//! conversations, and only what it would lose is changed.

use std::collections::HashMap;
use std::mem::take;

use serde_json::{Value, json};

use super::CallSyntax;
use super::message::joined_text;

const PROBE: &str = "probe4711";
/// The form of id that every template takes.
const SHORT_ID: &str = "a00000001";

type Change = fn(&mut Vec<Value>);

#[derive(Clone, Debug, Default)]
pub(super) struct Habits {
    changes: Vec<Change>,
    /// The syntax in which to write what the template leaves out: the calls, and the list of tools.
    lost_calls: Option<&'static CallSyntax>,
    lost_tools: Option<&'static CallSyntax>,
}

impl Habits {
    /// `render` gives the text of some messages and tools, unless the template refuses them.
    pub(super) fn of(
        syntax: Option<&'static CallSyntax>,
        render: impl Fn(Vec<Value>, Vec<Value>) -> Option<String>,
    ) -> Self {
        let shows = |habits: &Self, mut messages: Vec<Value>, name: &str| {
            let parameters = json!({"type": "object", "properties": {"a": {"type": "string"}}});
            let function = json!({"name": name, "description": "A tool", "parameters": parameters});
            habits.fit(&mut messages, &[]);
            let tools = vec![json!({"type": "function", "function": function})];
            // A template that prints a list of parts as it is does not read them.
            let is_printed =
                |text: &str| text.contains("': 'thinking'") || text.contains("\": \"thinking\"");
            render(messages, tools).is_some_and(|text| text.contains(PROBE) && !is_printed(&text))
        };
        // Adopts the first change that makes the probe show, and says whether it does in the end.
        let mend = |habits: &mut Self, messages: Vec<Value>, changes: &[Change]| {
            shows(habits, messages.clone(), "f")
                || changes.iter().any(|&change| {
                    let mut mended = habits.clone();
                    mended.changes.insert(0, change);
                    shows(&mended, messages.clone(), "f").then(|| *habits = mended).is_some()
                })
        };
        let mut habits = Self::default();
        let [user, system] =
            ["user", "system"].map(|role| json!({"role": role, "content": "Hello"}));
        let (late, reply) = (
            json!({"role": "system", "content": PROBE}),
            json!({"role": "assistant", "content": "Hi"}),
        );
        mend(&mut habits, vec![system, late.clone(), user.clone()], &[merge_system_messages]);
        mend(&mut habits, vec![user.clone(), reply, late, user.clone()], &[merge_system_messages]);
        if syntax.is_none() {
            return habits;
        }
        habits.lost_tools = syntax.filter(|_| !shows(&habits, vec![user], PROBE));
        if !mend(&mut habits, exchange(SHORT_ID, &[PROBE], "1"), &[spell_arguments]) {
            habits.lost_calls = syntax;
        }
        mend(&mut habits, exchange("call_0123456789", &[PROBE], "1"), &[shorten_ids]);
        mend(&mut habits, exchange(SHORT_ID, &["a"], PROBE), &[give_results_to_user]);
        mend(&mut habits, exchange(SHORT_ID, &["a", PROBE], "1"), &[part_calls]);
        let mut reasoned = exchange(SHORT_ID, &["a"], "1");
        reasoned[1]["reasoning_content"] = PROBE.into();
        mend(&mut habits, reasoned, &[name_reasoning_thinking, make_reasoning_a_part]);
        habits
    }

    pub(super) fn fit(&self, messages: &mut Vec<Value>, tools: &[Value]) {
        self.changes.iter().for_each(|change| change(messages));
        if let Some(syntax) = self.lost_calls {
            messages.iter_mut().for_each(|message| spell_calls(message, syntax));
        }
        if let Some(syntax) = self.lost_tools.filter(|_| !tools.is_empty()) {
            let example = syntax.write([("NAME", &json!({"KEY": "VALUE"}))].into_iter());
            let tools = Vec::from_iter(tools.iter().map(Value::to_string)).join("\n");
            let text = format!("You have these tools:\n{tools}\n\nCall one like this:\n{example}");
            messages.push(json!({"role": "system", "content": text}));
            merge_system_messages(messages);
        }
    }
}

/// A question, a call with each of the `values`, and their results.
fn exchange(id: &str, values: &[&str], result: &str) -> Vec<Value> {
    let call = |value| json!({"id": id, "type": "function", "function": {"name": "f", "arguments": {"a": value}}});
    let calls = Value::from_iter(values.iter().map(call));
    let start = [
        json!({"role": "user", "content": "Hello"}),
        json!({"role": "assistant", "content": "", "tool_calls": calls}),
    ];
    let result = json!({"role": "tool", "name": "f", "tool_call_id": id, "content": result});
    start.into_iter().chain(vec![result; values.len()]).collect()
}

fn text_of(message: &Value) -> Option<String> {
    match &message["content"] {
        Value::Array(parts) => joined_text(parts),
        content => Some(content.as_str().unwrap_or_default().into()),
    }
}

fn calls_of(message: &mut Value) -> impl Iterator<Item = &mut Value> {
    message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten()
}

fn merge_system_messages(messages: &mut Vec<Value>) {
    let is_system = |message: &Value| message["role"] == "system" && text_of(message).is_some();
    if messages.iter().skip(1).any(is_system) {
        let systems = messages.extract_if(.., |message| is_system(message));
        let text = Vec::from_iter(systems.filter_map(|message| text_of(&message))).join("\n\n");
        messages.insert(0, json!({"role": "system", "content": text}));
    }
}

#[expect(clippy::ptr_arg, reason = "it is a `Change`")]
fn spell_arguments(messages: &mut Vec<Value>) {
    let calls = messages.iter_mut().flat_map(calls_of);
    let arguments = calls.filter_map(|call| call.pointer_mut("/function/arguments"));
    arguments.filter(|it| !it.is_string()).for_each(|it| *it = it.to_string().into());
}

/// Ids are numbered, so those of a conversation's start never change.
fn shorten_ids(messages: &mut Vec<Value>) {
    let mut numbers = HashMap::new();
    let mut shorten = |id: &mut Value| {
        let (next, is_short) =
            (numbers.len(), id.as_str().is_some_and(|id| id.len() == SHORT_ID.len()));
        if !is_short {
            *id = format!("c{:08}", numbers.entry(id.to_string()).or_insert(next)).into();
        }
    };
    for message in messages {
        calls_of(message).filter_map(|call| call.get_mut("id")).for_each(&mut shorten);
        message.get_mut("tool_call_id").map(&mut shorten);
    }
}

#[expect(clippy::ptr_arg, reason = "it is a `Change`")]
fn give_results_to_user(messages: &mut Vec<Value>) {
    let results = messages.iter_mut().filter(|message| message["role"] == "tool");
    results.for_each(|result| result["role"] = "user".into());
}

/// Gives each call a message of its own, with its result behind it.
fn part_calls(messages: &mut Vec<Value>) {
    let mut given = take(messages).into_iter().peekable();
    while let Some(mut message) = given.next() {
        let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut);
        let later = calls.filter(|calls| calls.len() > 1).map(|calls| calls.split_off(1));
        messages.push(message);
        for call in later.unwrap_or_default() {
            messages.extend(given.next_if(|next| next["role"] == "tool"));
            messages.push(json!({"role": "assistant", "content": "", "tool_calls": [call]}));
        }
    }
}

/// Beside a call, such a template takes the content for reasoning too, and refuses to have both.
#[expect(clippy::ptr_arg, reason = "it is a `Change`")]
fn name_reasoning_thinking(messages: &mut Vec<Value>) {
    for message in messages.iter_mut().filter(|message| message["reasoning_content"].is_string()) {
        let mut texts = Vec::from_iter(message["reasoning_content"].as_str().map(String::from));
        if message["tool_calls"].is_array() {
            texts.extend(text_of(message).filter(|text| !text.is_empty()));
            message["content"] = "".into();
        }
        message["thinking"] = texts.join("\n").into();
    }
}

#[expect(clippy::ptr_arg, reason = "it is a `Change`")]
fn make_reasoning_a_part(messages: &mut Vec<Value>) {
    for message in messages.iter_mut().filter(|message| message["reasoning_content"].is_string()) {
        let Some(text) = text_of(message) else { continue };
        let thinking = json!({"type": "thinking", "thinking": message["reasoning_content"]});
        message["content"] = json!([thinking, {"type": "text", "text": text}]);
    }
}

fn spell_calls(message: &mut Value, syntax: &CallSyntax) {
    let Some((calls, text)) = message["tool_calls"].as_array().zip(text_of(message)) else {
        return;
    };
    let functions = calls.iter().map(|call| call.get("function").unwrap_or(call));
    let calls: Vec<_> =
        functions.filter_map(|it| Some((it["name"].as_str()?, &it["arguments"]))).collect();
    if !calls.is_empty() {
        message["content"] = (text + &syntax.write(calls.into_iter())).into();
    }
}
