//! The special tokens that the files beside `tokenizer.json` name.

use std::{collections::BTreeMap, path::Path};

use serde_json::{Map, Value};
use tokenizers::AddedToken;

use super::{
    Result,
    files::{SPECIAL_TOKENS, TOKENIZER_CONFIG_FILE, optional_json},
};

/// Spellings of tokens by their role, such as `eos_token`.
pub(super) type NamedTokens = BTreeMap<String, String>;

/// The keys, old and new, of the tokens that are particular to a model: a list, or a map by role.
const EXTRA_KEYS: [&str; 2] = ["additional_special_tokens", "extra_special_tokens"];

#[derive(Default)]
pub(super) struct SpecialTokens {
    pub(super) named: NamedTokens,
    unnamed: Vec<String>,
}

impl SpecialTokens {
    pub(super) fn read(folder: &Path) -> Result<Self> {
        let mut settings: Map<String, Value> =
            optional_json(folder, TOKENIZER_CONFIG_FILE)?.unwrap_or_default();
        // As in transformers, the older file counts only where the newer key is absent.
        if !settings.contains_key("added_tokens_decoder") {
            let older: Option<Map<_, _>> = optional_json(folder, SPECIAL_TOKENS)?;
            settings.extend(older.unwrap_or_default());
        }

        let mut tokens = Self::default();
        tokens.add_named(&settings);
        for extra in EXTRA_KEYS.iter().filter_map(|&key| settings.get(key)) {
            match extra {
                Value::Array(list) => tokens.unnamed.extend(list.iter().filter_map(spelling)),
                Value::Object(by_role) => tokens.add_named(by_role),
                _ => {}
            }
        }
        Ok(tokens)
    }

    /// The tokens that `tokenizer` has, but does not yet treat as control tokens.
    pub(super) fn missing_from(&self, tokenizer: &tokenizers::Tokenizer) -> Vec<AddedToken> {
        let added = tokenizer.get_added_vocabulary();
        let promote = |spelling: &String| {
            let entry = added.get_added_tokens_decoder().get(&tokenizer.token_to_id(spelling)?);
            let entry = entry.cloned().unwrap_or_else(|| AddedToken::from(spelling, true));
            Some(entry.special(true))
        };
        let spellings = self.named.values().chain(&self.unnamed);
        spellings.filter(|spelling| !added.is_special_token(spelling)).filter_map(promote).collect()
    }

    fn add_named(&mut self, settings: &Map<String, Value>) {
        let roles = settings.iter().filter(|(key, _)| key.ends_with("_token"));
        self.named.extend(roles.filter_map(|(role, token)| Some((role.clone(), spelling(token)?))));
    }
}

/// A token is written as a string, or as an object with its `content` and flags.
fn spelling(token: &Value) -> Option<String> {
    token.get("content").unwrap_or(token).as_str().map(str::to_owned)
}
