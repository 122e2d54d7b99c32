//! Each layer's window, heads and attention tensors.

use super::{Layer, MAX_LAYERS};
use crate::{
    AttentionSpec, Error, NormSpec, ProjectionSpec, Result,
    config::{Config, MAIN_FILE, MAX_CONTEXT},
    family::{Architecture, AttentionGate, HeadNorms, SlidingLayers, Switch},
};

pub(super) const MAX_HEADS: usize = 1 << 10;
pub(super) const MAX_HEAD_SIZE: usize = 1 << 12;

pub(super) const FULL: &str = "full_attention";
pub(super) const SLIDING: &str = "sliding_attention";
const LINEAR: &str = "linear_attention";
const HEAD_SIZE: &str = "head_dim";
const KV_HEADS: &str = "num_key_value_heads";
const PER_LAYER: &str = "per_layer_config";

impl Architecture {
    /// The window of each layer.
    pub(super) fn windows(&self) -> Result<Vec<Option<usize>>> {
        let config = &self.config;
        let count = config.required_size("num_hidden_layers", MAX_LAYERS)?;
        let types = config.texts("layer_types")?;
        let other = if self.family.delta.is_some() { LINEAR } else { SLIDING };
        if types.iter().flatten().any(|name| ![FULL, other].contains(name)) {
            return Err(config.unsupported("layer_types", format!("layers: {FULL}, {other}")));
        }
        let miscounted = || config.invalid("layer_types", format!("a list of {count} layers"));
        if other == LINEAR && types.as_ref().is_some_and(|types| types.len() != count) {
            return Err(miscounted());
        }
        let (window, rule) = match self.family.sliding {
            Some((switch, rule)) if self.is_on(switch)? => {
                (config.size("sliding_window", MAX_CONTEXT)?, rule)
            }
            _ => return Ok(vec![None; count]),
        };
        let slides = |index: usize| match (&types, rule) {
            (Some(types), _) if types.len() != count => Err(miscounted()),
            _ if index + 1 == count && self.family.full_layers.is_some() => Ok(false),
            (Some(types), _) => Ok(types[index] == SLIDING),
            (None, SlidingLayers::All) => Ok(window.is_some()),
            (None, SlidingLayers::Unrotated) => Ok(window.is_some() && self.is_unrotated(index)?),
            (None, SlidingLayers::From(key)) => {
                Ok(window.is_some() && index >= config.whole(key, 0, MAX_LAYERS)?.unwrap_or(0))
            }
            (None, SlidingLayers::Except(every)) => Ok(!self.is_among(every, index)?),
        };
        let required_window = || config.required_size("sliding_window", MAX_CONTEXT);
        (0..count).map(|index| slides(index)?.then(required_window).transpose()).collect()
    }
}

