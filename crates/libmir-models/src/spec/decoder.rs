//! A decoder and its layers.

use super::feed_forward::FeedForwardSpec;
use super::mixer::{AttentionSpec, DeltaSpec, Mixer};
use super::tensors::{MatrixSpec, NormSpec, VectorSpec};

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

/// A branch that mixes tokens and then a feed-forward branch, each added to the residual stream.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LayerSpec {
    /// Normalizes the input of the mixer.
    pub attention_norm: NormSpec,
    /// Attention, or what takes its place.
    pub mixer: Mixer,
    /// Normalizes the output of the mixer, before it is added.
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

impl LayerSpec {
    /// Its mixer, if that is attention.
    pub fn attention(&self) -> Option<&AttentionSpec> {
        if let Mixer::Attention(attention) = &self.mixer { Some(attention) } else { None }
    }

    /// Its mixer, if that follows the delta rule.
    pub fn delta(&self) -> Option<&DeltaSpec> {
        if let Mixer::Delta(delta) = &self.mixer { Some(delta) } else { None }
    }
}
