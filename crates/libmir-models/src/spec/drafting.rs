//! A decoder that guesses the next tokens of another, its *target*, from that one's hidden states.

use super::tensors::{MatrixSpec, NormSpec, ProjectionSpec, VectorSpec};

/// How a drafter's layers are fed, and how its logits become drafts.
///
/// Each of the target's positions gives a *feature*: its `taps` side by side, after any `tap_norms` and
/// `fusion`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct DraftingSpec {
    /// The target's residual stream after so many layers. Without any, its final hidden state is taken.
    pub taps: Vec<usize>,
    /// Each normalizes its run of the taps.
    pub tap_norms: Vec<NormSpec>,
    /// Maps them to the drafter's width.
    pub fusion: Option<ProjectionSpec>,
    /// Normalizes a feature where it is used.
    pub feature_norm: Option<NormSpec>,
    /// How drafts are made of features.
    pub method: DraftMethod,
    /// Whether the decoder's `embedding` is a tensor of the target's.
    pub borrows_embedding: bool,
    /// Whether its `head` is.
    pub borrows_head: bool,
    /// The token of each row of a head that lacks some.
    pub head_tokens: Option<TokenTable>,
}

/// How drafts are made of features.
#[derive(Clone, Debug, PartialEq)]
#[allow(clippy::large_enum_variant, reason = "a drafter has one")]
pub enum DraftMethod {
    /// One in each pass.
    Chain(ChainSpec),
    /// All in one pass.
    Block(BlockSpec),
}

/// A token's row is its embedding beside the feature of the position before, so the first token has none.
/// Its output gives a draft, and takes the place of the feature for that draft's row.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ChainSpec {
    /// How the row enters the layers.
    pub entry: ChainEntry,
    /// Whether the next feature is taken after the final norm.
    pub feeds_normed: bool,
    /// Maps it to the target's width.
    pub feedback: Option<ProjectionSpec>,
    /// Whether each layer `shares` the keys of a layer of the target, as far as that has run. All drafts
    /// then lie at the position of the first.
    pub reads_target: bool,
    /// Narrows the tokens that are scored.
    pub clusters: Option<ClusterSpec>,
}

/// How a row of two halves enters the layers.
#[derive(Clone, Debug, PartialEq)]
#[allow(clippy::large_enum_variant, reason = "a drafter has one")]
pub enum ChainEntry {
    /// This makes the residual stream of it.
    Projected(ProjectionSpec),
    /// It is the input of the first mixer, and the feature is the residual stream.
    Direct {
        /// Whether that is taken after its norm.
        is_normed: bool,
    },
}

/// Only the tokens of the clusters that score best can be drafted.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ClusterSpec {
    /// Gives each cluster's score.
    pub scores: ProjectionSpec,
    /// How many are kept.
    pub kept: usize,
    /// The tokens of each in turn. All have as many.
    pub tokens: TokenTable,
}

/// Each layer keeps keys and values of the features. The newest token and a mask for each draft attend to
/// those and to each other, and each mask's output gives the draft in its place. A layer with
/// `two_way_spans` sees the whole block.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct BlockSpec {
    /// The most rows of a block.
    pub size: usize,
    /// The token that stands for a draft.
    pub mask_token: u32,
    /// For each layer, if any has them: those around its mixer and around its MLP.
    pub convolutions: Vec<[BlockConvolution; 2]>,
    /// Lets each draft depend on the one before.
    pub selector: Option<SelectorSpec>,
}

/// Mixes each row of a block with those before it: a branch's normed input, and then its output.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct BlockConvolution {
    /// The rows that are mixed, from a row's own backwards.
    pub taps: usize,
    /// Weights of `[2, taps, hidden size]`.
    pub base: VectorSpec,
    /// Gives `[2, taps, groups]` of the branch's input, each added to the weights of a group of channels.
    pub change: ProjectionSpec,
}

/// Among a row's best tokens, takes the best by `logit + dot(previous[last] * context(row), next[token])`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct SelectorSpec {
    /// How many tokens are looked at.
    pub candidates: usize,
    /// A row for each token.
    pub previous: MatrixSpec,
    /// A row for each token.
    pub next: MatrixSpec,
    /// Gives one more of a row's output.
    pub context: ProjectionSpec,
}

/// A tensor of token ids.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TokenTable {
    /// The tensor.
    pub name: String,
    /// Its entries.
    pub len: usize,
    /// Whether each is stored less its index.
    pub is_relative: bool,
}

impl DraftingSpec {
    /// A drafter of the target's final hidden states, with its embedding and head.
    pub(crate) fn new(method: DraftMethod) -> Self {
        Self {
            taps: Vec::new(),
            tap_norms: Vec::new(),
            fusion: None,
            feature_norm: None,
            method,
            borrows_embedding: true,
            borrows_head: true,
            head_tokens: None,
        }
    }

    /// Its method, if that is a chain.
    pub fn chain(&self) -> Option<&ChainSpec> {
        if let DraftMethod::Chain(chain) = &self.method { Some(chain) } else { None }
    }

    /// Its method, if that is a block.
    pub fn block(&self) -> Option<&BlockSpec> {
        if let DraftMethod::Block(block) = &self.method { Some(block) } else { None }
    }

    /// The projection that gives the scores of its clusters, or its selector's contexts.
    pub fn choice(&self) -> Option<&ProjectionSpec> {
        match &self.method {
            DraftMethod::Chain(chain) => chain.clusters.as_ref().map(|it| &it.scores),
            DraftMethod::Block(block) => block.selector.as_ref().map(|it| &it.context),
        }
    }

    /// The two of each layer in turn, if its layers have any.
    pub fn convolutions(&self) -> impl Iterator<Item = &BlockConvolution> {
        self.block().into_iter().flat_map(|block| block.convolutions.as_flattened())
    }

    pub(crate) fn token_tables(&self) -> impl Iterator<Item = &TokenTable> {
        let clusters = self.chain().and_then(|chain| chain.clusters.as_ref());
        self.head_tokens.iter().chain(clusters.map(|clusters| &clusters.tokens))
    }
}

impl ChainSpec {
    pub(crate) fn new(entry: ChainEntry, feeds_normed: bool) -> Self {
        Self { entry, feeds_normed, feedback: None, reads_target: false, clusters: None }
    }
}
