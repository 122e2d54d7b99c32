//! Jinja as transformers sets it up for chat templates.

mod arguments;
mod environment;
mod filters;
mod formatting;
mod methods;
mod operators;
mod program;
mod source;
mod tojson;
mod values;

use std::sync::{Arc, OnceLock};

use jiff::civil::DateTime;
use minijinja::{ErrorKind, Value, value::Serde};
use serde_json::Map;

use self::{environment::Written, program::Program};
use super::{Error, Result, stand_ins::StandIns};

/// A step is an instruction, or 64 bytes that are handled. Real templates take hundreds for a
/// message, or a few for each pair of messages.
const STEPS_PER_ITEM: u64 = 1_000_000;
const MAX_STEPS: u64 = 50_000_000;

pub(super) type Context = Map<String, serde_json::Value>;

/// What a rendering depends on, beside its variables.
#[derive(Clone, Default)]
pub(super) struct Setting {
    /// What `strftime_now` formats.
    pub(super) time: DateTime,
    pub(super) max_bytes: Option<usize>,
    /// The template compares and searches these as what they stand for.
    pub(super) stand_ins: Arc<StandIns>,
}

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

    /// Fails if it does not parse, or needs a filter or a test for `context` that does not exist.
    pub(super) fn check(&self, context: &Context) -> Result<()> {
        use ErrorKind::{UnknownFilter, UnknownTest};
        let setting = Setting::default();
        match run(&self.compile(&setting)?, context, &setting, &Written::default()) {
            Err(error) if matches!(error.kind(), UnknownFilter | UnknownTest) => Err(failed(error)),
            _ => Ok(()),
        }
    }

    pub(super) fn render(&self, context: &Context, setting: &Setting) -> Result<String> {
        let written = Written::up_to(setting.max_bytes);
        let text = run(&self.compile(setting)?, context, setting, &written);
        if let Some(limit) = setting.max_bytes
            && text.as_ref().map_or(written.is_too_much(), |text| text.len() > limit)
        {
            return Err(Error::TooLong { limit });
        }
        text.map_err(|error| match error.kind() {
            ErrorKind::OutOfFuel => {
                failed(format!("it runs over the limit of {} steps", steps(context)))
            }
            _ => failed(error),
        })
    }

    fn compile(&self, setting: &Setting) -> Result<Program<'_>> {
        let prepared = self.prepared.get_or_init(|| source::prepare(&self.stored));
        let prepared = prepared.as_deref().map_err(failed)?;
        Program::compile(prepared, !setting.stand_ins.is_empty()).map_err(failed)
    }
}

fn run(
    program: &Program,
    context: &Context,
    setting: &Setting,
    written: &Written,
) -> Result<String, minijinja::Error> {
    let mut environment = environment::new(setting.time, &setting.stand_ins, written);
    environment.set_fuel(Some(steps(context)));
    program.run(&environment, values::measure(&Value::from(Serde(context)), &mut |_| Ok(()))?)
}

fn steps(context: &Context) -> u64 {
    let lists = ["messages", "tools"].into_iter().filter_map(|key| context.get(key)?.as_array());
    MAX_STEPS.min(lists.map(Vec::len).sum::<usize>().max(1) as u64 * STEPS_PER_ITEM)
}

fn failed(reason: impl ToString) -> Error {
    Error::Template { reason: reason.to_string() }
}
