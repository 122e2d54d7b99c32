//! The tokens of a file, with their types and roles.

use std::collections::BTreeMap;

use tokenizers::{AddedToken, models::bpe::Vocab};

use crate::{Result, gguf::Metadata};

const TOKENS: &str = "tokenizer.ggml.tokens";
const TYPES: &str = "tokenizer.ggml.token_type";
const MAX_TOKENS: usize = 1 << 22;

/// Each role as transformers and as a file name it.
const ROLES: [(&str, &str); 6] = [
    ("bos_token", "bos"),
    ("eos_token", "eos"),
    ("unk_token", "unknown"),
    // The format spells it so.
    ("sep_token", "seperator"),
    ("pad_token", "padding"),
    ("mask_token", "mask"),
];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    /// Merges make it.
    Normal,
    Control,
    /// Text that is matched whole.
    Added,
    /// A byte, or a token that is not used.
    Other,
}

pub(super) struct Vocabulary<'a> {
    metadata: &'a Metadata,
    /// By id.
    pub(super) tokens: Vec<(String, Kind)>,
    /// Of two tokens with one spelling, it has the first.
    pub(super) ids: Vocab,
}

impl<'a> Vocabulary<'a> {
    pub(super) fn read(metadata: &'a Metadata) -> Result<Self> {
        let count = metadata.texts(TOKENS)?.count();
        if !(1..=MAX_TOKENS).contains(&count) {
            return Err(metadata.values.invalid(TOKENS, format!("1 to {MAX_TOKENS} strings")));
        }
        if metadata.numbers(TYPES)?.count() != count {
            return Err(metadata.values.invalid(TYPES, format!("a list of {count} numbers")));
        }
        let kinds = metadata.numbers(TYPES)?.map(|kind| match kind as u8 {
            1 => Kind::Normal,
            2 | 3 => Kind::Control,
            4 => Kind::Added,
            _ => Kind::Other,
        });
        let tokens = metadata.texts(TOKENS)?.map(String::from).zip(kinds);
        let tokens = Vec::from_iter(tokens.take(metadata.used_tokens().unwrap_or(0)));
        let ids = tokens.iter().enumerate().rev().map(|(id, (text, _))| (text.clone(), id as u32));
        Ok(Self { metadata, ids: ids.collect(), tokens })
    }

    /// The spelling and the id of the token with a role, such as `eos`.
    pub(super) fn with_role(&self, role: &str) -> Result<Option<(&str, u32)>> {
        let id = role_id(self.metadata, role)?;
        Ok(id.and_then(|id| Some((self.tokens.get(id as usize)?.0.as_str(), id))))
    }

    /// Spellings by the role that a template knows them by.
    pub(super) fn named(&self) -> Result<BTreeMap<String, String>> {
        let mut named = BTreeMap::new();
        for (name, role) in ROLES {
            named.extend(self.with_role(role)?.map(|(text, _)| (name.into(), text.into())));
        }
        Ok(named)
    }

    /// Those that are picked out of a text before it is normalized and split.
    pub(super) fn added(&self) -> impl Iterator<Item = AddedToken> {
        let added = self.tokens.iter().filter(|(_, it)| matches!(it, Kind::Control | Kind::Added));
        added.map(|(text, kind)| AddedToken::from(text, *kind == Kind::Control).normalized(false))
    }
}

/// Some files write "none" as -1, or as all ones. No token has that id.
pub(super) fn role_id(metadata: &Metadata, role: &str) -> Result<Option<u32>> {
    let key = format!("tokenizer.ggml.{role}_token_id");
    let id = metadata.values.typed(&key, "a whole number", serde_json::Value::as_i64)?;
    Ok(id.filter(|id| (0..MAX_TOKENS as i64).contains(id)).map(|id| id as u32))
}
