//! The methods of Python's strings, lists and dictionaries. As in transformers' sandbox, none
//! changes its value.

mod collections;
mod letters;
mod search;

use minijinja::{ErrorKind, State, Value};

pub(super) use self::letters::{is_space, pay_for};
use super::arguments::Result;
use crate::text::stand_ins::StandIns;

pub(super) fn call(
    state: &State,
    stand_ins: &StandIns,
    value: &Value,
    name: &str,
    given: &[Value],
) -> Result<Value> {
    let Some(text) = value.as_str() else {
        return collections::call(stand_ins, value, name, given);
    };
    match search::call(state, stand_ins, text, name, given) {
        Err(error) if error.kind() == ErrorKind::UnknownMethod => {
            letters::call(state, text, name, given)
        }
        found => found,
    }
}
