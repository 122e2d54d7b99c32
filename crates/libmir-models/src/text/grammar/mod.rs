//! Holds a reply to a grammar, through llguidance.

mod arguments;
mod constraint;
mod lark;
mod reply;
mod vocabulary;

use serde_json::Value;

pub(super) use reply::Outline;
pub(super) use vocabulary::Vocabulary;

/// What an answer must be. It binds once the model's reasoning is over.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Grammar {
    /// Any JSON object.
    JsonObject,
    /// JSON that meets this schema. One that cannot be enforced is refused with its keyword.
    JsonSchema(Value),
    /// Text that this regular expression matches whole, in the syntax of Rust's `regex`.
    Regex(String),
    /// One of these texts.
    Choice(Vec<String>),
    /// Text of this grammar, in llguidance's dialect of Lark.
    Lark(String),
}
