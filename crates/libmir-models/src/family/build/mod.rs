//! Builds a `DecoderSpec` from a family's data and a model's settings.

mod attention;
mod delta;
mod draft_head;
mod feed_forward;
mod gated_tower;
mod latent;
mod layer_inputs;
mod plain_tower;
mod rotation;
mod sharing;
mod vision;

pub(crate) use self::draft_head::draft_head;
pub(crate) use self::vision::{PROCESSOR_FILES, tower};
use super::{Architecture, Every, Factor, Softcap, Switch};
use crate::{
    DecoderSpec, LayerSpec, MatrixSpec, Mixer, NormSpec, ProjectionSpec, Result, VectorSpec,
};

// Limits lie far above any published model, and low enough that no product of sizes overflows.
const MAX_LAYERS: usize = 1 << 10;
const MAX_HIDDEN_SIZE: usize = 1 << 17;
const MAX_VOCABULARY: usize = 1 << 22;

/// The prefix of the decoder's tensors and the name of its head: alone, and then inside a
/// multimodal checkpoint in the layouts of transformers 4 and 5. The last is that of a model which was
/// saved without its head, as embedding models are.
const LAYOUTS: [(&str, &str); 4] = [
    ("model.", "lm_head.weight"),
    ("language_model.model.", "language_model.lm_head.weight"),
    ("model.language_model.", "lm_head.weight"),
    ("", "lm_head.weight"),
];

/// One layer of a model.
struct Layer<'a> {
    model: &'a Architecture,
    is_stored: &'a dyn Fn(&str) -> bool,
    /// The prefix of the decoder's tensors.
    prefix: &'a str,
    index: usize,
    /// Its number among the tensors, if that is another.
    stored_index: Option<usize>,
    window: Option<usize>,
    hidden_size: usize,
}

impl Architecture {
    /// Describes the decoder. `is_stored` tells whether the checkpoint has a tensor.
    pub(super) fn decoder(&self, is_stored: impl Fn(&str) -> bool) -> Result<DecoderSpec> {
        let vocabulary = self.config.required_size("vocab_size", MAX_VOCABULARY)?;
        let hidden_size = self.config.required_size("hidden_size", MAX_HIDDEN_SIZE)?;
        let norms = &self.family.norms;
        let first_norm = norms.attention.or(norms.attention_output).unwrap_or_default();
        let (prefix, head) = LAYOUTS
            .into_iter()
            .find(|(prefix, _)| is_stored(&format!("{prefix}layers.0.{first_norm}.weight")))
            .unwrap_or(LAYOUTS[usize::from(self.multimodal)]);
        let table = |name: &str| MatrixSpec::new(name, [vocabulary, hidden_size]);
        let (mut embedding, mut head) =
            (table(&format!("{prefix}embed_tokens.weight")), table(head));
        // A tied pair is stored under either name. Where both are stored, each is used.
        let lacks_head = prefix.is_empty() && !self.tied && !is_stored(&head.name);
        if lacks_head || self.tied && !is_stored(&head.name) {
            head = embedding.clone();
        } else if self.tied && !is_stored(&embedding.name) {
            embedding = head.clone();
        }
        let layers = (self.windows()?.into_iter().enumerate())
            .map(|(index, window)| {
                Layer {
                    model: self,
                    is_stored: &is_stored,
                    prefix,
                    index,
                    stored_index: None,
                    window,
                    hidden_size,
                }
                .spec()
            })
            .collect::<Result<Vec<_>>>()?;
        let final_norm = self.norm(&format!("{prefix}norm"), hidden_size)?;
        let offset = if norms.plain_final { 0.0 } else { final_norm.offset };
        Ok(DecoderSpec {
            family: self.family.model_type.into(),
            vocabulary,
            hidden_size,
            max_context: self.max_context(&layers)?,
            embedding,
            embedding_scale: self.factor(self.family.scales.embedding, 1.0)?,
            embedding_norm: norms
                .embedding
                .then(|| NormSpec::weightless(hidden_size, final_norm.epsilon)),
            layer_inputs: self.layer_inputs(prefix, [vocabulary, hidden_size], layers.len())?,
            layers,
            draft_layers: self
                .config
                .whole("num_nextn_predict_layers", 0, MAX_LAYERS)?
                .unwrap_or(0),
            final_norm: NormSpec { offset, ..final_norm },
            head,
            lacks_head,
            logit_scale: self.factor(self.family.scales.logits, 1.0)?,
            logit_softcap: self.logit_softcap()?,
            drafting: None,
            part: None,
        })
    }

    fn logit_softcap(&self) -> Result<Option<f32>> {
        match self.family.logit_softcap {
            Some(Softcap::TextOnly(_)) if self.multimodal => Ok(None),
            Some(Softcap::Always(key) | Softcap::TextOnly(key)) => self.config.positive(key),
            None => Ok(None),
        }
    }

    fn factor(&self, factor: Factor, usual: f32) -> Result<f32> {
        Ok(match factor {
            Factor::Usual => usual,
            Factor::Fixed(value) => value,
            Factor::Times(key) => usual * self.config.positive(key)?.unwrap_or(1.0),
            Factor::Setting(key, convert) => self.config.positive(key)?.map_or(usual, convert),
        })
    }

    fn is_among(&self, every: Every, layer: usize) -> Result<bool> {
        let size = |key| self.config.required_size(key, MAX_LAYERS);
        Ok(match every {
            Every::Nth(key) => (layer + 1).is_multiple_of(size(key)?),
            Every::FromLast(n) => (size("num_hidden_layers")? - 1 - layer).is_multiple_of(n),
        })
    }

    pub(super) fn norm(&self, module: &str, size: usize) -> Result<NormSpec> {
        let plain = NormSpec::new(format!("{module}.weight"), size, self.epsilon()?);
        Ok(NormSpec { offset: self.norm_offset, ..plain })
    }

    fn epsilon(&self) -> Result<f32> {
        self.config.required_positive("rms_norm_eps")
    }
}

impl Layer<'_> {
    fn spec(&self) -> Result<LayerSpec> {
        let (norms, scales) = (&self.model.family.norms, &self.model.family.scales);
        let norm = |module| self.norm(module);
        let epsilon = self.model.config.required_positive(norms.output_epsilon)?;
        let output_norm = |module| norm(module).map(|norm| NormSpec { epsilon, ..norm });
        Ok(LayerSpec {
            attention_norm: norms.attention.map(norm).transpose()?,
            mixer: self.mixer()?,
            attention_output_norm: norms.attention_output.map(output_norm).transpose()?,
            feed_forward_norm: norms.feed_forward.map(norm).transpose()?,
            feed_forward: self.feed_forward()?,
            feed_forward_output_norm: norms.feed_forward_output.map(output_norm).transpose()?,
            branch_scale: self.model.factor(scales.branches, 1.0)?,
            input_branch: self.input_branch()?,
            residual_scale: scales.residual.map(|tensor| self.vector(tensor, 1)),
        })
    }

    fn mixer(&self) -> Result<Mixer> {
        match &self.model.family.delta {
            Some(delta) if self.follows(delta)? => self.delta(delta).map(Mixer::Delta),
            _ if self.model.family.is_latent => self.latent().map(Mixer::Latent),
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
        format!("{}layers.{}.{relative}", self.prefix, self.stored_index.unwrap_or(self.index))
    }
}

/// Without a match, the first choice serves random weights and the names in errors.
fn stored_or_first<T: Copy>(choices: &[T], is_stored: impl Fn(T) -> bool) -> T {
    choices.iter().copied().find(|&choice| is_stored(choice)).unwrap_or(choices[0])
}
