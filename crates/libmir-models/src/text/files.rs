//! The files that describe a model's text.

use std::path::Path;

use super::Result;
use crate::{
    config::{
        listed_tokens::{ADDED_TOKENS, CONFIG_FILE, SPECIAL_TOKENS},
        vocabulary,
    },
    file::{malformed, map},
};

/// The one file that a [`TextModel`](super::TextModel) needs.
pub const TOKENIZER_FILE: &str = vocabulary::TOKENIZER_FILE;

/// Names the special tokens, and may hold the chat template. Nearly every model has it.
pub const TOKENIZER_CONFIG_FILE: &str = CONFIG_FILE;

/// The other files, beside `config.json`, that are read where a model has them.
pub const OPTIONAL_FILES: &[&str] = &[
    GENERATION_CONFIG,
    SPECIAL_TOKENS,
    ADDED_TOKENS,
    TEMPLATE,
    TOOL_TEMPLATE,
    PROCESSOR_TEMPLATE,
    MODULES,
];

/// Lists the stages of an embedding model.
pub(super) const MODULES: &str = "modules.json";

pub(super) const GENERATION_CONFIG: &str = "generation_config.json";
pub(super) const TEMPLATE: &str = "chat_template.jinja";
pub(super) const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";
pub(super) const PROCESSOR_TEMPLATE: &str = "chat_template.json";

pub(super) const MAX_TEMPLATE_BYTES: usize = 1 << 20;

pub(super) fn optional_template(folder: &Path, name: &str) -> Result<Option<String>> {
    let path = folder.join(name);
    Ok(path.exists().then(|| read_template(&path)).transpose()?)
}

pub(super) fn read_template(path: &Path) -> crate::Result<String> {
    let bytes = map(path)?;
    if bytes.len() > MAX_TEMPLATE_BYTES {
        return Err(malformed(path, format!("it is over the limit of {MAX_TEMPLATE_BYTES} bytes")));
    }
    let text = str::from_utf8(&bytes).map_err(|error| malformed(path, error))?;
    Ok(text.strip_prefix('\u{feff}').unwrap_or(text).to_owned())
}
