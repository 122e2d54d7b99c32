//! The fields of OpenAI's completions, and of vLLM's, that say how a prompt is answered.

use libmir_runtime::RequestOptions;
use libmir_runtime::backend::MAX_BIASES;
use serde_json::{Value, json};

use super::{RequestOverrides, SamplingDefaults, SamplingOverrides};
use crate::text::{Fields, Grammar, Result};

type Setter = fn(&mut SamplingOverrides, f32);

const NUMBERS: [(&str, Setter); 7] = [
    ("temperature", |all, value| all.temperature = Some(value)),
    ("top_p", |all, value| all.top_p = Some(value)),
    ("min_p", |all, value| all.min_p = Some(value)),
    ("repeat_penalty", |all, value| all.repetition_penalty = Some(value)),
    ("repetition_penalty", |all, value| all.repetition_penalty = Some(value)),
    ("presence_penalty", |all, value| all.presence_penalty = value),
    ("frequency_penalty", |all, value| all.frequency_penalty = value),
];

impl RequestOverrides {
    /// Takes the fields that sample, bias, end and constrain an answer, and lays them over its own. It
    /// refuses those of other servers that it knows and cannot honour.
    pub fn take_settings(&mut self, fields: &mut Fields) -> Result<()> {
        refuse_missing_features(fields)?;
        self.sampling.take(fields)?;
        self.take_max_tokens(fields, "max_tokens")?;
        self.take_max_tokens(fields, "max_completion_tokens")?;
        self.min_tokens = fields.take_count("min_tokens", 0..=usize::MAX)?.or(self.min_tokens);
        self.take_logit_bias(fields)?;
        self.take_stop_strings(fields, "stop")?;
        self.stop_tokens.extend(fields.take::<Vec<u32>>("stop_token_ids")?.unwrap_or_default());
        self.ignore_eos = fields.take("ignore_eos")?.unwrap_or(self.ignore_eos);
        self.spells_controls =
            !fields.take("skip_special_tokens")?.unwrap_or(!self.spells_controls);
        self.priority = fields.take("priority")?.unwrap_or(self.priority);
        self.take_grammar(fields)
    }

    /// Takes a limit on the answer's length, for which -1 is none.
    pub fn take_max_tokens(&mut self, fields: &mut Fields, name: &str) -> Result<()> {
        match fields.take::<i128>(name)? {
            None => {}
            Some(-1) => (self.max_tokens, self.default_max_tokens) = (None, None),
            Some(count @ 0..) => self.max_tokens = Some(count.try_into().unwrap_or(usize::MAX)),
            Some(_) => return Err(fields.invalid(name, "must be at least 0, or -1 for no limit")),
        }
        Ok(())
    }

    /// Takes one stop string, or a list of them.
    pub fn take_stop_strings(&mut self, fields: &mut Fields, name: &str) -> Result<()> {
        self.stop_strings = match fields.take_value(name) {
            None => return Ok(()),
            Some(Value::String(one)) => vec![one],
            Some(many) => serde_json::from_value(many)
                .map_err(|_| fields.invalid(name, "must be a string or a list of strings"))?,
        };
        let checked = RequestOptions::check_stop_strings(&self.stop_strings);
        checked.map_err(|error| fields.invalid(name, format_args!("is not valid: {error}")))
    }

    /// Takes a format in the shape that any of OpenAI's and Anthropic's APIs gives it.
    pub fn take_format(&mut self, fields: &mut Fields, name: &str) -> Result<()> {
        let mut format = fields.take_object(name)?;
        let kind: Option<String> = format.take("type")?;
        let mut format =
            if format.has("json_schema") { format.take_object("json_schema")? } else { format };
        self.grammar = match (kind.as_deref(), format.take_value("schema")) {
            (None, None) => return Ok(()),
            (Some("text"), _) => None,
            (Some("json_object"), None) => Some(Grammar::JsonObject),
            (Some("json_object" | "json_schema"), Some(schema)) => {
                Some(Grammar::JsonSchema(schema))
            }
            (Some("json_schema"), None) => return Err(format.invalid("schema", "is missing")),
            _ => {
                return Err(
                    fields.unsupported(name, "must have the type text, json_object or json_schema")
                );
            }
        };
        Ok(())
    }

