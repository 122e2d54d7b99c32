//! The tokens that the files beside `tokenizer.json` list.

use std::{collections::BTreeMap, path::Path};

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::{
    Result,
    file::{malformed, optional_json},
};

pub(crate) const CONFIG_FILE: &str = "tokenizer_config.json";
pub(crate) const SPECIAL_TOKENS: &str = "special_tokens_map.json";
pub(crate) const ADDED_TOKENS: &str = "added_tokens.json";

const BY_ID: &str = "added_tokens_decoder";

/// The keys, old and new, of the tokens that are particular to a model: a list, or a map by role.
const EXTRA_KEYS: [&str; 2] = ["additional_special_tokens", "extra_special_tokens"];

/// New tokens of these roles get their ids first, in this order.
const USUAL_ROLES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct ListedToken {
    pub(crate) content: String,
    pub(crate) special: bool,
    pub(crate) single_word: bool,
    pub(crate) lstrip: bool,
    pub(crate) rstrip: bool,
    pub(crate) normalized: Option<bool>,
    /// Whether its flags take the place of those in `tokenizer.json`.
    #[serde(skip)]
    pub(crate) overrides: bool,
}

#[derive(Default)]
pub(crate) struct ListedTokens {
    /// In the order in which transformers adds those that the tokenizer lacks.
    pub(crate) all: Vec<ListedToken>,
    /// Spellings by their role, such as `eos_token`.
    pub(crate) named: BTreeMap<String, String>,
}

impl ListedTokens {
    pub(crate) fn read(folder: &Path) -> Result<Self> {
        let mut settings: Map<_, _> = optional_json(folder, CONFIG_FILE)?.unwrap_or_default();
        let mut tokens = Self::default();
        // As in transformers, the older files count only where the newer key is absent.
        if let Some(by_id) = settings.get(BY_ID) {
            let by_id =
                Option::<BTreeMap<u32, ListedToken>>::deserialize(by_id).map_err(|error| {
                    malformed(&folder.join(CONFIG_FILE), format!("`{BY_ID}`: {error}"))
                })?;
            let listed = by_id.unwrap_or_default().into_values();
            tokens.all.extend(listed.map(|token| ListedToken { overrides: true, ..token }));
        } else {
            let special: Option<Map<_, _>> = optional_json(folder, SPECIAL_TOKENS)?;
            settings.extend(special.unwrap_or_default());
            let ids: Option<BTreeMap<String, u32>> = optional_json(folder, ADDED_TOKENS)?;
            let by_id: BTreeMap<_, _> = ids.into_iter().flatten().map(|(s, id)| (id, s)).collect();
            let plain = |content| ListedToken { content, ..ListedToken::default() };
            tokens.all.extend(by_id.into_values().map(plain));
        }

        tokens.add_named(&settings);
        for extra in EXTRA_KEYS.iter().filter_map(|&key| settings.get(key)) {
            match extra {
                Value::Array(list) => tokens.all.extend(list.iter().filter_map(special)),
                Value::Object(by_role) => tokens.add_named(by_role),
                _ => {}
            }
        }
        tokens.all.retain(|token| !token.content.is_empty());
        Ok(tokens)
    }

    fn add_named(&mut self, settings: &Map<String, Value>) {
        let mut roles: Vec<_> =
            settings.iter().filter(|(key, _)| key.ends_with("_token")).collect();
        roles.sort_by_key(|(role, _)| {
            USUAL_ROLES.iter().take_while(|&&usual| usual != role.as_str()).count()
        });
        for (role, token) in roles.into_iter().filter_map(|(role, v)| Some((role, special(v)?))) {
            self.named.insert(role.clone(), token.content.clone());
            self.all.push(token);
        }
    }
}

/// A token is written as a string, or as an object with its `content` and flags.
fn special(token: &Value) -> Option<ListedToken> {
    let token = match token {
        Value::String(content) => ListedToken { content: content.clone(), ..Default::default() },
        Value::Object(_) => ListedToken::deserialize(token).ok()?,
        _ => return None,
    };
    Some(ListedToken { special: true, ..token })
}
