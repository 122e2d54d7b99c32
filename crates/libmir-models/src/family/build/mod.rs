//! Builds a `DecoderSpec` from a family's data and a model's settings.

mod attention;
mod delta;
mod feed_forward;
mod rotation;
mod sharing;
mod vision;

pub(crate) use self::vision::PROCESSOR_FILES;
use super::{Architecture, Factor, Softcap, Switch};
use crate::{
    DecoderSpec, LayerSpec, MatrixSpec, Mixer, NormSpec, ProjectionSpec, Result, VectorSpec,
};

// Limits lie far above any published model, and low enough that no product of sizes overflows.
const MAX_LAYERS: usize = 1 << 10;
const MAX_HIDDEN_SIZE: usize = 1 << 17;
const MAX_VOCABULARY: usize = 1 << 22;

/// The prefix of the decoder's tensors and the name of its head: alone, and then inside a
/// multimodal checkpoint in the layouts of transformers 4 and 5.
const LAYOUTS: [(&str, &str); 3] = [
    ("model", "lm_head.weight"),
    ("language_model.model", "language_model.lm_head.weight"),
    ("model.language_model", "lm_head.weight"),
];

/// One layer of a model.
struct Layer<'a> {
    model: &'a Architecture,
    is_stored: &'a dyn Fn(&str) -> bool,
    /// The prefix of the decoder's tensors.
    prefix: &'a str,
    index: usize,
    window: Option<usize>,
    hidden_size: usize,
}

impl Architecture {
    /// Describes the decoder. `is_stored` tells whether the checkpoint has a tensor.
    pub(crate) fn decoder(&self, is_stored: impl Fn(&str) -> bool) -> Result<DecoderSpec> {
        let vocabulary = self.config.required_size("vocab_size", MAX_VOCABULARY)?;
        let hidden_size = self.config.required_size("hidden_size", MAX_HIDDEN_SIZE)?;
        let (prefix, head) = LAYOUTS
            .into_iter()
            .find(|(prefix, _)| is_stored(&format!("{prefix}.layers.0.input_layernorm.weight")))
            .unwrap_or(LAYOUTS[usize::from(self.multimodal)]);
        let table = |name: &str| MatrixSpec::new(name.into(), [vocabulary, hidden_size]);
        let (mut embedding, mut head) =
            (table(&format!("{prefix}.embed_tokens.weight")), table(head));
        // A tied pair is stored under either name. Where both are stored, each is used.
        if self.tied && !is_stored(&head.name) {
            head = embedding.clone();
        } else if self.tied && !is_stored(&embedding.name) {
            embedding = head.clone();
        }
        let layers = (self.windows()?.into_iter().enumerate())
            .map(|(index, window)| {
                Layer { model: self, is_stored: &is_stored, prefix, index, window, hidden_size }
                    .spec()
            })
            .collect::<Result<Vec<_>>>()?;
        Ok(DecoderSpec {
            family: self.family.model_type.into(),
            vocabulary,
            hidden_size,
            max_context: self.max_context(&layers)?,
            embedding,
            embedding_scale: self.factor(self.family.scales.embedding)?.unwrap_or(1.0),
            layers,
            final_norm: self.norm(&format!("{prefix}.norm"), hidden_size)?,
            head,
            logit_scale: self.factor(self.family.scales.logits)?.unwrap_or(1.0),
            logit_softcap: self.logit_softcap()?,
        })
    }

    fn logit_softcap(&self) -> Result<Option<f32>> {
        match self.family.logit_softcap {
            Some(Softcap::TextOnly(_)) if self.multimodal => Ok(None),
            Some(Softcap::Always(key) | Softcap::TextOnly(key)) => self.config.positive(key),
            None => Ok(None),
        }
    }

    /// A factor, unless it is the usual one.
    fn factor(&self, factor: Factor) -> Result<Option<f32>> {
        Ok(match factor {
            Factor::Usual => None,
            Factor::Fixed(value) => Some(value),
            Factor::Setting(key, convert) => self.config.positive(key)?.map(convert),
        })
    }

    fn norm(&self, module: &str, len: usize) -> Result<NormSpec> {
        Ok(NormSpec {
            weight: VectorSpec::new(format!("{module}.weight"), len),
            epsilon: self.epsilon()?,
            offset: self.norm_offset,
        })
    }

    fn epsilon(&self) -> Result<f32> {
        self.config.required_positive("rms_norm_eps")
    }
}

impl Layer<'_> {
    fn spec(&self) -> Result<LayerSpec> {
        let (norms, scales) = (&self.model.family.norms, &self.model.family.scales);
        let norm = |module| self.norm(module);
        Ok(LayerSpec {
            attention_norm: norm(norms.attention)?,
            mixer: self.mixer()?,
            attention_output_norm: norms.attention_output.map(norm).transpose()?,
            feed_forward_norm: norm(norms.feed_forward)?,
            feed_forward: self.feed_forward()?,
            feed_forward_output_norm: norms.feed_forward_output.map(norm).transpose()?,
            branch_scale: self.model.factor(scales.branches)?.unwrap_or(1.0),
            residual_scale: scales.residual.map(|tensor| self.vector(tensor, 1)),
        })
    }

    fn mixer(&self) -> Result<Mixer> {
        match &self.model.family.delta {
            Some(delta) if self.follows(delta)? => self.delta(delta).map(Mixer::Delta),
            _ => self.attention().map(Mixer::Attention),
        }
    }

    fn projection(&self, module: &str, shape: [usize; 2], bias: Switch) -> Result<ProjectionSpec> {
        let weight = format!("{}.weight", self.name(module));
        Ok(ProjectionSpec::new(weight, shape, self.model.is_on(bias)?))
    }

    /// A norm as wide as the residual stream.
    fn norm(&self, module: &str) -> Result<NormSpec> {
        self.model.norm(&self.name(module), self.hidden_size)
    }

    fn vector(&self, tensor: &str, len: usize) -> VectorSpec {
        VectorSpec::new(self.name(tensor), len)
    }

    /// The full name of one of the layer's modules or tensors.
    fn name(&self, relative: &str) -> String {
        format!("{}.layers.{}.{relative}", self.prefix, self.index)
    }
}
