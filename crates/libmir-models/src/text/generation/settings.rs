//! Reads what transformers' `GenerationConfig` holds.

use std::{collections::BTreeSet, path::Path, time::Duration};

use libmir_runtime::RequestOptions;
use serde_json::Value;

use super::{
    biases::{Biases, token_ids},
    defaults::{SamplingDefaults, count},
};
use crate::{
    Result,
    config::{Config, MAIN_FILE, parse},
    text::{Tokenizer, files::GENERATION_CONFIG, syntax::HANDOVERS},
};

/// Older versions of transformers wrote their own default into every `config.json`.
const UNSET_MAX_LENGTH: usize = 20;

#[derive(Clone, Debug)]
pub(in crate::text) struct GenerationSettings {
    pub stop_tokens: Vec<u32>,
    pub sampling: SamplingDefaults,
    /// The ids that both the tokenizer and the model have.
    pub(super) vocabulary: usize,
    pub(super) stop_strings: Vec<String>,
    pub(super) biases: Biases,
    pub(super) lengths: Lengths,
}

/// The settings that say how long an answer is, under the names of [`RequestOptions`].
#[derive(Clone, Debug)]
pub(super) struct Lengths {
    pub(super) max_tokens: Option<usize>,
    pub(super) max_length: Option<usize>,
    pub(super) max_time: Option<Duration>,
    pub(super) min_tokens: Option<usize>,
    pub(super) min_length: Option<usize>,
    pub(super) length_decay: Option<(usize, f32)>,
    pub(super) last_token: Option<u32>,
}

impl GenerationSettings {
    pub fn read(folder: &Path, tokenizer: &Tokenizer) -> Result<Self> {
        let read = |file| folder.join(file).exists().then(|| Config::read_file(folder, file));
        let model = read(MAIN_FILE).transpose()?.unwrap_or_default();
        Self::new(model, read(GENERATION_CONFIG).transpose()?, tokenizer)
    }

    /// From the contents of `config.json`, and of any `generation_config.json`.
    pub fn new(model: Config, generation: Option<Config>, tokenizer: &Tokenizer) -> Result<Self> {
        let decoder = model.section("text_config")?.unwrap_or_default();
        let end = tokenizer.named_tokens().get("eos_token").map(String::as_str);
        let spellings = end.into_iter().chain(HANDOVERS);
        let mut stop_tokens: BTreeSet<_> =
            spellings.filter_map(|s| tokenizer.token_id(s)).collect();
        for config in [&model, &decoder].into_iter().chain(&generation) {
            stop_tokens.extend(token_ids(config, "eos_token_id")?);
        }
        let stop_tokens = Vec::from_iter(stop_tokens);
        let rows = count(&decoder, "vocab_size")?.or(count(&model, "vocab_size")?);
        let vocabulary = tokenizer.vocabulary().min(rows.unwrap_or(usize::MAX));

        // Old checkpoints keep their settings in `config.json`.
        let config = generation.unwrap_or_else(|| {
            let config = model.or(decoder);
            let is_unset = config.get("max_length").and_then(parse) == Some(UNSET_MAX_LENGTH);
            if is_unset { config.with("max_length", Value::Null) } else { config }
        });
        Ok(Self {
            sampling: SamplingDefaults::read(&config)?,
            stop_strings: stop_strings(&config)?,
            biases: Biases::read(&config, &stop_tokens, vocabulary)?,
            lengths: Lengths::read(&config)?,
            stop_tokens,
            vocabulary,
        })
    }
}

impl Lengths {
    fn read(config: &Config) -> Result<Self> {
        let limit = |key| Ok(count(config, key)?.filter(|&tokens| tokens > 0));
        let seconds = config.typed("max_time", "a number of seconds", Value::as_f64)?;
        let decay = |value| {
            let (start, factor) = parse::<(usize, f32)>(value)?;
            (factor.is_finite() && factor > 0.0).then_some((start, factor))
        };
        let expected = "a position and a positive factor";
        Ok(Self {
            max_tokens: limit("max_new_tokens")?,
            max_length: limit("max_length")?,
            max_time: seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()),
            min_tokens: count(config, "min_new_tokens")?,
            min_length: count(config, "min_length")?,
            length_decay: config.typed("exponential_decay_length_penalty", expected, decay)?,
            last_token: token_ids(config, "forced_eos_token_id")?.into_iter().min(),
        })
    }
}

fn stop_strings(config: &Config) -> Result<Vec<String>> {
    let expected = "a string or a list of up to 64, each of 1 to 1024 bytes";
    let strings = config.typed("stop_strings", expected, |value| {
        let strings = value.as_str().map(|one| vec![one.to_owned()]);
        let strings = strings.or_else(|| parse(value))?;
        RequestOptions::check_stop_strings(&strings).ok().map(|()| strings)
    })?;
    Ok(strings.unwrap_or_default())
}
