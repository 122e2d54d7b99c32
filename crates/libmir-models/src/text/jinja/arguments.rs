//! Takes arguments as Python does: by position or by name.

use minijinja::{
    Error, ErrorKind, Value,
    value::{Kwargs, from_args},
};

pub(super) type Result<T> = std::result::Result<T, Error>;

pub(super) fn failure(reason: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, reason.to_string())
}

/// A parameter, and its value if it was given one.
pub(super) struct Argument {
    name: &'static str,
    pub(super) value: Option<Value>,
}

pub(super) fn bind<const N: usize>(
    given: &[Value],
    names: [&'static str; N],
) -> Result<[Argument; N]> {
    let named = by_name(given, &names)?;
    let value = |name| named.has(name).then(|| named.get(name).ok()).flatten();
    let arguments = names.map(|name| Argument { name, value: value(name) });
    named.assert_all_used().map(|()| arguments)
}

/// The same arguments, all of them by name.
pub(super) fn by_name(given: &[Value], names: &[&str]) -> Result<Kwargs> {
    let (positional, named): (&[Value], Kwargs) = from_args(given)?;
    if positional.len() > names.len() {
        return Err(ErrorKind::TooManyArguments.into());
    }
    let named = named.args().map(|name| (name, named.peek(name).unwrap_or_default()));
    Ok(names.iter().copied().zip(positional.iter().cloned()).chain(named).collect())
}

impl Argument {
    /// Its value, unless that is `None`.
    pub(super) fn given(&self) -> Option<&Value> {
        self.value.as_ref().filter(|value| !value.is_none())
    }

    pub(super) fn required(&self) -> Result<&Value> {
        self.value.as_ref().ok_or_else(|| failure(format!("`{}` is missing", self.name)))
    }

    pub(super) fn flag(&self) -> bool {
        self.given().is_some_and(Value::is_true)
    }

    pub(super) fn text(&self) -> Result<&str> {
        self.required()?.as_str().ok_or_else(|| self.invalid("a string"))
    }

    pub(super) fn optional_text(&self) -> Result<Option<&str>> {
        self.given().map(|_| self.text()).transpose()
    }

    pub(super) fn integer(&self) -> Result<Option<i64>> {
        let integer = |value: &Value| value.as_i64().ok_or_else(|| self.invalid("a whole number"));
        self.given().map(integer).transpose()
    }

    /// How often something may be done. A negative number, like none, sets no limit.
    pub(super) fn limit(&self) -> Result<usize> {
        Ok(self.integer()?.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX))
    }

    pub(super) fn invalid(&self, expected: &str) -> Error {
        failure(format!("`{}` must be {expected}", self.name))
    }
}
