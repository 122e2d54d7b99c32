//! Tokenizers, templates and generation settings, against what transformers gives.

mod control_tokens;
mod limits;
mod messages;
mod reasoning;
mod settings;
mod streaming;
mod support;
mod templates;
mod tokenizing;
