//! The branch of a layer through which tokens learn of earlier ones.

pub use mircuda_types::DeltaShape;

use super::latent::LatentSpec;
use super::tensors::{NormSpec, ProjectionSpec, VectorSpec};
use crate::RopeSpec;

/// How a layer mixes tokens.
#[derive(Clone, Debug, PartialEq)]
#[allow(clippy::large_enum_variant, reason = "a model has one for each layer")]
pub enum Mixer {
    /// It keeps keys and values for each token.
    Attention(AttentionSpec),
    /// It keeps a latent for each token.
    Latent(LatentSpec),
    /// It keeps one state for each sequence.
    Delta(DeltaSpec),
}

/// What a layer keeps of each token, as heads of keys and as many of values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct KvShape {
    /// Heads of keys, and of values.
    pub heads: usize,
    /// Elements in one head.
    pub head_size: usize,
    /// How many positions a query sees. `None` is all of them.
    pub window: Option<usize>,
    /// The earlier layer that keeps them in its place.
    pub shares: Option<usize>,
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
    /// Gives a gate for each element of the heads' output, whose sigmoid multiplies it.
    pub gate: Option<ProjectionSpec>,
    /// Maps the heads back to the residual stream.
    pub output: ProjectionSpec,
    /// Normalizes each query head before RoPE, or all together if it is as long as they are.
    pub query_norm: Option<NormSpec>,
    /// The same for keys.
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

/// Gated DeltaNet: linear attention whose state decays, and is corrected by the delta rule.
///
/// Queries `q`, keys `k` and values `v` are convolved over time and pass through SiLU. Then each head of
/// `k` is scaled to length 1, and of `q` to `1 / sqrt(key_size)`. For each token, a value head's state `S`
/// of `[key_size, value_size]` and its output are
///
/// ```text
/// S *= exp(-exp(log_rate) * softplus(step + step_bias))
/// S += k * transpose(sigmoid(strength) * (v - transpose(S) * k))
/// output = norm(transpose(S) * q) * silu(gate)
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct DeltaSpec {
    /// Its heads.
    pub shape: DeltaShape,
    /// Gives the queries.
    pub query: ProjectionSpec,
    /// Gives the keys.
    pub key: ProjectionSpec,
    /// Gives the values.
    pub value: ProjectionSpec,
    /// Gives a gate for each element of the values.
    pub gate: ProjectionSpec,
    /// Gives a strength for each value head.
    pub strength: ProjectionSpec,
    /// Gives a step for each value head.
    pub step: ProjectionSpec,
    /// For each channel of the queries, keys and values in turn, up to four taps. The last weighs the
    /// token itself, and tokens before a sequence's start are zero.
    pub convolution: VectorSpec,
    /// One for each value head.
    pub log_rates: VectorSpec,
    /// One for each value head.
    pub step_biases: VectorSpec,
    /// Normalizes each head's output.
    pub norm: NormSpec,
    /// Maps the heads back to the residual stream.
    pub output: ProjectionSpec,
}

impl Mixer {
    /// The projections of its input, in the order in which kernels take their results.
    pub fn inputs(&self) -> Vec<&ProjectionSpec> {
        match self {
            Self::Attention(AttentionSpec { query, key, value, gate, shares, .. }) => {
                let own = [key, value].into_iter().filter(|_| shares.is_none());
                [query].into_iter().chain(own).chain(gate).collect()
            }
            Self::Latent(LatentSpec { query, latent, .. }) => vec![query, latent],
            Self::Delta(DeltaSpec { query, key, value, gate, strength, step, .. }) => {
                vec![query, key, value, gate, strength, step]
            }
        }
    }

    /// The projection back to the residual stream.
    pub fn output(&self) -> &ProjectionSpec {
        match self {
            Self::Attention(AttentionSpec { output, .. })
            | Self::Latent(LatentSpec { output, .. })
            | Self::Delta(DeltaSpec { output, .. }) => output,
        }
    }

    /// What it keeps of each token, unless it has a state.
    pub fn kv(&self) -> Option<KvShape> {
        match *self {
            Self::Attention(AttentionSpec {
                kv_heads: heads, head_size, window, shares, ..
            }) => Some(KvShape { heads, head_size, window, shares }),
            Self::Latent(LatentSpec { shape, .. }) => {
                Some(KvShape { heads: 1, head_size: shape.half_size(), window: None, shares: None })
            }
            Self::Delta(_) => None,
        }
    }

    /// How it turns queries and keys, unless it has a state.
    pub fn rope(&self) -> Option<&RopeSpec> {
        match self {
            Self::Attention(AttentionSpec { rope, .. }) | Self::Latent(LatentSpec { rope, .. }) => {
                Some(rope)
            }
            Self::Delta(_) => None,
        }
    }
}

impl AttentionSpec {
    /// Attention to all earlier tokens, with as many heads as its projections give, whose scores are
    /// divided by the root of `head_size`. Set its fields for anything else.
    pub fn new(
        [query, key, value, output]: [ProjectionSpec; 4],
        head_size: usize,
        rope: RopeSpec,
    ) -> Self {
        let heads = |projection: &ProjectionSpec| projection.output_features() / head_size.max(1);
        Self {
            query_heads: heads(&query),
            kv_heads: heads(&key),
            head_size,
            query,
            shares: None,
            key,
            value,
            gate: None,
            output,
            query_norm: None,
            key_norm: None,
            value_norm_epsilon: None,
            rope,
            scale: (head_size as f32).sqrt().recip(),
            window: None,
            two_way_spans: true,
            sinks: None,
        }
    }
}

impl DeltaSpec {
    /// The tokens that the convolution reaches over.
    pub fn taps(&self) -> usize {
        self.convolution.len / self.shape.channels()
    }
}
