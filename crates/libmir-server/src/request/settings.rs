//! The fields that say how a prompt is answered.

use libmir_models::text::{SamplingDefaults, SamplingOverrides, TextModel};
use libmir_runtime::RequestOptions;
use serde_json::{Value, json};

use super::{Endpoint, Fields};
use crate::error::{Error, Result};

const MAX_TOP_TOKENS: usize = 20;

/// OpenAI's default for `/v1/completions`. A chat has none.
const DEFAULT_TEXT_TOKENS: usize = 16;

/// They describe the caller, and have no bearing on the answer.
const LABELS: [&str; 5] =
    ["user", "metadata", "safety_identifier", "prompt_cache_key", "prompt_cache_retention"];

type Setter = fn(&mut SamplingOverrides, f32);

const NUMBERS: [(&str, Setter); 6] = [
    ("temperature", |all, value| all.temperature = Some(value)),
    ("top_p", |all, value| all.top_p = Some(value)),
    ("min_p", |all, value| all.min_p = Some(value)),
    ("repetition_penalty", |all, value| all.repetition_penalty = Some(value)),
    ("presence_penalty", |all, value| all.presence_penalty = value),
    ("frequency_penalty", |all, value| all.frequency_penalty = value),
];

pub struct Settings {
    /// For each prompt.
    pub answers: usize,
    pub is_streamed: bool,
    pub streams_usage: bool,
    pub log_probabilities: Option<usize>,
    max_tokens: Option<usize>,
    sampling: SamplingOverrides,
    stop_strings: Vec<String>,
    ignores_stop_tokens: bool,
}

impl Settings {
    pub fn take(fields: &mut Fields, endpoint: Endpoint, max_answers: usize) -> Result<Self> {
        for label in LABELS {
            fields.take_value(label);
        }
        refuse_missing_features(fields)?;
        Ok(Self {
            answers: fields.take_count("n", 1..=max_answers)?.unwrap_or(1),
            is_streamed: fields.take_flag("stream")?,
            streams_usage: streams_usage(fields)?,
            log_probabilities: log_probabilities(fields, endpoint)?,
            max_tokens: max_tokens(fields, endpoint)?,
            sampling: sampling(fields)?,
            stop_strings: stop_strings(fields)?,
            ignores_stop_tokens: fields.take_flag("ignore_eos")?,
        })
    }

    /// The options of a prompt's answer `index`, whose seed is that much higher than the first's.
    pub fn options(&self, index: usize, text: &TextModel) -> Result<RequestOptions> {
        let (mut sampling, defaults) = (self.sampling, text.sampling_defaults());
        sampling.seed = sampling.seed.map(|seed| seed.wrapping_add(index as u64));
        let of_model = |error| Error::internal(format_args!("in the model's settings, {error}"));
        let mut options = RequestOptions::new()
            .with_sampling(sampling.sampling(defaults).map_err(of_model)?)
            .with_penalties(sampling.penalties(defaults).map_err(of_model)?)
            .with_stop_tokens(if self.ignores_stop_tokens { &[] } else { text.stop_tokens() })
            .with_stop_strings(&self.stop_strings);
        (options.max_tokens, options.log_probabilities) = (self.max_tokens, self.log_probabilities);
        Ok(options)
    }
}

fn refuse_missing_features(fields: &mut Fields) -> Result<()> {
    // Without tools, these three ask for nothing.
    fields.take_flag("parallel_tool_calls")?;
    fields.allow_only("tool_choice", &[json!("none"), json!("auto")])?;
    fields.allow_only("function_call", &[json!("none"), json!("auto")])?;
    fields.allow_only("tools", &[json!([])])?;
    fields.allow_only("functions", &[json!([])])?;
    fields.allow_only("response_format", &[json!({"type": "text"})])?;
    fields.allow_only("modalities", &[json!(["text"])])?;
    fields.allow_only("verbosity", &[json!("medium")])?;
    fields.allow_only("service_tier", &[json!("auto"), json!("default")])?;
    fields.allow_only("store", &[json!(false)])?;
    fields.allow_only("logit_bias", &[json!({})])?;
    fields.allow_only("best_of", &[json!(1)])?;
    fields.allow_only("echo", &[json!(false)])?;
    fields.allow_only("suffix", &[json!("")])
}

fn streams_usage(fields: &mut Fields) -> Result<bool> {
    let Some(options) = fields.take_value("stream_options") else { return Ok(false) };
    let mut options = Fields::at("stream_options", options)?;
    options.allow_only("include_obfuscation", &[json!(false)])?;
    let streams_usage = options.take_flag("include_usage")?;
    options.finish().map(|()| streams_usage)
}

fn log_probabilities(fields: &mut Fields, endpoint: Endpoint) -> Result<Option<usize>> {
    if endpoint == Endpoint::Text {
        return fields.take_count("logprobs", 0..=MAX_TOP_TOKENS);
    }
    let top = fields.take_count("top_logprobs", 0..=MAX_TOP_TOKENS)?.unwrap_or(0);
    match fields.take_flag("logprobs")? {
        false if top > 0 => Err(fields.invalid("top_logprobs", "needs `logprobs` to be true")),
        are_wanted => Ok(are_wanted.then_some(top)),
    }
}

fn max_tokens(fields: &mut Fields, endpoint: Endpoint) -> Result<Option<usize>> {
    let old = fields.take_count("max_tokens", 1..=usize::MAX)?;
    Ok(match endpoint {
        Endpoint::Chat => fields.take_count("max_completion_tokens", 1..=usize::MAX)?.or(old),
        Endpoint::Text => old.or(Some(DEFAULT_TEXT_TOKENS)),
    })
}

fn sampling(fields: &mut Fields) -> Result<SamplingOverrides> {
    let (mut all, neutral) = (SamplingOverrides::default(), SamplingDefaults::default());
    for (name, set) in NUMBERS {
        let Some(value) = fields.take(name)? else { continue };
        set(&mut all, value);
        let checked = all.sampling(&neutral).and(all.penalties(&neutral));
        checked.map_err(|error| fields.invalid(name, error))?;
    }
    all.top_k = match fields.take::<i64>("top_k")? {
        Some(..-1) => return Err(fields.invalid("top_k", "must be positive, or 0 or -1 for all")),
        top_k => top_k.map(|top_k| top_k.max(0) as usize),
    };
    all.seed = fields.take::<i128>("seed")?.map(|seed| seed as u64);
    Ok(all)
}

fn stop_strings(fields: &mut Fields) -> Result<Vec<String>> {
    let strings: Vec<String> = match fields.take_value("stop") {
        None => Vec::new(),
        Some(Value::String(one)) => vec![one],
        Some(many) => serde_json::from_value(many)
            .map_err(|_| fields.invalid("stop", "must be a string or a list of strings"))?,
    };
    RequestOptions::check_stop_strings(&strings).map_err(|error| fields.invalid("stop", error))?;
    Ok(strings)
}
