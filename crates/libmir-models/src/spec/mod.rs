//! What a decoder computes, as plain data.

mod bank;
mod check;
mod decoder;
mod drafting;
mod feed_forward;
mod fused;
mod latent;
mod layer_inputs;
mod mixer;
mod parts;
mod plain_layer;
mod rank;
mod tensors;
mod vision;

pub use self::decoder::{DecoderSpec, LayerSpec};
pub use self::drafting::{
    BlockConvolution, BlockSpec, ChainEntry, ChainSpec, ClusterSpec, DraftMethod, DraftingSpec,
    SelectorSpec, TokenTable,
};
pub use self::feed_forward::{
    Activation, DenseBesideSpec, ExpertGroups, FeedForwardSpec, MlpSpec, RoutedSpec, RouterSpec,
    SharedExpertSpec, SigmoidSpec, Weighting,
};
pub use self::latent::{Expansion, LatentShape, LatentSpec};
pub use self::layer_inputs::{InputBranchSpec, LayerInputsSpec};
pub use self::mixer::{AttentionSpec, DeltaShape, DeltaSpec, KvShape, Mixer};
pub use self::plain_layer::{Gelu, LayerNormSpec, PlainLayerSpec, PlainMlpSpec};
pub use self::rank::{InputShare, PartSpec};
pub use self::tensors::{MatrixSpec, NormSpec, ProjectionSpec, RowShare, VectorSpec};
pub use self::vision::{
    AverageSpec, ImageTokens, Merger, PixelLayout, PositionTables, StandardizationSpec,
    TowerLayers, VisionSpec,
};
pub(crate) use self::{
    bank::{BankSlice, Outputs, without_index},
    fused::Fused,
    parts::Role,
    tensors::sibling_name,
};
