//! JSON that is written only as it is asked for. Log-probabilities take many times their own memory
//! as text, so a long answer's are never spelled out all at once.

use std::iter::{once, once_with};

use serde::Serialize;

use crate::error::{Error, Result};

/// The text of one JSON value.
pub type Pieces = Box<dyn Iterator<Item = Result<String>> + Send>;

fn text(value: &impl Serialize) -> Result<String> {
    serde_json::to_string(value).map_err(Error::internal)
}

/// A value that is small enough to be one piece.
pub fn value(value: Result<impl Serialize>) -> Pieces {
    Box::new(once(value.and_then(|value| text(&value))))
}

/// One that is made only when it is written.
pub fn later<T: Serialize>(make: impl FnOnce() -> T + Send + 'static) -> Pieces {
    Box::new(once_with(|| text(&make())))
}

pub fn list(items: impl Iterator<Item = Pieces> + Send + 'static) -> Pieces {
    let separated = items
        .enumerate()
        .flat_map(|(index, item)| (index > 0).then(|| Ok(",".into())).into_iter().chain(item));
    Box::new(literal("[").chain(separated).chain(literal("]")))
}

/// The fields of `object`, and then some more.
pub fn object<const N: usize>(
    object: &impl Serialize,
    fields: [(&'static str, Pieces); N],
) -> Pieces {
    let mut start = text(object);
    let has_fields = start.as_mut().is_ok_and(|start| start.pop().is_some() && start != "{");
    let fields = fields.into_iter().enumerate().flat_map(move |(index, (name, value))| {
        let comma = if has_fields || index > 0 { "," } else { "" };
        once(Ok(format!("{comma}\"{name}\":"))).chain(value)
    });
    Box::new(once(start).chain(fields).chain(literal("}")))
}

fn literal(text: &'static str) -> impl Iterator<Item = Result<String>> {
    once_with(|| Ok(text.into()))
}