    fn take_grammar(&mut self, fields: &mut Fields) -> Result<()> {
        let earlier = self.grammar.take();
        self.take_format(fields, "response_format")?;
        let mut structured = fields.take_object("structured_outputs")?;
        structured.allow_only("structural_tag", &[])?;
        structured.allow_only("whitespace_pattern", &[])?;
        let mut given = Vec::from_iter(self.grammar.take());
        given.extend(structured.take_flag("json_object")?.then_some(Grammar::JsonObject));
        for (fields, prefix) in [(&mut structured, ""), (&mut *fields, "guided_")] {
            let name = |name| format!("{prefix}{name}");
            given.extend(take_schema(fields, &name("json"))?);
            given.extend(fields.take(&name("regex"))?.map(Grammar::Regex));
            given.extend(fields.take(&name("choice"))?.map(Grammar::Choice));
            given.extend(fields.take(&name("grammar"))?.map(Grammar::Lark));
        }
        given.extend(take_schema(fields, "json_schema")?);
        if given.len() > 1 {
            return Err(
                fields.invalid("structured_outputs", "and its like may give only one grammar")
            );
        }
        self.grammar = given.pop().or(earlier);
        Ok(())
    }

    fn take_logit_bias(&mut self, fields: &mut Fields) -> Result<()> {
        let biases = fields.take_object("logit_bias")?.into_rest();
        if biases.len() > MAX_BIASES {
            return Err(
                fields.invalid("logit_bias", format!("may have at most {MAX_BIASES} tokens"))
            );
        }
        let pair =
            |(token, bias): (String, Value)| Some((token.parse().ok()?, bias.as_f64()? as f32));
        let pairs: Option<Vec<_>> = biases.into_iter().map(pair).collect();
        self.logit_bias.extend(
            pairs.ok_or_else(|| fields.invalid("logit_bias", "must map token ids to numbers"))?,
        );
        Ok(())
    }
}

impl SamplingOverrides {
    fn take(&mut self, fields: &mut Fields) -> Result<()> {
        let neutral = SamplingDefaults::default();
        for (name, set) in NUMBERS {
            let Some(value) = fields.take(name)? else { continue };
            set(self, value);
            let checked = self.sampling(&neutral).and(self.penalties(&neutral));
            checked.map_err(|error| fields.invalid(name, format_args!("is not valid: {error}")))?;
        }
        self.top_k = match fields.take::<i64>("top_k")? {
            Some(..-1) => {
                return Err(fields.invalid("top_k", "must be positive, or 0 or -1 for all"));
            }
            top_k => top_k.map(|top_k| top_k.max(0) as usize).or(self.top_k),
        };
        *self = fields.take("seed")?.map_or(*self, |seed| self.with_seed(seed));
        Ok(())
    }
}

/// A schema, or the text of one.
fn take_schema(fields: &mut Fields, name: &str) -> Result<Option<Grammar>> {
    let schema = match fields.take_value(name) {
        Some(Value::String(text)) => serde_json::from_str(&text)
            .map_err(|error| fields.invalid(name, format_args!("is not JSON: {error}")))?,
        Some(schema) => schema,
        None => return Ok(None),
    };
    Ok(Some(Grammar::JsonSchema(schema)))
}

/// Settings of vLLM and llama.cpp that would change the answer.
fn refuse_missing_features(fields: &mut Fields) -> Result<()> {
    let mut neutral = [
        ("best_of", json!(1)),
        ("use_beam_search", json!(false)),
        ("length_penalty", json!(1)),
        ("include_stop_str_in_output", json!(false)),
        ("bad_words", json!([])),
        ("allowed_token_ids", json!([])),
        ("logits_processors", json!([])),
        ("grammar", json!("")),
        ("typical_p", json!(1)),
        ("mirostat", json!(0)),
        ("dry_multiplier", json!(0)),
        ("xtc_probability", json!(0)),
    ]
    .into_iter();
    neutral.try_for_each(|(name, value)| fields.allow_only(name, &[value]))?;
    ["truncate_prompt_tokens", "thinking_token_budget"]
        .iter()
        .try_for_each(|name| fields.allow_only(name, &[]))
}
