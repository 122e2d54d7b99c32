//! The tools of a conversation, and how models call them.

mod schema;
mod syntax;
mod toolbox;

pub(super) use schema::{Alternative, Kinds, Members, Schema};
pub use syntax::CallSyntax;
pub(super) use syntax::{Form, Notation, Tags};
pub(super) use toolbox::{MAX_NAME_BYTES, Tool, Toolbox, is_in_name};
pub use toolbox::{MAX_TOOLS, ToolChoice};
