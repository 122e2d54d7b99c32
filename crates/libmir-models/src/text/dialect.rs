//! Jinja as transformers sets it up for chat templates.

use std::sync::OnceLock;

use jiff::{ZonedDateTime, civil::DateTime, fmt::strtime};
use minijinja::{
    Environment, Error, ErrorKind, Value,
    syntax::SyntaxConfig,
    value::{Serde, ValueKind},
};
use serde_json::Map;

use super::{Chat, nesting::check_nesting, tojson::tojson};

/// A step is an instruction, or 64 bytes that are written. Real templates take hundreds a message,
/// or a few for each pair of messages.
const STEPS_PER_ITEM: u64 = 1_000_000;
const MAX_STEPS: u64 = 50_000_000;

/// A template's text, which is checked and rewritten once, when it is first used.
#[derive(Clone, Debug)]
pub(super) struct Source {
    stored: String,
    prepared: OnceLock<Result<String, String>>,
}

impl Source {
    pub(super) fn new(stored: String) -> Self {
        Self { stored, prepared: OnceLock::new() }
    }

    pub(super) fn text(&self) -> &str {
        &self.stored
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        environment(None)?.template_from_named_str("template", self.prepared()?).map(drop)
    }

    fn prepared(&self) -> Result<&str, Error> {
        let prepared = self.prepared.get_or_init(|| {
            check_nesting(&self.stored)?;
            // Jinja reads every kind of line break as "\n", also inside string literals.
            Ok(replace_generation_tags(&self.stored.replace("\r\n", "\n").replace('\r', "\n")))
        });
        prepared.as_deref().map_err(failure)
    }
}

pub(super) fn render(
    source: &Source,
    context: &Map<String, serde_json::Value>,
    chat: &Chat,
) -> Result<String, Error> {
    let source = source.prepared()?;
    let items = chat.messages.len() + chat.tools.as_ref().map_or(0, Vec::len);
    let steps = MAX_STEPS.min(items.max(1) as u64 * STEPS_PER_ITEM);
    let mut environment = environment(chat.time)?;
    environment.set_fuel(Some(steps));
    let text = environment.render_named_str("template", source, Serde(context));
    text.map_err(|error| match error.kind() {
        ErrorKind::OutOfFuel => failure(format!("it runs over the limit of {steps} steps")),
        _ => error,
    })
}

fn environment<'source>(time: Option<DateTime>) -> Result<Environment<'source>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", tojson);
    environment.add_test("iterable", is_iterable);
    environment.add_test("sequence", is_sequence);
    environment.add_function("raise_exception", |message: String| Err::<(), _>(failure(message)));
    environment.add_function("strftime_now", move |format: &str| {
        strtime::format(format, time.unwrap_or_else(|| ZonedDateTime::now().datetime()))
            .map_err(failure)
    });
    Ok(environment)
}

pub(super) fn failure(reason: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, reason.to_string())
}

/// Python cannot iterate over `None`, and templates use that to test for tools.
fn is_iterable(value: &Value) -> bool {
    !value.is_none() && value.try_iter().is_ok()
}

/// In Python, whatever has a length and items is a sequence.
fn is_sequence(value: &Value) -> bool {
    use ValueKind::{Map, Seq, String, Undefined};
    matches!(value.kind(), Seq | Map | String | Undefined)
}

/// A `generation` block only marks the model's turns for training. It renders as a plain scope.
fn replace_generation_tags(source: &str) -> String {
    let replace = |piece: &str| {
        let tag = piece.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+']).trim());
        match tag {
            Some("generation" | "endgeneration") => piece.replacen("generation", "with", 1),
            _ => piece.to_owned(),
        }
    };
    source.split("{%").map(replace).collect::<Vec<_>>().join("{%")
}
