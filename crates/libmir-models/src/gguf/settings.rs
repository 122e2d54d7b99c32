//! Turns an architecture's keys into the settings of a `config.json`.

use serde_json::{Map, Value};

use super::container::Container;
use crate::config::{Config, MAX_CONTEXT};
use crate::{Error, Result};

/// Stands for the file's name in a family's errors.
const ORIGIN: &str = "GGUF metadata, read as a config.json";
const MAX_LAYERS: usize = 1 << 10;
/// The most numbers in a tensor that is a setting. Gemma 4 has half as many.
const MAX_FACTORS: usize = 1 << 9;
const EMBEDDING: &str = "token_embd.weight";

/// Keys with the settings that they are.
pub(super) type Keys = &'static [(&'static str, &'static str)];

/// The settings so far. Keys are given without the architecture's name, which starts them.
pub(super) struct Settings<'a> {
    file: &'a Container,
    architecture: &'static str,
    values: Map<String, Value>,
    /// The decoder's, without those that only guess further tokens.
    pub(super) layers: usize,
    pub(super) hidden_size: usize,
    pub(super) heads: usize,
    pub(super) head_size: usize,
}

impl<'a> Settings<'a> {
    /// Those that every architecture has.
    pub(super) fn new(file: &'a Container, architecture: &'static str) -> Result<Self> {
        let values = Map::new();
        let mut settings =
            Self { file, architecture, values, layers: 0, hidden_size: 0, heads: 0, head_size: 0 };
        settings.read_sizes()?;
        let embedding = file.tensors.get(EMBEDDING);
        let embedding = embedding.ok_or_else(|| Error::MissingTensor { name: EMBEDDING.into() })?;
        settings.set("vocab_size", embedding.shape[0]);
        settings.set("tie_word_embeddings", !file.tensors.contains_key("output.weight"));
        settings.set("attention_bias", settings.has_tensor("attn_q.bias"));
        settings.set("mlp_bias", settings.has_tensor("ffn_up.bias"));
        settings.set("is_causal", settings.flag("attention.causal")?);
        settings.copy(&[
            ("context_length", "max_position_embeddings"),
            ("feed_forward_length", "intermediate_size"),
            ("attention.head_count_kv", "num_key_value_heads"),
            ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
            ("attn_logit_softcapping", "attn_logit_softcapping"),
            // Each family has its default under one of these.
            ("expert_count", "num_experts"),
            ("expert_count", "num_local_experts"),
            ("expert_count", "n_routed_experts"),
            ("expert_used_count", "num_experts_per_tok"),
            ("expert_feed_forward_length", "moe_intermediate_size"),
        ])?;
        Ok(settings)
    }

    pub(super) fn set(&mut self, setting: &str, value: impl Into<Value>) {
        self.values.insert(setting.into(), value.into());
    }

    /// A key that is absent turns its setting off, so that no default of transformers takes its place.
    pub(super) fn copy(&mut self, keys: Keys) -> Result<()> {
        keys.iter().try_for_each(|(key, setting)| self.number(key).map(|it| self.set(setting, it)))
    }

    /// A zero counts as absent. Of a number for each layer, it gives the first: any other that differs
    /// and is not followed contradicts its layer's tensors.
    pub(super) fn number(&self, key: &str) -> Result<Option<f64>> {
        let number = match self.by_layer(key)? {
            Some(numbers) => Some(numbers[0]),
            None => self.keys().typed(&self.key(key), "a number", Value::as_f64)?,
        };
        Ok(number.filter(|&number| number != 0.0))
    }

    pub(super) fn size(&self, key: &str) -> Result<Option<usize>> {
        let is_size = |it: f64| it.fract() == 0.0 && (1.0..=MAX_CONTEXT as f64).contains(&it);
        match self.number(key)? {
            Some(number) if !is_size(number) => Err(self.invalid(key, "a positive whole number")),
            number => Ok(number.map(|number| number as usize)),
        }
    }

    pub(super) fn required_size(&self, key: &str) -> Result<usize> {
        self.size(key)?.ok_or_else(|| self.invalid(key, "a positive whole number"))
    }

    pub(super) fn flag(&self, key: &str) -> Result<Option<bool>> {
        self.keys().flag(&self.key(key))
    }

    pub(super) fn text(&self, key: &str) -> Result<Option<&'a str>> {
        self.keys().text(&self.key(key))
    }

    pub(super) fn has(&self, key: &str) -> bool {
        self.keys().get(&self.key(key)).is_some()
    }

    /// A number for each layer, if the key is a list.
    pub(super) fn by_layer(&self, key: &str) -> Result<Option<Vec<f64>>> {
        let (metadata, name, count) = (&self.file.metadata, self.key(key), self.layers.max(1));
        if !metadata.is_list(&name) {
            return Ok(None);
        }
        let numbers = Vec::from_iter(metadata.numbers(&name)?.take(count));
        let short = || self.invalid(key, format!("a list of {count} layers"));
        (numbers.len() == count).then_some(Some(numbers)).ok_or_else(short)
    }

    /// Whether the first layer has a tensor.
    pub(super) fn has_tensor(&self, tensor: &str) -> bool {
        self.layer_has(0, tensor)
    }

    pub(super) fn layer_has(&self, layer: usize, tensor: &str) -> bool {
        self.file.tensors.contains_key(&format!("blk.{layer}.{tensor}"))
    }

    /// The numbers of a tensor that is a setting, if the file has it.
    pub(super) fn factors(&self, tensor: &str) -> Result<Option<Vec<f32>>> {
        let Some(entry) = self.file.tensors.get(tensor) else { return Ok(None) };
        let [len @ ..=MAX_FACTORS] = entry.shape[..] else {
            let reason = format!("has shape {:?}, and is no list of factors", entry.shape);
            return Err(Error::Contradiction { name: tensor.into(), reason });
        };
        let mut factors = vec![0.0; len];
        entry.tensor(vec![len], entry.rows).copy_f32(0, &mut factors);
        Ok(Some(factors))
    }

    pub(super) fn invalid(&self, key: &str, expected: impl Into<String>) -> Error {
        self.keys().invalid(&self.key(key), expected)
    }

    pub(super) fn unsupported(&self, key: &str, supported: &str) -> Error {
        self.keys().unsupported(&self.key(key), supported)
    }

    pub(super) fn into_config(self) -> Config {
        Config::new(ORIGIN, self.values)
    }

    fn read_sizes(&mut self) -> Result<()> {
        let blocks = self.keys().required_size(&self.key("block_count"), MAX_LAYERS)?;
        let drafts = self.keys().whole(&self.key("nextn_predict_layers"), 0, blocks - 1)?;
        self.layers = blocks - drafts.unwrap_or(0);
        self.hidden_size = self.required_size("embedding_length")?;
        self.heads = self.required_size("attention.head_count")?;
        self.head_size =
            self.size("attention.key_length")?.unwrap_or(self.hidden_size / self.heads);
        self.set("num_hidden_layers", self.layers);
        self.set("num_nextn_predict_layers", drafts);
        self.set("hidden_size", self.hidden_size);
        self.set("num_attention_heads", self.heads);
        self.set("head_dim", self.head_size);
        Ok(())
    }

    fn keys(&self) -> &'a Config {
        &self.file.metadata.values
    }

    fn key(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }
}
