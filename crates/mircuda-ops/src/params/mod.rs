//! The kernels' parameter structs, derived from `kernels/include/params/`.

mod generated;

use std::ptr;

use bytemuck::{Pod, Zeroable};
pub(crate) use generated::*;
use mircuda::{DeviceBuffer, KernelValue, Stream};

use crate::Result;

macro_rules! kernel_values {
    ($($params:ty),*) => {$(
        // SAFETY: bindgen derived this struct from the declaration that the kernel compiles.
        unsafe impl KernelValue for $params {}
    )*};
}

kernel_values!(
    AcceptParams,
    AddTermsParams,
    AdapterParams,
    AdjustParams,
    AppendParams,
    BestOfRanksParams,
    ClusterParams,
    ConvolveParams,
    CorrectParams,
    CutParams,
    GridRotationParams,
    PoolParams,
    CombineParams,
    DealParams,
    DecodeParams,
    DeltaParams,
    EmbeddingParams,
    FeatureParams,
    GateParams,
    GatherParams,
    GeluParams,
    FinishParams,
    HeadProductParams,
    JoinColumnsParams,
    JoinParams,
    LatentAppendParams,
    LatentParams,
    LayerNormParams,
    LookupParams,
    MixParams,
    MoveParams,
    NormParams,
    NormPartsParams,
    OwnBestParams,
    OwnExpertsParams,
    PageCopyParams,
    PlaceDraftsParams,
    PlaceParams,
    PrefillParams,
    CompactParams,
    RoundParams,
    TiledParams,
    RepackParams,
    RewindBatchParams,
    RewriteParams,
    RopeParams,
    RouteParams,
    SamplerParams,
    ScoreParams,
    SelectPathParams,
    SharedNormsParams,
    SortParams,
    SortRowsParams,
    StreamingParams,
    VectorParams,
    WarpgroupParams
);

macro_rules! plain_words {
    ($($params:ty),*) => {$(
        // SAFETY: all its fields are `u32` or `f32`, for which zero is valid.
        unsafe impl Zeroable for $params {}
        // SAFETY: it is `repr(C)`, and its 32-bit fields take any bits and leave no padding.
        unsafe impl Pod for $params {}
    )*};
}

plain_words!(
    AdapterPair,
    AdapterTile,
    AdjustmentRow,
    BatchShape,
    Correction,
    SamplerRow,
    Sequence,
    Tail,
    TokenBias
);

/// The device address of a buffer, or null.
pub(crate) fn optional<T: Pod>(
    stream: &Stream,
    buffer: Option<&DeviceBuffer<T>>,
) -> Result<*const T> {
    Ok(buffer.map_or(Ok(ptr::null()), |buffer| stream.pointer(buffer))?)
}

/// The same, for a buffer that a kernel reads while the one before it may still run.
pub(crate) fn early<T: Pod>(stream: &Stream, buffer: Option<&DeviceBuffer<T>>) -> Result<*const T> {
    Ok(buffer.map_or(Ok(ptr::null()), |buffer| stream.early_pointer(buffer))?)
}
