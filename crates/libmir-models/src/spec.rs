//! What a decoder computes, as plain data.

use crate::RopeSpec;

/// A decoder-only transformer: embedding, layers, final norm and output head.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct DecoderSpec {
    /// The checkpoint's `model_type`, for display only.
    pub family: String,
    /// Rows of the embedding and of the head. A tokenizer may have fewer tokens.
    pub vocabulary: usize,
    /// Width of the residual stream.
    pub hidden_size: usize,
    /// The longest sequence that the model is meant for, in tokens.
    pub max_context: usize,
    /// One row for each token.
    pub embedding: MatrixSpec,
    /// Multiplies an embedding row. It is not rounded to the stored type.
    pub embedding_scale: f32,
    /// The layers, in order.
    pub layers: Vec<LayerSpec>,
    /// Normalizes the last layer's output.
    pub final_norm: NormSpec,
    /// Turns hidden states into logits. Equals `embedding` when the two are tied.
    pub head: MatrixSpec,
    /// With a cap `c`, a logit `x` becomes `c * tanh(x / c)`.
    pub logit_softcap: Option<f32>,
}

/// An attention branch and then a feed-forward branch, each added to the residual stream.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LayerSpec {
    /// Normalizes the input of attention.
    pub attention_norm: NormSpec,
    /// The attention branch.
    pub attention: AttentionSpec,
    /// Normalizes the output of attention, before it is added.
    pub attention_output_norm: Option<NormSpec>,
    /// Normalizes the input of the feed-forward branch.
    pub feed_forward_norm: NormSpec,
    /// The feed-forward branch.
    pub feed_forward: FeedForwardSpec,
    /// Normalizes the output of the feed-forward branch, before it is added.
    pub feed_forward_output_norm: Option<NormSpec>,
}

/// Causal grouped-query attention.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct AttentionSpec {
    /// A multiple of `kv_heads`. Neighbouring query heads share a KV head.
    pub query_heads: usize,
    /// Heads of keys, and of values.
    pub kv_heads: usize,
    /// Elements in one head.
    pub head_size: usize,
    /// Gives `query_heads * head_size` features.
    pub query: ProjectionSpec,
    /// Gives `kv_heads * head_size` features.
    pub key: ProjectionSpec,
    /// Gives `kv_heads * head_size` features.
    pub value: ProjectionSpec,
    /// Maps the heads back to the residual stream.
    pub output: ProjectionSpec,
    /// Normalizes each query head, before RoPE.
    pub query_norm: Option<NormSpec>,
    /// Normalizes each key head, before RoPE.
    pub key_norm: Option<NormSpec>,
    /// Rotates queries and keys by their position.
    pub rope: RopeSpec,
    /// Multiplies the scores, before the softmax.
    pub scale: f32,
    /// How many positions a query sees, its own included. `None` is all of them.
    pub window: Option<usize>,
    /// For each query head, an unscaled score that joins the softmax without a value.
    pub sinks: Option<VectorSpec>,
}

/// The feed-forward branch of a layer.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum FeedForwardSpec {
    /// Every token passes through the same MLP.
    Dense(MlpSpec),
}

/// A gated MLP: `down(activation(gate(x)) * up(x))`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct MlpSpec {
    /// Feeds the activation.
    pub gate: ProjectionSpec,
    /// Multiplies the activation's result.
    pub up: ProjectionSpec,
    /// Maps the product back to the residual stream.
    pub down: ProjectionSpec,
    /// The gate's activation.
    pub activation: Activation,
}

/// The function applied to an MLP's gate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activation {
    /// `x * sigmoid(x)`.
    Silu,
    /// GELU in its tanh approximation.
    GeluTanh,
}

/// A linear layer: `weight * x + bias`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ProjectionSpec {
    /// One row for each output feature.
    pub weight: MatrixSpec,
    /// One element for each output feature.
    pub bias: Option<VectorSpec>,
}

/// RMSNorm: `x / sqrt(mean(x * x) + epsilon) * (offset + weight)`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct NormSpec {
    /// The stored weights.
    pub weight: VectorSpec,
    /// Added to the mean square.
    pub epsilon: f32,
    /// Added to each stored weight, by [`norm_weights`](crate::Checkpoint::norm_weights).
    pub offset: f32,
}

/// Names a two-dimensional tensor.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MatrixSpec {
    /// The name in the checkpoint.
    pub name: String,
    /// Output features.
    pub rows: usize,
    /// Input features.
    pub columns: usize,
}

/// Names a one-dimensional tensor.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct VectorSpec {
    /// The name in the checkpoint.
    pub name: String,
    /// Elements.
    pub len: usize,
}

impl DecoderSpec {
    /// Whether the embedding also serves as the head.
    pub fn has_tied_head(&self) -> bool {
        self.head == self.embedding
    }

    /// Every matrix in the order of use. A tied head appears once, as the embedding.
    pub fn matrices(&self) -> impl Iterator<Item = &MatrixSpec> {
        let projections = self.layers.iter().flat_map(LayerSpec::projections);
        std::iter::once(&self.embedding)
            .chain(projections.map(|projection| &projection.weight))
            .chain((!self.has_tied_head()).then_some(&self.head))
    }

    /// Every norm.
    pub fn norms(&self) -> impl Iterator<Item = &NormSpec> {
        self.layers.iter().flat_map(LayerSpec::norms).chain([&self.final_norm])
    }

    /// Every vector: biases, sinks and the weights of norms.
    pub fn vectors(&self) -> impl Iterator<Item = &VectorSpec> {
        let projections = self.layers.iter().flat_map(LayerSpec::projections);
        let biases = projections.filter_map(|projection| projection.bias.as_ref());
        let sinks = self.layers.iter().filter_map(|layer| layer.attention.sinks.as_ref());
        biases.chain(sinks).chain(self.norms().map(|norm| &norm.weight))
    }

    /// The elements of all matrices and vectors. A tied head counts once.
    pub fn parameter_count(&self) -> u64 {
        let vectors = self.vectors().map(|vector| vector.len as u64);
        self.matrices().map(MatrixSpec::elements).chain(vectors).sum()
    }
}

impl LayerSpec {
    /// The layer's projections, in the order of use.
    pub fn projections(&self) -> impl Iterator<Item = &ProjectionSpec> {
        let AttentionSpec { query, key, value, output, .. } = &self.attention;
        let FeedForwardSpec::Dense(MlpSpec { gate, up, down, .. }) = &self.feed_forward;
        [query, key, value, output, gate, up, down].into_iter()
    }

    /// The layer's norms, in the order of use.
    pub fn norms(&self) -> impl Iterator<Item = &NormSpec> {
        [
            Some(&self.attention_norm),
            self.attention.query_norm.as_ref(),
            self.attention.key_norm.as_ref(),
            self.attention_output_norm.as_ref(),
            Some(&self.feed_forward_norm),
            self.feed_forward_output_norm.as_ref(),
        ]
        .into_iter()
        .flatten()
    }
}

impl MatrixSpec {
    /// `rows * columns`.
    pub fn elements(&self) -> u64 {
        self.rows as u64 * self.columns as u64
    }
}
