//! Python's `%`, and comparisons that see through stand-ins.

use std::sync::Arc;

use minijinja::{Environment, State, Value, tests, value::ValueKind};

use super::{
    arguments::{Result, failure},
    formatting::{number, with_percent},
};
use crate::text::stand_ins::StandIns;

/// The name of a filter, which no template can spell.
pub(super) const PERCENT: &str = "$percent";

pub(super) fn add_to(environment: &mut Environment, stand_ins: &Arc<StandIns>) {
    environment.add_filter(PERCENT, percent);
    if stand_ins.is_empty() {
        return;
    }
    for name in ["eq", "equalto", "==", "ne", "!="] {
        let (stand_ins, wanted) = (Arc::clone(stand_ins), !matches!(name, "ne" | "!="));
        environment
            .add_test(name, move |a: &Value, b: &Value| is_equal(a, b, &stand_ins) == wanted);
    }
    let stand_ins = Arc::clone(stand_ins);
    environment.add_test("in", move |state: &State, item: &Value, all: &Value| {
        // The plain test also pays for the search.
        Ok::<_, minijinja::Error>(
            tests::is_in(state, item, all)? || contains(all, item, &stand_ins),
        )
    });
}

fn percent(left: &Value, right: &Value) -> Result<Value> {
    if let Some(pattern) = left.as_str() {
        let values =
            if right.is_tuple() { right.try_iter()?.collect() } else { vec![right.clone()] };
        return with_percent(pattern, &values).map(Value::from);
    }
    let by_zero = || failure("`%` cannot divide by zero");
    // The remainder has the sign of the divisor.
    let whole = |value: &Value| value.as_i64().filter(|_| value.is_integer() || !value.is_number());
    if let Some((left, right)) = whole(left).zip(whole(right)) {
        let rest = left.checked_rem_euclid(right).ok_or_else(by_zero)?;
        return Ok(if right < 0 && rest != 0 { rest + right } else { rest }.into());
    }
    let numbers = number(left).zip(number(right));
    let (left, right) = numbers.ok_or_else(|| failure("`%` needs a string or two numbers"))?;
    let rest = (right != 0.0).then(|| left.rem_euclid(right)).ok_or_else(by_zero)?;
    Ok(if right < 0.0 && rest != 0.0 { rest + right } else { rest }.into())
}

pub(super) fn is_equal(a: &Value, b: &Value, stand_ins: &StandIns) -> bool {
    let real = |character| stand_ins.real(character);
    match a.as_str().zip(b.as_str()) {
        Some((a, b)) => a.chars().map(real).eq(b.chars().map(real)),
        None => a == b,
    }
}

fn contains(all: &Value, item: &Value, stand_ins: &StandIns) -> bool {
    match (all.as_str(), item.as_str()) {
        (Some(all), Some(item)) => {
            stand_ins.reveal(all).real.contains(&*stand_ins.reveal(item).real)
        }
        (None, Some(_)) if all.kind() != ValueKind::Undefined => {
            all.try_iter().is_ok_and(|mut all| all.any(|other| is_equal(&other, item, stand_ins)))
        }
        _ => false,
    }
}
