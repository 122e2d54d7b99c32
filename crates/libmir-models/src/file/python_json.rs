//! What Python's `json` module reads and writes beyond the standard.

use std::sync::LazyLock;

use fancy_regex::{Captures, Regex};

/// Matches strings too, so that nothing inside one is taken for a number.
static VALUE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"(?s)"(?:[^"\\]|\\.)*"|NaN|Infinity|[0-9][0-9.]*[eE][+]?[0-9]+"#)
        .expect("it is valid")
});

/// Standard JSON for the same values. Infinity becomes 1e308, which is infinite as an `f32`. NaN
/// becomes a string, which no setting takes for a number.
pub(super) fn standardize(text: &str) -> String {
    let replace = |found: &Captures| match found[0].parse::<f64>() {
        Ok(number) if number.is_nan() => r#""NaN""#.to_owned(),
        Ok(number) if number.is_infinite() => "1e308".to_owned(),
        _ => found[0].to_owned(),
    };
    VALUE.replace_all(text, replace).into_owned()
}
