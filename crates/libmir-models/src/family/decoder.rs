//! Builds a `DecoderSpec` from a family's data and a model's settings.

use super::{Architecture, SlidingLayers, Switch};
use crate::{
    Activation, AttentionSpec, DecoderSpec, Error, FeedForwardSpec, LayerSpec, MatrixSpec, MlpSpec,
    NormSpec, ProjectionSpec, Result, RopeScaling, VectorSpec,
    config::{MAIN_FILE, MAX_CONTEXT, read_rope},
};

// Far above any published model, and low enough that no product of sizes overflows.
const MAX_LAYERS: usize = 1 << 10;
const MAX_HEADS: usize = 1 << 10;
const MAX_HEAD_SIZE: usize = 1 << 12;
const MAX_HIDDEN_SIZE: usize = 1 << 17;
const MAX_MLP_WIDTH: usize = 1 << 20;
const MAX_VOCABULARY: usize = 1 << 22;

const FULL: &str = "full_attention";
const SLIDING: &str = "sliding_attention";

/// The prefix of the decoder's tensors and the name of its head: alone, and then inside a
/// multimodal checkpoint in the layouts of transformers 4 and 5.
const LAYOUTS: [(&str, &str); 3] = [
    ("model", "lm_head.weight"),
    ("language_model.model", "language_model.lm_head.weight"),
    ("model.language_model", "lm_head.weight"),
];

impl Architecture {
    /// Describes the decoder. `is_stored` tells whether the checkpoint has a tensor.
    pub(crate) fn decoder(&self, is_stored: impl Fn(&str) -> bool) -> Result<DecoderSpec> {
        let vocabulary = self.config.required_size("vocab_size", MAX_VOCABULARY)?;
        let hidden_size = self.hidden_size()?;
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
            .map(|(index, window)| self.layer(&format!("{prefix}.layers.{index}"), window))
            .collect::<Result<Vec<_>>>()?;
        Ok(DecoderSpec {
            family: self.family.model_type.into(),
            vocabulary,
            hidden_size,
            max_context: self.max_context(&layers)?,
            embedding,
            embedding_scale: if self.family.scales_embedding {
                (hidden_size as f32).sqrt()
            } else {
                1.0
            },
            layers,
            final_norm: self.norm(prefix, "norm", hidden_size)?,
            head,
            logit_scale: 1.0,
            // The multimodal class of transformers leaves its decoder's cap out.
            logit_softcap: self.optional(self.family.logit_softcap.filter(|_| !self.multimodal))?,
        })
    }

    /// YaRN is turned on by editing a config, whose stated context then stays the original one.
    fn max_context(&self, layers: &[LayerSpec]) -> Result<usize> {
        let stated = self.config.required_size("max_position_embeddings", MAX_CONTEXT)?;
        let stretched = layers.iter().map(|layer| match layer.attention.rope.scaling {
            RopeScaling::Yarn { factor, original_context, .. } => {
                (f64::from(factor) * original_context as f64) as usize
            }
            _ => 0,
        });
        Ok(stretched.fold(stated, usize::max).min(MAX_CONTEXT))
    }

    /// The window of each layer.
    fn windows(&self) -> Result<Vec<Option<usize>>> {
        let config = &self.config;
        let count = config.required_size("num_hidden_layers", MAX_LAYERS)?;
        let types = config.texts("layer_types")?;
        if types.iter().flatten().any(|name| ![FULL, SLIDING].contains(name)) {
            return Err(config.unsupported("layer_types", format!("layers: {FULL}, {SLIDING}")));
        }
        let (window, rule) = match self.family.sliding {
            Some((switch, rule)) if self.is_on(switch)? => {
                (config.size("sliding_window", MAX_CONTEXT)?, rule)
            }
            _ => return Ok(vec![None; count]),
        };
        let slides = |index: usize| match (&types, rule) {
            (Some(types), _) if types.len() == count => Ok(types[index] == SLIDING),
            (Some(_), _) => Err(config.invalid("layer_types", format!("a list of {count} layers"))),
            (None, SlidingLayers::All) => Ok(window.is_some()),
            (None, SlidingLayers::From(key)) => {
                Ok(window.is_some() && index >= config.whole(key, 0, MAX_LAYERS)?.unwrap_or(0))
            }
            (None, SlidingLayers::ExceptEvery(key)) => {
                Ok(!(index + 1).is_multiple_of(config.required_size(key, MAX_LAYERS)?))
            }
        };
        let required_window = || config.required_size("sliding_window", MAX_CONTEXT);
        (0..count).map(|index| slides(index)?.then(required_window).transpose()).collect()
    }

    fn layer(&self, layer: &str, window: Option<usize>) -> Result<LayerSpec> {
        let hidden_size = self.hidden_size()?;
        let norm = |module| self.norm(layer, module, hidden_size);
        let norms = &self.family.norms;
        Ok(LayerSpec {
            attention_norm: norm(norms.attention)?,
            attention: self.attention(layer, window)?,
            attention_output_norm: norms.attention_output.map(norm).transpose()?,
            feed_forward_norm: norm(norms.feed_forward)?,
            feed_forward: FeedForwardSpec::Dense(self.mlp(layer)?),
            feed_forward_output_norm: norms.feed_forward_output.map(norm).transpose()?,
            branch_scale: 1.0,
            residual_scale: None,
        })
    }

