//! Reads Hugging Face checkpoints into a plain description of a decoder.
//!
//! [`Checkpoint::open`] maps a folder's safetensors files and turns its `config.json` into a
//! [`DecoderSpec`]: data that says what each layer computes and which tensors it uses. Model
//! families and file dialects end here, so a back end knows neither: a quantized [`Matrix`] is
//! read in one of a few canonical [`Encoding`]s, whichever tool wrote it.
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

mod checkpoint;
mod config;
mod dialect;
mod error;
mod family;
mod file;
mod image;
#[cfg(feature = "images")]
pub mod images;
mod matrix;
mod plan;
mod quantized;
mod rope;
mod spec;
#[cfg(feature = "text")]
pub mod text;
mod weights;

pub use self::image::Image;
pub use checkpoint::Checkpoint;
pub use error::{Error, Result};
pub use half::bf16;
pub use matrix::{Matrix, StoredType};
pub use plan::{KvBounds, LayerPlace, SessionPlan};
pub use quantized::{AffineOffset, Encoding, Quantization, QuantizedRows, QuantizedRowsMut};
pub use rope::{RopeScaling, RopeSpec};
pub use spec::{
    Activation, AttentionSpec, DecoderSpec, DeltaShape, DeltaSpec, DenseBesideSpec,
    FeedForwardSpec, ImageTokens, LayerSpec, MatrixSpec, Mixer, MlpSpec, NormSpec, ProjectionSpec,
    RoutedSpec, RouterSpec, RowShare, SharedExpertSpec, StandardizationSpec, VectorSpec,
    VisionSpec, Weighting,
};
