//! Guesses at an answer's next tokens, and how many of them are worth verifying.

mod acceptance;
mod drafter;
mod drafting;
mod pace;

pub use drafter::{Drafter, Lookup};
pub(super) use drafting::{Drafting, Drafts};
pub(super) use pace::{Budget, Pace, Trial};
