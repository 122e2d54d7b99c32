//! A decoder and its layers.

use super::drafting::{BlockSpec, ChainSpec, DraftingSpec};
use super::feed_forward::FeedForwardSpec;
use super::latent::LatentSpec;
use super::layer_inputs::{InputBranchSpec, LayerInputsSpec};
use super::mixer::{AttentionSpec, DeltaSpec, Mixer};
use super::rank::PartSpec;
use super::tensors::{MatrixSpec, NormSpec, VectorSpec};

/// A decoder-only transformer: embedding, layers, final norm and output head.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct DecoderSpec {
    /// The checkpoint's `model_type`, for display only.
    pub family: String,
    /// Rows of the embedding and of the head, over all ranks. A tokenizer may have fewer tokens.
    pub vocabulary: usize,
    /// Width of the residual stream.
    pub hidden_size: usize,
    /// The longest sequence that the model is meant for, in tokens.
    pub max_context: usize,
    /// One row for each token.
    pub embedding: MatrixSpec,
    /// Multiplies an embedding row. It is not rounded to the stored type.
    pub embedding_scale: f32,
    /// Normalizes that product.
    pub embedding_norm: Option<NormSpec>,
    /// Makes an input of its own for each layer, all of which then have an `input_branch`.
    pub layer_inputs: Option<LayerInputsSpec>,
    /// The layers, in order.
    pub layers: Vec<LayerSpec>,
    /// How many more are stored after them, to guess further tokens. They are no part of it.
    pub draft_layers: usize,
    /// Normalizes the last layer's output.
    pub final_norm: NormSpec,
    /// Turns hidden states into logits. Equals `embedding` when the two are tied.
    pub head: MatrixSpec,
    /// Whether the checkpoint has no head, so that `head` only stands in and no token can be chosen.
    pub lacks_head: bool,
    /// Multiplies the logits, before any cap.
    pub logit_scale: f32,
    /// With a cap `c`, a logit `x` becomes `c * tanh(x / c)`.
    pub logit_softcap: Option<f32>,
    pub(crate) drafting: Option<DraftingSpec>,
    pub(crate) part: Option<PartSpec>,
}

/// A branch that mixes tokens and then a feed-forward branch, each added to the residual stream.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LayerSpec {
    /// Normalizes the input of the mixer.
    pub attention_norm: Option<NormSpec>,
    /// Attention, or what takes its place.
    pub mixer: Mixer,
    /// Normalizes the output of the mixer, before it is added.
    pub attention_output_norm: Option<NormSpec>,
    /// Normalizes the input of the feed-forward branch.
    pub feed_forward_norm: Option<NormSpec>,
    /// The feed-forward branch.
    pub feed_forward: FeedForwardSpec,
    /// Normalizes the output of the feed-forward branch, before it is added.
    pub feed_forward_output_norm: Option<NormSpec>,
    /// Multiplies each branch's output, before it is added. It is 1 where there are output norms.
    pub branch_scale: f32,
    /// A third branch, which brings in the layer's own input.
    pub input_branch: Option<InputBranchSpec>,
    /// One element, which multiplies the residual stream at the layer's end. Only a layer with a
    /// `feed_forward_output_norm` has it.
    pub residual_scale: Option<VectorSpec>,
}

impl DecoderSpec {
    /// A decoder whose head is its embedding, with no scales. Set its fields for anything else.
    pub fn new(
        family: impl Into<String>,
        embedding: MatrixSpec,
        layers: Vec<LayerSpec>,
        final_norm: NormSpec,
        max_context: usize,
    ) -> Self {
        Self {
            family: family.into(),
            vocabulary: embedding.rows,
            hidden_size: embedding.columns,
            max_context,
            head: embedding.clone(),
            embedding,
            embedding_scale: 1.0,
            embedding_norm: None,
            layer_inputs: None,
            layers,
            draft_layers: 0,
            final_norm,
            lacks_head: false,
            logit_scale: 1.0,
            logit_softcap: None,
            drafting: None,
            part: None,
        }
    }

    /// Which part of a model it is, unless it is the whole.
    pub fn part(&self) -> Option<&PartSpec> {
        self.part.as_ref()
    }

    /// How it is fed, if it runs only as another's drafter. Its embedding, its head and the input of its
    /// first mixer may then have other sizes than a decoder's.
    pub fn drafting(&self) -> Option<&DraftingSpec> {
        self.drafting.as_ref()
    }

    /// Its method, if it drafts as a chain.
    pub fn chain(&self) -> Option<&ChainSpec> {
        self.drafting()?.chain()
    }

    /// Its method, if it drafts a block.
    pub fn block(&self) -> Option<&BlockSpec> {
        self.drafting()?.block()
    }
}

impl LayerSpec {
    /// A layer with no norms and no scales. Set its fields for those.
    pub fn new(mixer: Mixer, feed_forward: FeedForwardSpec) -> Self {
        Self {
            attention_norm: None,
            mixer,
            attention_output_norm: None,
            feed_forward_norm: None,
            feed_forward,
            feed_forward_output_norm: None,
            branch_scale: 1.0,
            input_branch: None,
            residual_scale: None,
        }
    }

    /// Its mixer, if that is latent attention.
    pub fn latent(&self) -> Option<&LatentSpec> {
        if let Mixer::Latent(latent) = &self.mixer { Some(latent) } else { None }
    }

    /// Its mixer, if that is grouped-query attention.
    pub fn attention(&self) -> Option<&AttentionSpec> {
        if let Mixer::Attention(attention) = &self.mixer { Some(attention) } else { None }
    }

    /// Its mixer, if that follows the delta rule.
    pub fn delta(&self) -> Option<&DeltaSpec> {
        if let Mixer::Delta(delta) = &self.mixer { Some(delta) } else { None }
    }
}
