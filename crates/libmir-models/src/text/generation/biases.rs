//! The settings that name tokens.

use std::collections::BTreeMap;

use libmir_runtime::backend::Bias;
use serde::de::DeserializeOwned;

use crate::{
    Result,
    config::{Config, parse},
};

#[derive(Clone, Debug)]
pub(super) struct Biases {
    everywhere: Vec<Bias>,
    banned_at_start: Vec<u32>,
    /// What must follow a prompt of one token.
    forced_start: Option<u32>,
}

impl Biases {
    /// Leaves out the ids from `vocabulary` on, which are never generated.
    pub(super) fn read(config: &Config, stop_tokens: &[u32], vocabulary: usize) -> Result<Self> {
        let is_known = |token: &u32| (*token as usize) < vocabulary;
        let known = |key| Ok(token_ids(config, key)?.into_iter().filter(is_known).collect());

        let scored = read::<Vec<(Vec<u32>, f32)>>(config, "sequence_bias", "token ids and a bias")?;
        // Of two entries for one sequence, the last counts.
        let mut sequences: BTreeMap<_, _> = scored.into_iter().collect();
        let mut bad_words = read::<Vec<Vec<u32>>>(config, "bad_words_ids", "token ids")?;
        bad_words.retain(|word| !matches!(word[..], [token] if stop_tokens.contains(&token)));
        let suppressed: Vec<u32> = known("suppress_tokens")?;
        let banned = bad_words.into_iter().chain(suppressed.into_iter().map(|token| vec![token]));
        sequences.extend(banned.map(|sequence| (sequence, f32::NEG_INFINITY)));

        let bias = |(sequence, value): (Vec<u32>, f32)| {
            let (&last, prefix) = sequence.split_last()?;
            sequence.iter().all(is_known).then(|| Bias::new(last, value).with_prefix(prefix))
        };
        Ok(Self {
            everywhere: sequences.into_iter().filter_map(bias).collect(),
            banned_at_start: known("begin_suppress_tokens")?,
            forced_start: token_ids(config, "forced_bos_token_id")?.into_iter().find(is_known),
        })
    }

    /// Those of the answer to a prompt of this length.
    pub(super) fn of_answer(&self, prompt_tokens: usize) -> impl Iterator<Item = Bias> {
        let forced = self.forced_start.filter(|_| prompt_tokens == 1);
        let start = usize::from(forced.is_some());
        let ban = move |&token: &u32| Bias::ban(token).with_positions(start..start + 1);
        let forced = forced.map(|token| Bias::force(token).with_positions(0..1));
        self.everywhere.iter().cloned().chain(self.banned_at_start.iter().map(ban)).chain(forced)
    }
}

/// One id or a list of them. -1 is a common way to write "none".
pub(super) fn token_ids(config: &Config, key: &str) -> Result<Vec<u32>> {
    let ids = config.typed(key, "a token id or a list of them", |value| {
        parse::<Vec<Option<i64>>>(value).or_else(|| Some(vec![parse(value)?]))
    })?;
    Ok(ids.into_iter().flatten().flatten().filter_map(|id| id.try_into().ok()).collect())
}

fn read<T: DeserializeOwned + Default>(config: &Config, key: &str, entry: &str) -> Result<T> {
    let expected = format!("a list whose entries are {entry}");
    Ok(config.typed(key, &expected, parse)?.unwrap_or_default())
}
