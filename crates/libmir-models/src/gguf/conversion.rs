//! Gives back the settings and tensors that a file was converted from.

use std::path::Path;

use super::architectures::{Architecture, Name};
use super::change::Undoing;
use super::container::{Container, Entry};
use super::settings::Settings;
use super::{rope, split};
use crate::config::{Config, MAX_CONTEXT};
use crate::file::malformed;
use crate::weights::Tensors;
use crate::{Error, Result};

/// No head or expert of a layer takes less in a file. That keeps a description in proportion to its file.
const MIN_PART_BYTES: usize = 256;

pub(crate) struct Conversion {
    pub(crate) config: Config,
    pub(crate) tensors: Tensors,
    /// The ids of its tokenizer.
    pub(crate) tokens: Option<usize>,
}

impl Conversion {
    /// Reads the model whose first part is at `path`.
    pub(crate) fn undo(path: &Path) -> Result<Self> {
        let file = split::join(path)?;
        let architecture = Architecture::of(&file.metadata.values)?;
        let mut settings = Settings::new(&file, architecture.name)?;
        settings.set("model_type", architecture.model_type);
        settings.copy(architecture.keys)?;
        (architecture.settings)(&mut settings)?;
        check_counts(&file, &settings)?;

        let (layers, config) = (settings.layers, settings.into_config());
        let drafts = config.whole("num_nextn_predict_layers", 0, MAX_CONTEXT)?.unwrap_or(0);
        let mut tensors = Tensors::new();
        for (name, entry) in &file.tensors {
            let is_draft = |(layer, _)| (layers..layers + drafts).contains(&layer);
            if !rope::TENSORS.contains(&name.as_str()) && !in_layer(name).is_some_and(is_draft) {
                tensors.extend(originals(architecture, name, entry, &config)?);
            }
        }
        Ok(Self { config, tensors, tokens: file.metadata.used_tokens() })
    }
}

/// The tensors that a stored one was made of.
fn originals(
    architecture: &Architecture,
    name: &str,
    entry: &Entry,
    config: &Config,
) -> Result<Tensors> {
    let (prefix, found) = match in_layer(name) {
        Some((layer, name)) => (format!("model.layers.{layer}."), architecture.in_layer(name)),
        None => (String::new(), architecture.outside_layers(name)),
    };
    let (Name { original, second, changes, .. }, end) = found.ok_or_else(|| {
        let reason = format!("is not supported in the architecture {}", architecture.name);
        Error::Contradiction { name: name.into(), reason }
    })?;
    let tensor = Undoing::all(name, entry, changes, config)?;
    let named = |original| format!("{prefix}{original}{end}");
    Ok(match second {
        None => [(named(original), tensor)].into(),
        Some(second) => {
            [(named(original), tensor.entry(0)), (named(second), tensor.entry(1))].into()
        }
    })
}

/// The layer of a tensor, and its name there.
fn in_layer(name: &str) -> Option<(usize, &str)> {
    let (layer, name) = name.strip_prefix("blk.")?.split_once('.')?;
    Some((layer.parse().ok()?, name))
}

/// A family describes every layer, head and expert before it looks for a tensor.
fn check_counts(file: &Container, settings: &Settings) -> Result<()> {
    let (layers, heads) = (settings.layers, settings.heads);
    let experts = settings.size("expert_count")?.unwrap_or(0);
    let numbers = file.tensors.keys().filter_map(|name| Some(in_layer(name)?.0));
    if numbers.max() < Some(layers - 1) {
        return Err(settings.invalid("block_count", "the number of layers that are stored"));
    }
    let is_bank = |entry: &Entry| matches!(entry.shape[..], [count, _, _] if count == experts);
    if experts > 0 && !file.tensors.values().any(is_bank) {
        return Err(settings.invalid("expert_count", "the number of experts that a tensor stacks"));
    }
    if layers * (heads + experts) * MIN_PART_BYTES > file.bytes {
        let parts = format!("{layers} layers of {heads} heads and {experts} experts");
        return Err(malformed(&file.metadata.path, format!("it is too small for {parts}")));
    }
    Ok(())
}
