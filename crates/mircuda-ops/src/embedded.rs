//! The embedded kernel images, and the launch settings that all their kernels share.

use mircuda::{Compiler, KernelImage, KernelSignature, LaunchConfig, TypedKernel};

use crate::Result;

macro_rules! image {
    ($name:literal) => {
        KernelImage::new($name, Some(image!($name, "portable")), Some(image!($name, "tuned")))
            .with_portable_waits()
    };
    ($name:literal, $path:literal) => {
        include_bytes!(concat!("../images/", $name, ".", $path, ".fatbin"))
    };
}

macro_rules! hopper_image {
    ($name:literal) => {
        KernelImage::new($name, None, Some(image!($name, "tuned")))
    };
}

pub(crate) static ADAPTERS: KernelImage = image!("adapters");
pub(crate) static ADJUST: KernelImage = image!("adjust");
pub(crate) static APPEND: KernelImage = image!("append");
pub(crate) static COMPACT: KernelImage = image!("compact");
pub(crate) static CUT_DECODE: KernelImage = hopper_image!("decode_cut_sm90");
pub(crate) static CUT_PREFILL: KernelImage = hopper_image!("prefill_cut_sm90");
pub(crate) static DECODE: KernelImage = image!("decode");
pub(crate) static DECODE_ROWS: KernelImage = image!("decode_rows");
pub(crate) static DELTA_CHUNKED: KernelImage = image!("delta_chunked");
pub(crate) static DELTA_RECURRENT: KernelImage = image!("delta_recurrent");
pub(crate) static EMBEDDING: KernelImage = image!("embedding");
pub(crate) static FEATURES: KernelImage = image!("features");
pub(crate) static FINISH: KernelImage = image!("finish");
pub(crate) static FINISH_IN_CLUSTER: KernelImage = hopper_image!("finish_cluster_sm90");
pub(crate) static GATE: KernelImage = image!("gate");
pub(crate) static GUESSES: KernelImage = image!("guesses");
pub(crate) static LOOKUP: KernelImage = image!("lookup");
pub(crate) static HEAD_PRODUCT: KernelImage = image!("head_product");
pub(crate) static LATENT: KernelImage = image!("latent");
pub(crate) static LATENT_ROWS: KernelImage = image!("latent_rows");
pub(crate) static LOAD: KernelImage = image!("load");
pub(crate) static NORM: KernelImage = image!("norm");
pub(crate) static PAGE_COPY: KernelImage = image!("page_copy");
pub(crate) static PREFILL: KernelImage =
    KernelImage::new("prefill_sm80", Some(image!("prefill_sm80", "portable")), None)
        .with_portable_waits();
pub(crate) static PROBE: KernelImage = image!("probe");
pub(crate) static RANK_BEST: KernelImage = image!("rank_best");
pub(crate) static RANK_ROWS: KernelImage = image!("rank_rows");
pub(crate) static REWRITE: KernelImage = image!("rewrite");
pub(crate) static ROUNDING: KernelImage = hopper_image!("rounding_sm90");
pub(crate) static ROUTE: KernelImage = image!("route");
pub(crate) static SAMPLER: KernelImage = image!("sampler");
pub(crate) static SCORE: KernelImage = image!("score");
pub(crate) static SELECTED: KernelImage = image!("selected");
pub(crate) static SELECTED_NESTED: KernelImage = image!("selected_nested");
pub(crate) static SELECTED_QUANTIZED: KernelImage = image!("selected_quantized");
pub(crate) static SHUFFLE: KernelImage = image!("shuffle");
pub(crate) static SORT: KernelImage = image!("sort");
pub(crate) static SORT_ROWS: KernelImage = image!("sort_rows");
pub(crate) static STREAMING: KernelImage = image!("streaming");
pub(crate) static STREAMING_NESTED: KernelImage = image!("streaming_nested");
pub(crate) static STREAMING_QUANTIZED: KernelImage = image!("streaming_quantized");
pub(crate) static TILED: KernelImage = image!("tiled");
pub(crate) static TILED_4BIT: KernelImage = image!("tiled_4bit");
pub(crate) static TILED_NESTED: KernelImage = image!("tiled_nested");
pub(crate) static TILED_QUANTIZED: KernelImage = image!("tiled_quantized");
pub(crate) static TILED_WIDE_CODES: KernelImage = image!("tiled_wide_codes");
pub(crate) static VECTOR: KernelImage = image!("vector");
pub(crate) static VECTOR_NESTED: KernelImage = image!("vector_nested");
pub(crate) static VECTOR_QUANTIZED: KernelImage = image!("vector_quantized");
pub(crate) static VERDICT: KernelImage = image!("verdict");
pub(crate) static VISION: KernelImage = image!("vision");
pub(crate) static WARPGROUP: KernelImage = hopper_image!("warpgroup_sm90");
pub(crate) static WARPGROUP_PREFILL: KernelImage = hopper_image!("prefill_sm90");
pub(crate) static WARPGROUP_4BIT: KernelImage = hopper_image!("warpgroup_4bit_sm90");
pub(crate) static WARPGROUP_FP8: KernelImage = hopper_image!("warpgroup_fp8_sm90");
pub(crate) static WARPGROUP_NESTED: KernelImage = hopper_image!("warpgroup_nested_sm90");
pub(crate) static WARPGROUP_WIDE_CODES: KernelImage = hopper_image!("warpgroup_wide_codes_sm90");
pub(crate) static WARPGROUP_QUANTIZED: KernelImage = hopper_image!("warpgroup_quantized_sm90");

/// Loads a kernel that calls `wait_for_previous_kernel`, and so may start early.
///
/// All such kernels divide the on-chip memory in the same way, because a multiprocessor must
/// drain before it changes the division.
pub(crate) fn load_dependent<K: KernelSignature>(
    compiler: &Compiler,
    image: &KernelImage,
    symbol: &str,
) -> Result<TypedKernel<K>> {
    let kernel = compiler.load(image)?.kernel_named::<K>(symbol)?;
    Ok(kernel.prefer_shared_memory()?.with_dependent_launch())
}

/// A launch whose grid and blocks have one dimension.
pub(crate) fn blocks(count: u32, threads: u32, shared_memory_bytes: u32) -> LaunchConfig {
    LaunchConfig { grid: (count, 1, 1), block: (threads, 1, 1), shared_memory_bytes }
}
