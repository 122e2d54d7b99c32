//! The embedded kernel images, and the launch settings that all their kernels share.

use mircuda::{Compiler, Image, KernelSignature, LaunchConfig, TypedKernel};

use crate::Result;

macro_rules! image {
    ($name:literal) => {
        Image::new($name, Some(image!($name, "portable")), Some(image!($name, "tuned")))
    };
    ($name:literal, $path:literal) => {
        include_bytes!(concat!("../images/", $name, ".", $path, ".fatbin"))
    };
}

macro_rules! hopper_image {
    ($name:literal) => {
        Image::new($name, None, Some(image!($name, "tuned")))
    };
}

pub(crate) static ADJUST: Image = image!("adjust");
pub(crate) static APPEND: Image = image!("append");
pub(crate) static DECODE: Image = image!("decode");
pub(crate) static EMBEDDING: Image = image!("embedding");
pub(crate) static FINISH: Image = hopper_image!("finish_sm90");
pub(crate) static LOAD: Image = image!("load");
pub(crate) static NORM: Image = image!("norm");
pub(crate) static PAGE_COPY: Image = image!("page_copy");
pub(crate) static PREFILL: Image = image!("prefill");
pub(crate) static PROBE: Image = image!("probe");
pub(crate) static ROUTE: Image = image!("route");
pub(crate) static SAMPLER: Image = image!("sampler");
pub(crate) static SCORE: Image = image!("score");
pub(crate) static SELECTED: Image = image!("selected");
pub(crate) static SELECTED_QUANTIZED: Image = image!("selected_quantized");
pub(crate) static SHUFFLE: Image = image!("shuffle");
pub(crate) static SORT: Image = image!("sort");
pub(crate) static STREAMING: Image = image!("streaming");
pub(crate) static STREAMING_QUANTIZED: Image = image!("streaming_quantized");
pub(crate) static TILED: Image = image!("tiled");
pub(crate) static TILED_QUANTIZED: Image = image!("tiled_quantized");
pub(crate) static VISION: Image = image!("vision");
pub(crate) static WARPGROUP: Image = hopper_image!("warpgroup_sm90");
pub(crate) static WARPGROUP_PREFILL: Image = hopper_image!("prefill_sm90");
pub(crate) static WARPGROUP_4BIT: Image = hopper_image!("warpgroup_4bit_sm90");
pub(crate) static WARPGROUP_QUANTIZED: Image = hopper_image!("warpgroup_quantized_sm90");

/// Loads a kernel that calls `wait_for_previous_kernel`, and so may start early.
///
/// All such kernels divide the on-chip memory in the same way, because a multiprocessor must
/// drain before it changes the division.
pub(crate) fn load_dependent<K: KernelSignature>(
    compiler: &Compiler,
    image: &Image,
    symbol: &str,
) -> Result<TypedKernel<K>> {
    let kernel = compiler.load(image)?.kernel_named::<K>(symbol)?;
    Ok(kernel.prefer_shared_memory()?.with_dependent_launch())
}

/// A launch whose grid and blocks have one dimension.
pub(crate) fn blocks(count: u32, threads: u32, shared_memory_bytes: u32) -> LaunchConfig {
    LaunchConfig { grid: (count, 1, 1), block: (threads, 1, 1), shared_memory_bytes }
}
