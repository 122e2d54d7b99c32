//! The fields that say how a prompt is answered.

use libmir_models::text::{self, RequestOverrides, SamplingDefaults, SamplingOverrides, TextModel};
use libmir_runtime::RequestOptions;
use libmir_runtime::backend::{Bias, MAX_BIASES};
use serde_json::{Map, Value, json};

use super::fields::Fields;
use super::format::Endpoint;
use crate::error::Result;

const MAX_TOP_TOKENS: usize = 20;

/// OpenAI's default for `/v1/completions`. A chat has none.
const DEFAULT_TEXT_TOKENS: usize = 16;

/// They have no bearing on the answer.
const LABELS: [&str; 3] = ["metadata", "prompt_cache_key", "prompt_cache_retention"];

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
    overrides: RequestOverrides,
    cache_scope: [u8; 32],
}

impl Settings {
    pub fn take(
        fields: &mut Fields,
        endpoint: Endpoint,
        max_answers: usize,
        cache_scope: [u8; 32],
    ) -> Result<Self> {
        for label in LABELS {
            fields.take_value(label);
        }
        refuse_missing_features(fields)?;
        Ok(Self {
            answers: fields.take_count("n", 1..=max_answers)?.unwrap_or(1),
            is_streamed: fields.take_flag("stream")?,
            streams_usage: streams_usage(fields)?,
            overrides: overrides(fields, endpoint)?,
            cache_scope,
        })
    }

    /// The options of answer `index` to a prompt, whose seed is that much higher than the first's.
    pub fn options(
        &self,
        prompt: &[u32],
        index: usize,
        text: &TextModel,
    ) -> text::Result<RequestOptions> {
        let mut overrides = self.overrides.clone();
        overrides.sampling = overrides.sampling.for_answer(index);
        Ok(text.request(prompt, &overrides)?.with_cache_scope(self.cache_scope))
    }

    /// The memory that the options of one answer take.
    pub fn bytes(&self) -> usize {
        let RequestOverrides { stop_strings, logit_bias, .. } = &self.overrides;
        let stops: usize = stop_strings.iter().map(String::len).sum();
        stops + logit_bias.len() * size_of::<Bias>()
    }

    /// How many of the best tokens have their log-probabilities reported, if any token has.
    pub fn top_tokens(&self) -> Option<usize> {
        self.overrides.log_probabilities
    }

    /// The tokens that the client has asked each answer to have in any case.
    pub fn least_tokens(&self) -> usize {
        let RequestOverrides { min_tokens, max_tokens, ignore_eos, stop_strings, .. } =
            &self.overrides;
        let least = max_tokens.filter(|_| *ignore_eos).or(*min_tokens);
        least.filter(|_| stop_strings.is_empty()).unwrap_or(0)
    }
}

fn overrides(fields: &mut Fields, endpoint: Endpoint) -> Result<RequestOverrides> {
    let mut all = RequestOverrides::new().with_sampling(sampling(fields)?);
    all.max_tokens = fields.take_count("max_tokens", 1..=usize::MAX)?;
    match endpoint {
        Endpoint::Chat => {
            let newer = fields.take_count("max_completion_tokens", 1..=usize::MAX)?;
            all.max_tokens = newer.or(all.max_tokens);
        }
        Endpoint::Text => (all.default_max_tokens, all.is_raw) = (Some(DEFAULT_TEXT_TOKENS), true),
    }
    all.min_tokens = fields.take_count("min_tokens", 0..=usize::MAX)?;
    all.logit_bias = logit_bias(fields)?;
    all.stop_strings = stop_strings(fields)?;
    all.ignore_eos = fields.take_flag("ignore_eos")?;
    all.log_probabilities = log_probabilities(fields, endpoint)?;
    Ok(all)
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

fn logit_bias(fields: &mut Fields) -> Result<Vec<(u32, f32)>> {
    let biases: Map<String, Value> = fields.take("logit_bias")?.unwrap_or_default();
    if biases.len() > MAX_BIASES {
        return Err(fields.invalid("logit_bias", format!("may have at most {MAX_BIASES} tokens")));
    }
    let pair = |(token, bias): (String, Value)| Some((token.parse().ok()?, bias.as_f64()? as f32));
    let pairs: Option<_> = biases.into_iter().map(pair).collect();
    pairs.ok_or_else(|| fields.invalid("logit_bias", "must map token ids to numbers"))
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
    Ok(fields.take("seed")?.map_or(all, |seed| all.with_seed(seed)))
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
