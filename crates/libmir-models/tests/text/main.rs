//! Tokenizers, templates and generation settings, against what transformers gives.

mod calls;
mod control_tokens;
mod grammars;
mod histories;
mod limits;
mod messages;
mod pooling;
mod reasoning;
mod replies;
mod settings;
mod streaming;
mod support;
mod templates;
mod tokenizing;
