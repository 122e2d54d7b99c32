//! CUDA kernels for language models, as checked operations.
//!
//! An operation is prepared once, which loads its kernels and allocates what it needs. Executing
//! it checks the operands and enqueues on a stream. It neither allocates nor waits, so it can be
//! captured in a graph. Matrices are row-major, and a count of rows is taken from the buffers.
//!
//! ```no_run
//! use mircuda::{Compiler, Context, MemoryPool, Stream, bf16};
//! use mircuda_ops::{Epilogue, Linear, Weight};
//!
//! let context = Context::new(0)?;
//! let (stream, pool) = (Stream::new(&context)?, MemoryPool::new(&context)?);
//! let values = pool.upload(&stream, &[bf16::ONE; 32 * 64])?;
//! let weight = Weight::from_bf16(&stream, values, 32, 64)?;
//! let linear = Linear::compile(&Compiler::new(&context)?, weight.layout(), Epilogue::new())?;
//!
//! let input = pool.upload(&stream, &[bf16::ONE; 3 * 64])?;
//! let mut output = pool.allocate::<f32>(&stream, 3 * 32)?;
//! linear.execute(&stream, &input, &weight, &mut output)?;
//! assert_eq!(stream.read(&output)?, [64.0; 3 * 32]);
//! # Ok::<(), mircuda_ops::Error>(())
//! ```

#![allow(unsafe_code)]

mod adapters;
mod attention;
mod check;
mod deal;
mod delta;
mod drafts;
mod embedded;
mod embedding;
mod error;
mod experts;
mod gate;
mod join;
mod linear;
mod moment;
mod norm;
mod page_copy;
mod params;
mod patches;
mod plain;
mod probe;
mod ranks;
mod rewrite;
mod rope;
mod sampling;
mod staged;
mod weight;

pub use adapters::{
    AdapterBatch, AdapterLayout, AdapterOperands, AdapterRows, AdapterWeights, Adapters,
    LowRankPair,
};
pub use attention::{
    Attention, AttentionOperands, AttentionSettings, Batch, BatchReach, BatchSequence, Fp8Coding,
    FusedAttentionOperands, HeadTransform, KvElement, KvLayout, KvPages, KvWrite,
    LatentAppendOperands, LatentAttention, LatentExpansion, LatentOperands, LatentWeights, Padding,
    Sight, Tail,
};
pub use deal::{DealOperands, Dealer};
pub use delta::{DeltaAcceptOperands, DeltaOperands, DeltaRule, DeltaWeights, StatePages};
pub use drafts::{
    AcceptOperands, Carried, Convolution, Correction, DraftLookup, DraftLookupOperands, Features,
    HeadTokens, Verdict,
};
pub use embedding::{Embedding, EmbeddingOperands, TokenRecord};
pub use error::{Error, Result};
pub use experts::{
    ExpertBank, ExpertChoice, ExpertMlpOperands, Experts, ExpertsSpec, MxFp8Gathered,
    MxFp8GatheredOperands, MxFp8GatheredSpec, Router, RouterOperands, RouterSettings, Routing,
    SharedExpert, SigmoidRanking, Weighting,
};
pub use gate::SigmoidGate;
pub use join::{BranchOutput, JoinOperands, ResidualJoin};
pub use linear::{
    Epilogue, GatedActivation, Linear, LinearInput, LinearOutput, LinearScratch, MxFp8Matmul,
    MxFp8Operands, MxFp8Spec,
};
pub use mircuda_types::{DeltaShape, ExpertGroups, FloatType, InputScale, LatentShape, Strides};
pub use norm::{NormWeight, NormedOutput, RmsNorm};
pub use page_copy::PageCopier;
pub use probe::read_bandwidth;
pub use rewrite::{Destination, NewValues, Rewriter};
pub use rope::{Rope, RopeSpec, RopeTable};
pub use sampling::{
    Adjuster, AdjusterOperands, AdjustmentRow, Candidate, MAX_BIASES, MAX_CANDIDATES, NO_TOKEN,
    Sampler, SamplerOperands, SamplerRow, ScoreRow, Scorer, ScorerOperands, TokenBias,
};
pub use staged::StagedBuffer;
pub use weight::{
    AffineOffset, Encoding, PacketLists, QuantizedRows, RowPacket, Weight, WeightBuilder,
    WeightLayout,
};
// These serve `libmir-cuda`'s vision towers, drafters and ranks, and change with those that it takes.
#[doc(hidden)]
pub use {
    attention::GridRotation,
    drafts::{Clusters, Codebooks, Guesses, Placement},
    patches::{CutOperands, PatchGrid, PatchNumbers, PatchPositions, Patches, PoolOperands},
    plain::{LayerNormWeight, PlainRows},
    ranks::{RankBest, RankRows, SharedNorms},
};