    fn attention(&self, layer: &str, window: Option<usize>) -> Result<AttentionSpec> {
        let (family, hidden_size) = (self.family, self.hidden_size()?);
        let (query_heads, kv_heads, head_size) = self.heads()?;
        let input = |module, heads: usize| {
            let shape = [heads * head_size, hidden_size];
            self.projection(layer, module, shape, family.query_key_value_bias)
        };
        let output_shape = [hidden_size, query_heads * head_size];
        let head_norm = |module| self.norm(layer, module, head_size);
        let (layer_type, local_theta) =
            if window.is_some() { (SLIDING, family.local_theta) } else { (FULL, None) };
        Ok(AttentionSpec {
            query_heads,
            kv_heads,
            head_size,
            query: input("self_attn.q_proj", query_heads)?,
            key: input("self_attn.k_proj", kv_heads)?,
            value: input("self_attn.v_proj", kv_heads)?,
            output: self.projection(layer, "self_attn.o_proj", output_shape, family.output_bias)?,
            query_norm: family.norms.query.map(head_norm).transpose()?,
            key_norm: family.norms.key.map(head_norm).transpose()?,
            value_norm_epsilon: None,
            rope: read_rope(&self.config, layer_type, local_theta, head_size)?,
            scale: self.optional(family.score_divisor)?.unwrap_or(head_size as f32).sqrt().recip(),
            window,
            sinks: None,
        })
    }

    /// Query heads, KV heads and the head size.
    fn heads(&self) -> Result<(usize, usize, usize)> {
        let config = &self.config;
        let query_heads = config.required_size("num_attention_heads", MAX_HEADS)?;
        let kv_heads = config.size("num_key_value_heads", MAX_HEADS)?.unwrap_or(query_heads);
        if !query_heads.is_multiple_of(kv_heads) {
            let expected = format!("a divisor of `num_attention_heads`, {query_heads}");
            return Err(config.invalid("num_key_value_heads", expected));
        }
        let head_size =
            config.size("head_dim", MAX_HEAD_SIZE)?.unwrap_or(self.hidden_size()? / query_heads);
        if !(2..=MAX_HEAD_SIZE).contains(&head_size) || !head_size.is_multiple_of(2) {
            return Err(Error::InvalidSetting {
                file: MAIN_FILE,
                key: "head_dim".into(),
                expected: format!("an even number from 2 to {MAX_HEAD_SIZE}"),
                actual: head_size.to_string(),
            });
        }
        Ok((query_heads, kv_heads, head_size))
    }

    fn mlp(&self, layer: &str) -> Result<MlpSpec> {
        let hidden_size = self.hidden_size()?;
        let width = self.config.required_size("intermediate_size", MAX_MLP_WIDTH)?;
        let projection =
            |module, shape| self.projection(layer, module, shape, self.family.mlp_bias);
        let key = self.family.activation;
        Ok(MlpSpec {
            gate: projection("mlp.gate_proj", [width, hidden_size])?,
            up: projection("mlp.up_proj", [width, hidden_size])?,
            down: projection("mlp.down_proj", [hidden_size, width])?,
            activation: match self.config.text(key)? {
                Some("silu" | "swish") => Activation::Silu,
                Some("gelu_pytorch_tanh" | "gelu_new" | "gelu_fast") => Activation::GeluTanh,
                _ => {
                    return Err(self
                        .config
                        .unsupported(key, "activations: silu, gelu_pytorch_tanh"));
                }
            },
        })
    }

    fn projection(
        &self,
        layer: &str,
        module: &str,
        [rows, columns]: [usize; 2],
        bias: Switch,
    ) -> Result<ProjectionSpec> {
        let bias_spec = VectorSpec::new(format!("{layer}.{module}.bias"), rows);
        Ok(ProjectionSpec {
            weight: MatrixSpec::new(format!("{layer}.{module}.weight"), [rows, columns]),
            bias: self.is_on(bias)?.then_some(bias_spec),
        })
    }

    fn norm(&self, parent: &str, module: &str, len: usize) -> Result<NormSpec> {
        Ok(NormSpec {
            weight: VectorSpec::new(format!("{parent}.{module}.weight"), len),
            epsilon: self.config.required_positive("rms_norm_eps")?,
            offset: self.family.norms.offset,
        })
    }

    fn hidden_size(&self) -> Result<usize> {
        self.config.required_size("hidden_size", MAX_HIDDEN_SIZE)
    }

    /// The value of a setting that only some families have.
    fn optional(&self, key: Option<&str>) -> Result<Option<f32>> {
        key.map_or(Ok(None), |key| self.config.positive(key))
    }
}
