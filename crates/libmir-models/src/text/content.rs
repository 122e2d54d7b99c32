//! Gives each message's content the form that a template reads.
//!
//! Content is a string or a list of parts. A template that knows only one form may drop the other
//! without an error, so each role is tried with both.

use serde_json::{Value, json};

use super::message::joined_text;

const PROBE: &str = "probe4711";

/// The roles that come before and after each role that is tried.
const TRIALS: [(&[&str], &str, &[&str]); 4] = [
    (&[], "user", &[]),
    (&[], "system", &["user"]),
    (&["user"], "assistant", &["user"]),
    (&["user", "assistant"], "tool", &[]),
];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Form {
    Text,
    Parts,
}

/// The roles of which a template reads one form alone.
#[derive(Clone, Debug, Default)]
pub(super) struct ContentForms(Vec<(&'static str, Form)>);

impl ContentForms {
    /// `render` gives the text of some messages, unless the template refuses them.
    pub(super) fn of(render: impl Fn(Vec<Value>) -> Option<String>) -> Self {
        let mut forms = Self::default();
        for (before, role, after) in TRIALS {
            let shows = |content: Value| {
                let other = |role: &&str| forms.fit(json!({"role": role, "content": "Hello"}));
                let probe = json!({"role": role, "content": content});
                let messages =
                    before.iter().map(other).chain([probe]).chain(after.iter().map(other));
                render(messages.collect()).is_some_and(|text| text.contains(PROBE))
            };
            match (shows(PROBE.into()), shows(parts(PROBE))) {
                (true, false) => forms.0.push((role, Form::Text)),
                (false, true) => forms.0.push((role, Form::Parts)),
                // A template that shows no user's message cannot be tried.
                (false, false) if role == "user" => break,
                _ => {}
            }
        }
        forms
    }

    pub(super) fn fit(&self, mut message: Value) -> Value {
        // Roles of a template's own are taken to be read as the user's is.
        let is_tried = TRIALS.iter().any(|&(_, role, _)| message["role"] == role);
        let role = message["role"].as_str().filter(|_| is_tried).unwrap_or("user");
        let form = self.0.iter().find(|&&(known, _)| known == role).map(|&(_, form)| form);
        let fitted = match (form, &message["content"]) {
            (Some(Form::Parts), Value::String(text)) => Some(parts(text)),
            (Some(Form::Text), Value::Array(parts)) => joined_text(parts).map(Value::String),
            _ => None,
        };
        if let Some(content) = fitted {
            message["content"] = content;
        }
        message
    }
}

fn parts(text: &str) -> Value {
    json!([{"type": "text", "text": text}])
}
