//! What a decoder computes, as plain data.

mod bank;
mod feed_forward;
mod parts;
mod vision;

pub use self::feed_forward::{
    Activation, DenseBesideSpec, FeedForwardSpec, MlpSpec, RoutedSpec, RouterSpec, Weighting,
};
pub use self::vision::{ImageTokens, StandardizationSpec, VisionSpec};
pub(crate) use self::{
    bank::{BankSlice, Outputs, without_index},
    parts::Role,
};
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
    /// Multiplies the logits, before any cap.
    pub logit_scale: f32,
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
    /// Multiplies each branch's output, before it is added. It is 1 where there are output norms.
    pub branch_scale: f32,
    /// One element, which multiplies the residual stream at the layer's end. Only a layer with a
    /// `feed_forward_output_norm` has it.
    pub residual_scale: Option<VectorSpec>,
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
    /// The earlier layer whose keys and values it reads, if it has none of its own. All that describes
    /// them here is then that layer's, and is not computed again.
    pub shares: Option<usize>,
    /// Gives `kv_heads * head_size` features.
    pub key: ProjectionSpec,
    /// Gives `kv_heads * head_size` features. It may equal `key`.
    pub value: ProjectionSpec,
    /// Maps the heads back to the residual stream.
    pub output: ProjectionSpec,
    /// Normalizes each query head, before RoPE.
    pub query_norm: Option<NormSpec>,
    /// Normalizes each key head, before RoPE.
    pub key_norm: Option<NormSpec>,
    /// The epsilon of an RMSNorm without weights on each value head.
    pub value_norm_epsilon: Option<f32>,
    /// Rotates queries and keys by their position.
    pub rope: RopeSpec,
    /// Multiplies the scores, before the softmax.
    pub scale: f32,
    /// How many positions a query sees, its own included. `None` is all of them.
    pub window: Option<usize>,
    /// Whether the rows of a two-way span see its later rows here. The window only limits the past.
    pub two_way_spans: bool,
    /// For each query head, an unscaled score that joins the softmax without a value.
    pub sinks: Option<VectorSpec>,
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

/// Names a two-dimensional tensor, or one expert's part of a tensor that stacks them all.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MatrixSpec {
    /// The name in the checkpoint. That of a part goes on with its index, as in `[3, 0::2]`.
    pub name: String,
    /// Output features.
    pub rows: usize,
    /// Input features.
    pub columns: usize,
    pub(crate) slice: Option<BankSlice>,
}

/// Names a one-dimensional tensor, or one expert's part of a tensor that stacks them all.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct VectorSpec {
    /// The name in the checkpoint. That of a part goes on with its index, as in `[3, 0::2]`.
    pub name: String,
    /// Elements.
    pub len: usize,
    pub(crate) slice: Option<BankSlice>,
}

impl ProjectionSpec {
    /// A projection whose bias, if it has one, is named after its weight.
    pub(crate) fn new(weight: String, shape: [usize; 2], has_bias: bool) -> Self {
        let bias = has_bias.then(|| VectorSpec::new(sibling_name(&weight, "bias"), shape[0]));
        Self { weight: MatrixSpec::new(weight, shape), bias }
    }
}

impl MatrixSpec {
    /// A matrix that is stored by itself.
    pub(crate) fn new(name: String, [rows, columns]: [usize; 2]) -> Self {
        Self { name, rows, columns, slice: None }
    }

    /// `rows * columns`.
    pub fn elements(&self) -> u64 {
        self.rows as u64 * self.columns as u64
    }
}

impl VectorSpec {
    /// A vector that is stored by itself.
    pub(crate) fn new(name: String, len: usize) -> Self {
        Self { name, len, slice: None }
    }
}

/// The name of a tensor that belongs with `weight`. A module `m` has `m.weight`, `m.bias` and
/// `m.weight_scale`, while a bare parameter `p` has `p`, `p_bias` and `p_scale`.
pub(crate) fn sibling_name(weight: &str, part: &str) -> String {
    match (weight.strip_suffix(".weight"), part.strip_prefix("weight")) {
        (Some(module), _) => format!("{module}.{part}"),
        (None, Some(suffix)) => format!("{weight}{suffix}"),
        (None, None) => format!("{weight}_{part}"),
    }
}
