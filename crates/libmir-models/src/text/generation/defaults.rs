use serde_json::Value;

use crate::{Result, config::Config};

type IsOn = fn(&Value) -> bool;

const SET: IsOn = |value| value != false;
const ABOVE_0: IsOn = |value| value.as_f64().is_some_and(|number| number > 0.0);
const ABOVE_1: IsOn = |value| value.as_f64().is_some_and(|number| number > 1.0);
const FRACTION: IsOn = |value| value.as_f64().is_some_and(|number| number > 0.0 && number < 1.0);

/// The settings of transformers that change the result and are not implemented. Those that only
/// tune one of these, such as `length_penalty`, are not listed.
const UNAPPLIED: [(&str, IsOn); 16] = [
    ("num_beams", ABOVE_1),
    ("num_beam_groups", ABOVE_1),
    ("num_return_sequences", ABOVE_1),
    ("constraints", SET),
    ("force_words_ids", SET),
    ("typical_p", FRACTION),
    ("top_h", SET),
    ("epsilon_cutoff", FRACTION),
    ("eta_cutoff", FRACTION),
    ("penalty_alpha", ABOVE_0),
    ("dola_layers", SET),
    ("guidance_scale", |value| value != 1.0),
    ("watermarking_config", SET),
    ("token_healing", SET),
    ("remove_invalid_values", SET),
    ("cache_implementation", |value| value == "quantized"),
];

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
    /// Like the three below, it applies to a greedy model too. Default: 1.
    pub repetition_penalty: f32,
    /// Favours the tokens of the prompt. Default: 1.
    pub encoder_repetition_penalty: f32,
    /// No run of so many tokens recurs. Default: 0, which allows all.
    pub no_repeat_ngram_size: usize,
    /// The same for the runs of the prompt alone.
    pub encoder_no_repeat_ngram_size: usize,
    /// The model's further settings, such as `num_beams`, which no back end applies.
    pub unapplied: Vec<&'static str>,
}

impl Default for SamplingDefaults {
    fn default() -> Self {
        Self::read(&Config::default()).expect("no setting is invalid")
    }
}

impl SamplingDefaults {
    pub(super) fn read(config: &Config) -> Result<Self> {
        let do_sample = config.flag("do_sample")?.unwrap_or(false);
        let sampling = |key, expected, is_valid: fn(f32) -> bool| {
            let number = |value: &Value| Some(value.as_f64()? as f32).filter(|&n| is_valid(n));
            // transformers never looks at these settings of a greedy model.
            config
                .typed(key, expected, number)
                .or_else(|e| if do_sample { Err(e) } else { Ok(None) })
        };
        let is_finite_size = |number: f32| number.is_finite() && number >= 0.0;
        let is_on = |&(key, is_on): &(&str, IsOn)| config.get(key).is_some_and(is_on);
        Ok(Self {
            do_sample,
            temperature: sampling("temperature", "at least 0", is_finite_size)?.unwrap_or(1.0),
            // A model that samples was tuned with transformers' top-k. A greedy one has no say.
            top_k: count(config, "top_k")?.unwrap_or(if do_sample { 50 } else { 0 }),
            top_p: sampling("top_p", "at least 0", |p| p >= 0.0)?.map_or(1.0, |p| p.min(1.0)),
            min_p: sampling("min_p", "from 0 to 1", |p| (0.0..=1.0).contains(&p))?.unwrap_or(0.0),
            repetition_penalty: config.positive("repetition_penalty")?.unwrap_or(1.0),
            encoder_repetition_penalty: config
                .positive("encoder_repetition_penalty")?
                .unwrap_or(1.0),
            no_repeat_ngram_size: count(config, "no_repeat_ngram_size")?.unwrap_or(0),
            encoder_no_repeat_ngram_size: count(config, "encoder_no_repeat_ngram_size")?
                .unwrap_or(0),
            unapplied: UNAPPLIED.into_iter().filter(is_on).map(|(key, _)| key).collect(),
        })
    }
}

/// A whole number. A negative one is a common way to write 0, which turns the setting off.
pub(super) fn count(config: &Config, key: &str) -> Result<Option<usize>> {
    config.typed(key, "a whole number", |value| {
        value.as_f64().filter(|number| number.fract() == 0.0).map(|number| number as usize)
    })
}
