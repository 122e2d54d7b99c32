//! All that a template can call.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use jiff::{civil::DateTime, fmt::strtime};
use minijinja::{
    Environment, State, Value,
    value::{Kwargs, Rest, ValueKind},
};
use minijinja_contrib::globals;

use super::{
    arguments::{Result, failure},
    filters, formatting, methods, operators, values,
};
use crate::text::stand_ins::StandIns;

/// Text is written again by each macro that it passes through.
const MAX_REWRITES: usize = 8;

/// Counts what a template writes, and stops it once its text is sure to be too long.
#[derive(Clone, Default)]
pub(super) struct Written {
    bytes: Arc<AtomicUsize>,
    limit: Option<usize>,
}

impl Written {
    pub(super) fn up_to(limit: Option<usize>) -> Self {
        Self { limit, ..Self::default() }
    }

    pub(super) fn is_too_much(&self) -> bool {
        self.limit.is_some_and(|limit| self.bytes.load(Relaxed) / MAX_REWRITES > limit)
    }
}

pub(super) fn new(
    time: DateTime,
    stand_ins: &Arc<StandIns>,
    written: &Written,
) -> Environment<'static> {
    let mut environment = Environment::new();
    environment.set_debug(false);
    filters::add_to(&mut environment, stand_ins);
    operators::add_to(&mut environment, stand_ins);
    values::add_to(&mut environment);
    add_tests(&mut environment);
    add_functions(&mut environment, time);

    let (stand_ins, written) = (Arc::clone(stand_ins), written.clone());
    environment.set_unknown_method_callback(move |state, value, name, given| {
        methods::call(state, &stand_ins, value, name, given)
    });
    environment.set_formatter(move |output, _, value| {
        let text = formatting::string(value);
        let text = text.as_str().unwrap_or_default();
        written.bytes.fetch_add(text.len(), Relaxed);
        if written.is_too_much() {
            return Err(failure("it writes too much"));
        }
        Ok(output.write_str(text)?)
    });
    environment
}

fn add_tests(environment: &mut Environment) {
    use ValueKind::{Bool, Map, Number, Seq, String, Undefined};
    environment.add_test("callable", values::is_callable);
    // Python cannot iterate over `None`, and templates use that to test for tools.
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("number", |value: &Value| matches!(value.kind(), Number | Bool));
    // In Python, whatever has a length and items is a sequence.
    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), Seq | Map | String | Undefined)
    });
}

fn add_functions(environment: &mut Environment, time: DateTime) {
    environment.add_function("raise_exception", |message: String| Err::<(), _>(failure(message)));
    environment.add_function("strftime_now", move |format: &str| {
        strtime::format(format, time).map_err(failure)
    });
    environment.add_function("dict", |items: Option<Value>, named: Kwargs| {
        let pair = |pair: Value| Ok((pair.get_item_by_index(0)?, pair.get_item_by_index(1)?));
        let mut pairs = Vec::new();
        for source in items.into_iter().chain([named.into()]) {
            match source.as_object().and_then(|map| map.try_iter_pairs()) {
                Some(members) if source.kind() == ValueKind::Map => pairs.extend(members),
                _ => pairs.extend(source.try_iter()?.map(pair).collect::<Result<Vec<_>>>()?),
            }
        }
        Result::Ok(Value::from_pairs(pairs))
    });
    environment.add_function("cycler", |state: &State, items: Rest<Value>| {
        values::measure_for(state, &items.0.clone().into())?;
        globals::cycler(items.0)
    });
    environment.add_function("joiner", |separator: Option<String>| {
        globals::joiner(separator.map(Value::from))
    });
}
