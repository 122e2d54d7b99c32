//! A file's chat templates, its ends of an answer and its sampling settings.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use super::vocabulary::role_id;
use crate::text::files::MAX_TEMPLATE_BYTES;
use crate::{Result, config::Config, gguf::Metadata};

const TEMPLATE: &str = "tokenizer.chat_template";

/// A file has room for one end of each kind, and its source may have listed more. These tokens end an
/// answer in every model that has them.
const ENDS: [&str; 7] = [
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<end_of_turn>",
    "<turn|>",
    "<eos>",
    "<｜end▁of▁sentence｜>",
];
/// This one ends Phi's answers, but only one message among several where there are channels.
const END_WITHOUT_CHANNELS: [&str; 2] = ["<|end|>", "<|channel|>"];

/// The keys under `general.sampling`, with their settings. Any of the first four turns sampling on.
const SAMPLING: [(&str, &str); 5] = [
    ("temp", "temperature"),
    ("top_k", "top_k"),
    ("top_p", "top_p"),
    ("min_p", "min_p"),
    ("penalty_repeat", "repetition_penalty"),
];

/// The templates by name. The usual one has an empty name.
pub(in crate::text) fn templates(metadata: &Metadata) -> Result<BTreeMap<&str, &str>> {
    let (keys, mut templates) = (&metadata.values, BTreeMap::new());
    let expected = format!("a string of up to {MAX_TEMPLATE_BYTES} bytes");
    for key in keys.keys() {
        let Some(end) = key.strip_prefix(TEMPLATE) else { continue };
        let Some(name) = end.strip_prefix('.').or(end.is_empty().then_some(end)) else { continue };
        let text = keys.text(key)?.filter(|text| text.len() <= MAX_TEMPLATE_BYTES);
        templates.insert(name, text.ok_or_else(|| keys.invalid(key, &expected))?);
    }
    Ok(templates)
}

/// What a `generation_config.json` would hold. `added` gives the id of a token that is matched whole.
pub(in crate::text) fn generation_config(
    metadata: &Metadata,
    added: impl Fn(&str) -> Option<u32>,
) -> Result<Config> {
    let [end, channel] = END_WITHOUT_CHANNELS.map(&added);
    let mut ends = Vec::from_iter(ENDS.into_iter().filter_map(added));
    ends.extend(end.filter(|_| channel.is_none()));
    for role in ["eos", "eot", "eom"] {
        ends.extend(role_id(metadata, role)?);
    }
    let stated = SAMPLING.map(|(key, _)| metadata.values.get(&format!("general.sampling.{key}")));
    let mut settings = Map::new();
    settings.insert("eos_token_id".into(), ends.into());
    settings.insert("do_sample".into(), stated[..4].iter().any(Option::is_some).into());
    for ((_, setting), value) in SAMPLING.into_iter().zip(stated) {
        settings.insert(setting.into(), value.cloned().unwrap_or(Value::Null));
    }
    Ok(Config::new("GGUF metadata, read as a generation_config.json", settings))
}