impl Layer<'_> {
    pub(super) fn own_attention(&self) -> Result<AttentionSpec> {
        let Self { model, hidden_size, window, .. } = *self;
        let family = model.family;
        let (query_heads, kv_heads, head_size) = self.heads()?;
        let ([query, key, value], gate) = self.inputs(query_heads, kv_heads, head_size)?;
        let output_shape = [hidden_size, query_heads * head_size];
        Ok(AttentionSpec {
            query_heads,
            kv_heads,
            head_size,
            query,
            shares: None,
            key,
            value,
            gate,
            output: self.projection("self_attn.o_proj", output_shape, family.output_bias)?,
            query_norm: self.head_norm("self_attn.q_norm", query_heads, head_size)?,
            key_norm: self.head_norm("self_attn.k_norm", kv_heads, head_size)?,
            value_norm_epsilon: family.norms.value.then(|| model.epsilon()).transpose()?,
            rope: self.rope(head_size)?,
            scale: model.factor(family.scales.scores, (head_size as f32).sqrt().recip())?,
            window,
            two_way_spans: window.is_some()
                || family.full_layers.as_ref().is_none_or(|full| full.two_way_spans),
            sinks: family.sinks.map(|tensor| self.vector(tensor, query_heads)),
        })
    }

    fn head_norm(&self, module: &str, heads: usize, head_size: usize) -> Result<Option<NormSpec>> {
        let (model, module) = (self.model, self.name(module));
        Ok(match model.family.norms.heads {
            HeadNorms::EachHead(switch) if !model.is_on(switch)? => None,
            HeadNorms::EachHead(_) => Some(model.norm(&module, head_size)?),
            HeadNorms::AllHeads => Some(model.norm(&module, heads * head_size)?),
            HeadNorms::Weightless => Some(NormSpec::weightless(head_size, model.epsilon()?)),
        })
    }

    /// The projections of queries, keys and values, and of any gate.
    fn inputs(
        &self,
        query_heads: usize,
        kv_heads: usize,
        head_size: usize,
    ) -> Result<([ProjectionSpec; 3], Option<ProjectionSpec>)> {
        let (config, family) = (&self.model.config, self.model.family);
        let (queries, keys) = (query_heads * head_size, kv_heads * head_size);
        let input = |module, rows| {
            self.projection(module, [rows, self.hidden_size], family.query_key_value_bias)
        };
        if let Some(module) = family.fused.query_key_value {
            return Ok((input(module, queries + 2 * keys)?.split([queries, keys, keys]), None));
        }
        let (query, gate) = match family.attention_gate {
            None => (input("self_attn.q_proj", queries)?, None),
            Some(AttentionGate::Module(module)) => {
                let gate = self.projection(module, [queries, self.hidden_size], Switch::Off)?;
                (input("self_attn.q_proj", queries)?, Some(gate))
            }
            Some(AttentionGate::AmongQueries(key)) if config.flag(key)? == Some(false) => {
                return Err(config.unsupported(key, "this family's attention has a gate"));
            }
            Some(AttentionGate::AmongQueries(_)) => {
                let [query, gate] = input("self_attn.q_proj", 2 * queries)?.split([head_size; 2]);
                (query, Some(gate))
            }
        };
        let value = if self.keys_are_values()? { "self_attn.k_proj" } else { "self_attn.v_proj" };
        Ok(([query, input("self_attn.k_proj", keys)?, input(value, keys)?], gate))
    }

    /// Query heads, KV heads and the head size.
    fn heads(&self) -> Result<(usize, usize, usize)> {
        let config = &self.model.config;
        let (own, [kv_key, size_key]) = self.own_sizes()?;
        let source = |own_key, key| match own.get(own_key) {
            Some(_) => (&own, own_key),
            None => (config, key),
        };
        let query_heads = config.required_size("num_attention_heads", MAX_HEADS)?;
        let (settings, key) = source(kv_key, KV_HEADS);
        let kv_heads = settings.size(key, MAX_HEADS)?.unwrap_or(query_heads);
        if !query_heads.is_multiple_of(kv_heads) {
            let expected = format!("a divisor of `num_attention_heads`, {query_heads}");
            return Err(settings.invalid(key, expected));
        }
        let (settings, key) = source(size_key, HEAD_SIZE);
        let head_size =
            settings.size(key, MAX_HEAD_SIZE)?.unwrap_or(self.hidden_size / query_heads);
        if !(2..=MAX_HEAD_SIZE).contains(&head_size) || !head_size.is_multiple_of(2) {
            return Err(Error::InvalidSetting {
                file: MAIN_FILE,
                key: key.into(),
                expected: format!("an even number from 2 to {MAX_HEAD_SIZE}"),
                actual: head_size.to_string(),
            });
        }
        Ok((query_heads, kv_heads, head_size))
    }

    /// The settings in which this layer may differ, with their keys for KV heads and head size.
    fn own_sizes(&self) -> Result<(Config, [&'static str; 2])> {
        let (config, usual) = (&self.model.config, [KV_HEADS, HEAD_SIZE]);
        let layers = config.section(PER_LAYER)?;
        match (&self.model.family.full_layers, layers) {
            (None, Some(layers)) if !layers.is_empty() => {
                Err(config.unsupported(PER_LAYER, "all layers must have the same sizes"))
            }
            (_, Some(layers)) => Ok((self.own_entry(&layers)?, usual)),
            (Some(full), None) if self.window.is_none() => {
                let keys = [full.kv_heads, full.head_size];
                let counted = if self.keys_are_values()? { &keys[..] } else { &keys[1..] };
                Ok((config.only(counted), keys))
            }
            _ => Ok((Config::default(), usual)),
        }
    }

    /// This layer's entry in `per_layer_config`, whose keys are numbers padded with zeros.
    fn own_entry(&self, layers: &Config) -> Result<Config> {
        let Some(key) = layers.keys().find(|key| key.parse() == Ok(self.index)) else {
            return Ok(Config::default());
        };
        let entry = layers.section(key)?.unwrap_or_default();
        if entry.keys().any(|key| ![KV_HEADS, HEAD_SIZE].contains(&key)) {
            let supported = format!("layers may differ in {HEAD_SIZE} and {KV_HEADS}");
            return Err(self.model.config.unsupported(PER_LAYER, supported));
        }
        Ok(entry)
    }

    fn keys_are_values(&self) -> Result<bool> {
        match &self.model.family.full_layers {
            Some(full) if self.window.is_none() => self.model.is_on(full.keys_are_values),
            _ => Ok(false),
        }
    }
}
