//! What the drafters have in common.

use serde_json::Value;

use crate::family::Architecture;
use crate::{
    Config, DecoderSpec, DraftingSpec, Error, MatrixSpec, ModelFiles, ProjectionSpec, Result,
    TokenTable,
};

/// The `speculators` package nests the layers' settings in this section.
pub(super) const LAYER_SECTION: &str = "transformer_layer_config";
pub(super) const MAX_SIZE: usize = 1 << 22;

/// A drafter's layers, described as if they were a model of their own.
pub(super) struct Stack<'a> {
    pub(super) model: Architecture,
    pub(super) spec: DecoderSpec,
    pub(super) target: &'a DecoderSpec,
}

impl<'a> Stack<'a> {
    pub(super) fn new(files: &ModelFiles, layers: Config, target: &'a DecoderSpec) -> Result<Self> {
        let layers = layers.with("architectures", Value::Null).with("is_causal", Value::Null);
        let model = Architecture::select(layers)?;
        let spec = model.decoder(|name| files.has(name))?;
        if spec.layers.iter().any(|layer| layer.attention().is_none())
            || spec.layer_inputs.is_some()
        {
            return Err(model
                .config
                .unsupported("model_type", "a drafter's layers must have plain attention"));
        }
        Ok(Self { model, spec, target })
    }

    /// The projection `fc` of the streams after so many of the target's layers, which the setting `key` names.
    pub(super) fn fusion(&self, taps: &[usize], key: &str) -> Result<ProjectionSpec> {
        let layers = self.target.layers.len();
        if taps.is_empty() || taps.len() > layers.max(3) || taps.iter().any(|&tap| tap > layers) {
            return Err(mismatch(format!(
                "by `{key}` it reads after layers {taps:?}, of {layers}"
            )));
        }
        let shape = [self.spec.hidden_size, taps.len() * self.target.hidden_size];
        Ok(ProjectionSpec::new("fc.weight", shape, false))
    }

    /// Takes the embedding and the head that are stored, and else the target's.
    pub(super) fn finish(
        self,
        family: &str,
        files: &ModelFiles,
        mut drafting: DraftingSpec,
    ) -> Result<DecoderSpec> {
        let (Self { spec, target, .. }, config) = (self, files.config());
        let (vocabulary, width) = (target.vocabulary, spec.hidden_size);
        let rows = config.size("draft_vocab_size", vocabulary)?.unwrap_or(vocabulary);
        let own = |name, rows| MatrixSpec::new(name, [rows, width]);
        let (embedding, head) =
            (own("embed_tokens.weight", vocabulary), own("lm_head.weight", rows));
        drafting.borrows_embedding = !files.has(&embedding.name);
        drafting.borrows_head = rows == vocabulary && !files.has(&head.name);
        drafting.head_tokens = (rows < vocabulary).then(|| TokenTable {
            name: "d2t".into(),
            len: rows,
            is_relative: true,
        });
        if drafting.borrows_embedding || drafting.borrows_head {
            check_width(width, target)?;
        }
        Ok(DecoderSpec {
            family: family.into(),
            vocabulary,
            embedding: if drafting.borrows_embedding {
                target.embedding.clone()
            } else {
                embedding
            },
            head: if drafting.borrows_head { target.head.clone() } else { head },
            lacks_head: false,
            drafting: Some(drafting),
            ..spec
        })
    }
}

/// The settings of a section, over those around it.
pub(super) fn flattened(config: &Config, section: &str) -> Result<Config> {
    Ok(config.section(section)?.unwrap_or_default().with_defaults(config.clone().into()))
}

pub(super) fn check_width(width: usize, target: &DecoderSpec) -> Result<()> {
    match target.hidden_size {
        hidden if hidden == width => Ok(()),
        hidden => Err(mismatch(format!("it is made for a hidden size of {width}, not {hidden}"))),
    }
}

pub(super) fn mismatch(reason: String) -> Error {
    Error::DrafterMismatch { reason }
}
