//! Reads Hugging Face checkpoints into a plain description of a decoder.
//!
//! [`Checkpoint::open`] maps a folder's safetensors files and turns its `config.json` into a
//! [`DecoderSpec`]: data that says what each layer computes and which tensors it uses. Model
//! families and file dialects end here, so a back end knows neither: a quantized [`Matrix`] is
//! read in one of a few canonical [`Encoding`]s, whichever tool wrote it.
//!
//! A [GGUF file](gguf) opens as the folder that it was converted from.
//!
//! A [`Family`] of your own makes that description for another architecture, from a folder or from
//! [memory](ModelFiles::from_config).
//!
//! ```
//! use libmir_models::{Checkpoint, bf16};
//!
//! let checkpoint = Checkpoint::open("../../fixtures/models/llama")?;
//! let query = checkpoint.matrix(&checkpoint.spec().layers[0].mixer.inputs()[0].weight)?;
//! let mut first_rows = vec![bf16::ZERO; 8 * query.columns()];
//! query.read_bf16(0..8, 0..query.columns(), &mut first_rows)?;
//! # Ok::<(), libmir_models::Error>(())
//! ```

mod adapter;
mod checkpoint;
mod config;
mod dialect;
mod error;
mod family;
mod file;
mod files;
mod ggml;
pub mod gguf;
mod image;
#[cfg(feature = "images")]
pub mod images;
mod matrix;
mod numbers;
mod plan;
mod quantized;
mod rope;
mod spec;
mod split;
#[cfg(feature = "text")]
pub mod text;
mod updatable;
mod weights;

pub use self::image::Image;
pub use adapter::{Adapter, LowRank};
pub use checkpoint::Checkpoint;
pub use config::Config;
pub use error::{Error, Result};
pub use family::{Family, built_in};
pub use files::ModelFiles;
pub use half::bf16;
pub use matrix::{Matrix, StoredType};
pub use mircuda_types::InputScale;
pub use plan::{DrafterNeeds, KvBounds, LayerPlace, SessionPlan};
pub use quantized::{AffineOffset, Encoding, Quantization, QuantizedRows, QuantizedRowsMut};
pub use rope::{QueryGrowth, RopeScaling, RopeSpec};
pub use spec::{
    Activation, AttentionSpec, AverageSpec, BlockConvolution, BlockSpec, ChainEntry, ChainSpec,
    ClusterSpec, DecoderSpec, DeltaShape, DeltaSpec, DenseBesideSpec, DraftMethod, DraftingSpec,
    Expansion, ExpertGroups, FeedForwardSpec, Gelu, ImageTokens, InputBranchSpec, InputShare,
    KvShape, LatentShape, LatentSpec, LayerInputsSpec, LayerNormSpec, LayerSpec, MatrixSpec,
    Merger, Mixer, MlpSpec, NormSpec, PartSpec, PixelLayout, PlainLayerSpec, PlainMlpSpec,
    PositionTables, ProjectionSpec, RoutedSpec, RouterSpec, RowShare, SelectorSpec,
    SharedExpertSpec, SigmoidSpec, StandardizationSpec, TokenTable, TowerLayers, VectorSpec,
    VisionSpec, Weighting,
};
pub use updatable::UpdatableTensors;
