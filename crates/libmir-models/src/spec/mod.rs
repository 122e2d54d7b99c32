//! What a decoder computes, as plain data.

mod bank;
mod decoder;
mod feed_forward;
mod mixer;
mod parts;
mod tensors;
mod vision;

pub use self::decoder::{DecoderSpec, LayerSpec};
pub use self::feed_forward::{
    Activation, DenseBesideSpec, FeedForwardSpec, MlpSpec, RoutedSpec, RouterSpec,
    SharedExpertSpec, Weighting,
};
pub use self::mixer::{AttentionSpec, DeltaShape, DeltaSpec, Mixer};
pub use self::tensors::{MatrixSpec, NormSpec, ProjectionSpec, RowShare, VectorSpec};
pub use self::vision::{ImageTokens, StandardizationSpec, VisionSpec};
pub(crate) use self::{
    bank::{BankSlice, Outputs, without_index},
    parts::Role,
    tensors::sibling_name,
};
