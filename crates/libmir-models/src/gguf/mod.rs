//! GGUF, the format of llama.cpp.
//!
//! Whatever opens a model's folder also opens such a file, any part of a split one, or a folder that has
//! one GGUF model and no `config.json`. What the converter changed is undone as the file is read, so
//! settings and tensors have the names and the layout that transformers gives them.
//!
//! ```
//! use libmir_models::Checkpoint;
//!
//! let checkpoint = Checkpoint::open("../../fixtures/models/gguf-qwen3/model.gguf")?;
//! assert_eq!(checkpoint.spec().embedding.name, "model.embed_tokens.weight");
//! # Ok::<(), libmir_models::Error>(())
//! ```

mod architectures;
mod change;
mod container;
mod conversion;
mod metadata;
mod paths;
mod reader;
mod rope;
mod settings;
mod split;
#[cfg(test)]
mod tests;

pub use self::paths::{is_file, models, parts};
#[cfg(feature = "text")]
pub(crate) use self::{container::metadata_at, metadata::Metadata};
pub(crate) use self::{conversion::Conversion, paths::find};
