//! Turns a conversation into tokens, of which only the template's are control tokens.

mod controls;
mod disguise;
mod encode;

pub(super) use self::{controls::Controls, disguise::Disguise, encode::encode};
