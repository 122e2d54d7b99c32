//! A complete CUDA back end for Rust LLM engines.
//!
//! There are three levels, each built on the next:
//!
//! - [`CudaModel`] and [`CudaModelSession`] run a whole model, with one CUDA graph a decode step.
//! - [`CudaBackend`]'s `prepare_…` methods give single operations on its stream.
//! - [`kernels`] has the general operations, with their fused norms and epilogues.
//!
//! ```no_run
//! use libmir_cuda::libmir_models::Checkpoint;
//! use libmir_cuda::libmir_runtime::backend::SamplingLogits;
//! use libmir_cuda::libmir_runtime::kv::{BlockTable, PageAllocator};
//! use libmir_cuda::libmir_runtime::{SessionOptions, Uuid};
//! use libmir_cuda::{CudaBackend, CudaModel, CudaModelSession};
//!
//! let backend = CudaBackend::new(0)?;
//! let model = CudaModel::load(&backend, &Checkpoint::open("path/to/model")?, |_, _| {})?;
//! let options = SessionOptions::new();
//! let mut session = CudaModelSession::new(&model, options)?;
//! let mut pages = PageAllocator::new(options.page_size, options.page_count)?;
//!
//! let (id, prompt, mut table) = (Uuid::new_v4(), [1, 2, 3], BlockTable::new());
//! pages.grow(&mut table, prompt.len())?;
//! session.prefill(id, &prompt, &table, SamplingLogits::None)?;
//! for _ in 0..16 {
//!     println!("{}", backend.stream().read(session.sampled())?[0]);
//!     pages.grow(&mut table, 1)?;
//!     session.decode_sampled_for_sampling(id, &table, SamplingLogits::None)?;
//! }
//! # Ok::<(), libmir_cuda::Error>(())
//! ```

mod backend;
mod collective;
mod error;
mod model;
mod plan;
mod prepared;
mod sampling;
mod scratch;
mod session;
mod tensor;
mod weight;

pub use backend::CudaBackend;
pub use collective::{DeviceCollective, NcclCollective};
pub use error::{Error, Result};
pub use mircuda_ops as kernels;
pub use mircuda_ops::{AttentionSettings, GatedActivation, Routing};
pub use model::CudaModel;
pub use plan::CudaPlan;
pub use prepared::{
    AffineQuantizedBf16Linear, AffineQuantizedBf16Qmm, AffineQuantizedConfig,
    AffineQuantizedTensors, AffineQuantizedWeight, BatchedPagedAttentionBf16, Bf16Fp32Linear,
    Bf16Linear, Bf16LinearPack, Bf16LinearPackWeights, Bf16Projection, Bf16VectorLinear,
    DenseLinear, DensePlanRequest, DenseRole, DeviceSamplerBf16, ExecutionPhase, NvFp4Bf16Linear,
    NvFp4Config, NvFp4Tensors, PagedAttentionBf16, PagedDecodeBatch, PagedKvCache,
    PagedPrefillBatch, RmsNormBf16, RopeBf16, SelectedAffineGatedBf16Linear,
    SelectedAffinePairBf16Linear, SelectedAffinePairWeights, SelectedAffineReduceBf16Linear,
};
pub use session::{
    CudaImageEncoder, CudaModelSession, CudaMoeModelSession, DeviceDrafter, DraftSlots,
    KernelProfile, StepRows, Tokens,
};
pub use tensor::{CudaTensor, TensorType};
pub use {libmir_models, libmir_runtime, mircuda};

/// Compiles the manual's snippets.
#[cfg(all(doctest, feature = "text"))]
#[doc = include_str!("../../../docs/engine.md")]
struct Manual;
