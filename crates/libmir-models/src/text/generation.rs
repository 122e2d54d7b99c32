//! Stop tokens and default sampling.

use std::{collections::BTreeSet, path::Path};

use serde::Deserialize;
use serde_json::{Map, Value};

use super::{
    Result, Tokenizer,
    files::{GENERATION_CONFIG, MODEL_CONFIG, optional_json},
};

/// Settings that change which token is chosen and are not implemented, each with the value at
/// which it does nothing.
const UNAPPLIED_SETTINGS: [(&str, f64); 3] =
    [("no_repeat_ngram_size", 0.0), ("typical_p", 1.0), ("num_beams", 1.0)];

/// The sampling settings of `generation_config.json`, with transformers' defaults for the rest.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct SamplingDefaults {
    /// Whether the model is sampled at all. Otherwise it is greedy. Default: false.
    pub do_sample: bool,
    /// Default: 1.
    pub temperature: f32,
    /// 0 keeps every token. Default: 50 with `do_sample`, and else 0.
    pub top_k: usize,
    /// Default: 1.
    pub top_p: f32,
    /// Default: 0.
    pub min_p: f32,
    /// It applies to a greedy model too. Default: 1.
    pub repetition_penalty: f32,
    /// The model's further settings, such as `num_beams`, which no back end applies.
    pub unapplied: Vec<&'static str>,
}

impl Default for SamplingDefaults {
    fn default() -> Self {
        Config::default().sampling()
    }
}

#[derive(Clone, Debug)]
pub(super) struct GenerationSettings {
    pub(super) stop_tokens: Vec<u32>,
    pub(super) sampling: SamplingDefaults,
}

impl GenerationSettings {
    pub(super) fn read(folder: &Path, tokenizer: &Tokenizer) -> Result<Self> {
        let model: Config = optional_json(folder, MODEL_CONFIG)?.unwrap_or_default();
        let generation: Option<Config> = optional_json(folder, GENERATION_CONFIG)?;

        let configs = [Some(&model), model.text_config.as_deref(), generation.as_ref()];
        let mut stop_tokens: BTreeSet<_> =
            configs.into_iter().flatten().flat_map(Config::stop_tokens).collect();
        let end = tokenizer.named_tokens().get("eos_token");
        stop_tokens.extend(end.and_then(|spelling| tokenizer.token_id(spelling)));

        // Old checkpoints keep their sampling settings in `config.json`.
        let sampling = generation.unwrap_or(model).sampling();
        Ok(Self { stop_tokens: stop_tokens.into_iter().collect(), sampling })
    }
}

/// What `config.json` and `generation_config.json` say about generation.
#[derive(Default, Deserialize)]
struct Config {
    eos_token_id: Option<TokenIds>,
    do_sample: Option<bool>,
    temperature: Option<f32>,
    top_k: Option<i64>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
    text_config: Option<Box<Config>>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "`eos_token_id` must be a token id or a list of them")]
enum TokenIds {
    One(i64),
    Many(Vec<i64>),
}

impl Config {
    fn stop_tokens(&self) -> impl Iterator<Item = u32> {
        let ids = match &self.eos_token_id {
            None => &[],
            Some(TokenIds::One(id)) => std::slice::from_ref(id),
            Some(TokenIds::Many(ids)) => ids.as_slice(),
        };
        // -1 is a common way to write "none".
        ids.iter().filter_map(|&id| id.try_into().ok())
    }

    fn sampling(&self) -> SamplingDefaults {
        let is_set = |&(key, neutral): &(&str, f64)| {
            self.others.get(key).and_then(Value::as_f64).is_some_and(|value| value != neutral)
        };
        let do_sample = self.do_sample.unwrap_or(false);
        // A model that samples was tuned with transformers' top-k. A greedy one has no say in it.
        let default_top_k = if do_sample { 50 } else { 0 };
        SamplingDefaults {
            do_sample,
            temperature: self.temperature.unwrap_or(1.0),
            top_k: self.top_k.map_or(default_top_k, |k| k.try_into().unwrap_or(0)),
            top_p: self.top_p.unwrap_or(1.0),
            min_p: self.min_p.unwrap_or(0.0),
            repetition_penalty: self.repetition_penalty.unwrap_or(1.0),
            unapplied: UNAPPLIED_SETTINGS.into_iter().filter(is_set).map(|(key, _)| key).collect(),
        }
    }
}
