//! How sentence-transformers makes one vector of a text's hidden states.

use std::path::{Component, Path};

use libmir_runtime::RequestOptions;
use libmir_runtime::backend::Positions;
use serde::Deserialize;
use serde_json::Value;

use super::files::MODULES;
use super::{Error, Result};
use crate::file::{optional_json, read_json};

const SETTINGS: &str = "config_sentence_transformers.json";

/// Each mode under its name, and under the key of older files. Several are joined in this order.
const MODES: [(Mode, &str, &str); 6] = [
    (Mode::First, "cls", "pooling_mode_cls_token"),
    (Mode::Max, "max", "pooling_mode_max_tokens"),
    (Mode::Mean, "mean", "pooling_mode_mean_tokens"),
    (Mode::RootMean, "mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"),
    (Mode::WeightedMean, "weightedmean", "pooling_mode_weightedmean_tokens"),
    (Mode::Last, "lasttoken", "pooling_mode_lasttoken"),
];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mode {
    First,
    Max,
    Mean,
    RootMean,
    WeightedMean,
    Last,
}

#[derive(Deserialize)]
struct Module {
    path: String,
    #[serde(rename = "type")]
    class: String,
}

impl Module {
    fn kind(&self) -> &str {
        self.class.rsplit('.').next().unwrap_or_default()
    }

    /// Its file of settings, unless that would lie outside the model's folder.
    fn settings(&self) -> Option<String> {
        let is_inside =
            Path::new(&self.path).components().all(|part| matches!(part, Component::Normal(_)));
        (is_inside && !self.path.is_empty()).then(|| format!("{}/config.json", self.path))
    }
}

/// What an embedding model's files say of its embeddings.
#[derive(Clone, Debug)]
pub struct Pooling {
    modes: Vec<Mode>,
    is_normalized: bool,
    prefix: String,
}

impl Pooling {
    /// Reads `modules.json`, and the files that it names.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let (folder, refuse) =
            (folder.as_ref(), |reason: &str| Error::NoPooling { reason: reason.into() });
        let modules: Vec<Module> =
            optional_json(folder, MODULES)?.ok_or_else(|| refuse("it has no modules.json"))?;
        let kinds = Vec::from_iter(modules.iter().map(Module::kind));
        let (["Transformer", "Pooling"] | ["Transformer", "Pooling", "Normalize"]) = kinds[..]
        else {
            return Err(refuse(&format!(
                "only Pooling and Normalize may follow its Transformer, but it has {kinds:?}"
            )));
        };
        let file =
            modules[1].settings().ok_or_else(|| refuse("its Pooling has no folder of its own"))?;
        let pooling: Value = read_json(&folder.join(file))?;
        let modes = modes(&pooling).ok_or_else(|| refuse("its Pooling names no known mode"))?;

        let settings: Value = optional_json(folder, SETTINGS)?.unwrap_or_default();
        let prompt =
            settings["default_prompt_name"].as_str().map(|name| &settings["prompts"][name]);
        let prefix = prompt.and_then(Value::as_str).unwrap_or_default().to_owned();
        if !prefix.is_empty() && pooling["include_prompt"] == false {
            return Err(refuse("its Pooling leaves out the default prompt (`include_prompt`)"));
        }
        Ok(Self { modes, is_normalized: kinds.len() == 3, prefix })
    }

    /// The further files that [`open`](Self::open) reads, given the folder's `modules.json`.
    pub fn files(folder: &Path) -> Vec<String> {
        let Ok(Some(modules)) = optional_json::<Vec<Module>>(folder, MODULES) else {
            return Vec::new();
        };
        let poolings = modules.iter().filter(|module| module.kind() == "Pooling").take(1);
        poolings.filter_map(Module::settings).chain([SETTINGS.into()]).collect()
    }

    /// What goes before each text: the model's default prompt, if it has one.
    pub fn prefix(&self) -> &str {
        &self.prefix
    }

    /// The length of an embedding, for a model of this hidden size.
    pub fn dimensions(&self, hidden_size: usize) -> usize {
        self.modes.len() * hidden_size
    }

    /// The options of a request that reports the hidden states for a [`Pooler`].
    pub fn request(&self) -> RequestOptions {
        let positions = if self.modes == [Mode::Last] { Positions::Last } else { Positions::All };
        RequestOptions::new().with_max_tokens(0).with_hidden_states(positions)
    }

    /// Starts the embedding of one text.
    pub fn pooler(&self, hidden_size: usize) -> Pooler {
        let values = vec![0.0; self.dimensions(hidden_size)];
        Pooler {
            modes: self.modes.clone(),
            is_normalized: self.is_normalized,
            hidden_size,
            values,
            rows: 0,
        }
    }
}

fn modes(pooling: &Value) -> Option<Vec<Mode>> {
    let named =
        |name: &Value| MODES.iter().find(|(_, known, _)| name == known).map(|&(mode, ..)| mode);
    let modes: Vec<_> = match &pooling["pooling_mode"] {
        Value::Null => {
            MODES.iter().filter(|(.., key)| pooling[key] == true).map(|&(mode, ..)| mode).collect()
        }
        Value::Array(names) => names.iter().map(named).collect::<Option<_>>()?,
        name => vec![named(name)?],
    };
    (1..=MODES.len()).contains(&modes.len()).then_some(modes)
}

/// Pools a text's hidden states as they are reported, and keeps none of them.
#[derive(Clone, Debug)]
pub struct Pooler {
    modes: Vec<Mode>,
    is_normalized: bool,
    hidden_size: usize,
    values: Vec<f32>,
    rows: usize,
}

impl Pooler {
    /// Takes the next rows.
    pub fn add(&mut self, hidden_states: &[f32]) {
        for row in hidden_states.chunks(self.hidden_size) {
            self.rows += 1;
            for (mode, pooled) in self.modes.iter().zip(self.values.chunks_mut(self.hidden_size)) {
                let pool = |(pooled, &value): (&mut f32, &f32)| match mode {
                    Mode::Mean | Mode::RootMean => *pooled += value,
                    Mode::WeightedMean => *pooled += value * self.rows as f32,
                    _ if self.rows == 1 || *mode == Mode::Last => *pooled = value,
                    Mode::Max => *pooled = pooled.max(value),
                    _ => {}
                };
                pooled.iter_mut().zip(row).for_each(pool);
            }
        }
    }

    /// The embedding, cut to its first `dimensions` before it is normalized.
    pub fn finish(mut self, dimensions: Option<usize>) -> Vec<f32> {
        let rows = self.rows as f32;
        for (mode, pooled) in self.modes.iter().zip(self.values.chunks_mut(self.hidden_size)) {
            let divisor = match mode {
                Mode::Mean => rows,
                Mode::RootMean => rows.sqrt(),
                Mode::WeightedMean => rows * (rows + 1.0) / 2.0,
                _ => continue,
            };
            pooled.iter_mut().for_each(|value| *value /= divisor);
        }
        self.values.truncate(dimensions.unwrap_or(usize::MAX));
        if self.is_normalized {
            let length = self.values.iter().map(|value| value * value).sum::<f32>().sqrt();
            self.values.iter_mut().for_each(|value| *value /= length.max(1e-12));
        }
        self.values
    }
}
