//! What the metadata of a GGUF file says about text.

mod conversation;
mod merges;
mod splitting;
mod tokenizer;
mod vocabulary;

pub(super) use self::{
    conversation::{generation_config, templates},
    tokenizer::tokenizer,
};
