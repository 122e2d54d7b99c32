//! Launches a planned product.

use std::ptr;

use mircuda::{Compiler, KernelImage, LaunchConfig, Stream, TypedKernel, cuda_export};

use super::LinearOutput;
use super::maps::{Buffers, warpgroup_params};
use super::plan::{Device, Plan, Streaming, Tiles, Warpgroup};
use crate::weight::Packing;
use crate::{NormedOutput, Result, embedded, params};

cuda_export!(StreamingSignature = "streaming_bf16"(params: params::StreamingParams));
cuda_export!(FinishSignature = "finish_product"(params: params::FinishParams));
cuda_export!(TiledSignature = "tiled_bf16"(product: params::Product));
cuda_export!(WarpgroupSignature = "warpgroup_bf16_16"(params: params::WarpgroupParams));

/// The outputs that one thread of `finish_sm90.cu` takes.
const FINISHED_BY_THREAD: u32 = 8;

/// What a streaming kernel computes.
#[derive(Clone, Copy)]
pub(crate) struct StreamingWork {
    pub product: params::Product,
    pub norm: params::Norm,
    /// For the kernels of experts.
    pub assignments: Option<params::Assignments>,
    /// With it, they choose the assignments themselves.
    pub route: Option<params::RouteParams>,
    /// Whether they may read either before the previous kernel has ended.
    pub is_routed_early: bool,
}

impl StreamingWork {
    pub fn new(product: params::Product, norm: params::Norm) -> Self {
        Self { product, norm, assignments: None, route: None, is_routed_early: false }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct StreamingKernel(TypedKernel<StreamingSignature>);

impl StreamingKernel {
    /// Loads `name` for the packing's family, from the BF16 image or the quantized one.
    pub fn load(
        compiler: &Compiler,
        name: &str,
        images: [&KernelImage; 2],
        packing: Packing,
    ) -> Result<Self> {
        let symbol = format!("{name}_{}", family_name(packing));
        Ok(Self(embedded::load_dependent(compiler, by_kind(images, packing).0, &symbol)?))
    }

    /// Loads a kernel that never starts early, for weights that any kernel may be writing.
    pub fn load_in_order(compiler: &Compiler, image: &KernelImage, symbol: &str) -> Result<Self> {
        Ok(Self(compiler.load(image)?.kernel_named(symbol)?))
    }

    /// # Safety
    ///
    /// `work` must describe live, aligned buffers, in the packing and with the assignments that this
    /// kernel takes. Its norm must have a weight for each column, or none, and any route must be
    /// that of the assignments, with a thread for each expert. `plan` must have been
    /// made for that work and this device.
    pub unsafe fn launch(
        &self,
        stream: &Stream,
        plan: Streaming,
        work: StreamingWork,
    ) -> Result<()> {
        let unrouted = params::Assignments {
            selected: ptr::null(),
            weights: ptr::null(),
            fault: ptr::null_mut(),
            selections: 0,
            experts: 0,
        };
        let given = params::RouteParams {
            logits: ptr::null(),
            biases: ptr::null(),
            expert_scales: ptr::null(),
            selected: ptr::null_mut(),
            weights: ptr::null_mut(),
            experts: 0,
            selections: 0,
            is_among_all: 0,
            group_size: 0,
            kept_groups: 0,
            scale: 0.0,
            shared: params::SHARED_NONE,
        };
        let params = params::StreamingParams {
            product: work.product,
            assignments: work.assignments.unwrap_or(unrouted),
            route: work.route.unwrap_or(given),
            is_routed_early: work.is_routed_early.into(),
            team: plan.team,
            norm: work.norm,
            panel_slices: plan.panel_slices,
            stages: plan.stages,
        };
        let config = embedded::blocks(plan.blocks, plan.threads, plan.shared_bytes);
        // SAFETY: the kernel stays inside the product's shape, bounds each expert, and has the
        // shared memory that the plan laid out.
        Ok(unsafe { self.0.launch(stream, config, (params,)) }?)
    }
}

/// One kernel serves all the formats of a family: see `kernels/include/formats.cuh`.
fn family_name(packing: Packing) -> &'static str {
    match packing.bits {
        16 => "bf16",
        8 => "8bit",
        4 if packing.format != params::FORMAT_AFFINE => "fp4",
        4 if packing.record == params::RECORD_ZERO_POINTS => "zero_point4",
        4 => "biased4",
        _ => "other",
    }
}

fn by_kind([bf16, quantized]: [&KernelImage; 2], packing: Packing) -> (&KernelImage, &'static str) {
    if packing.is_bf16() { (bf16, "bf16") } else { (quantized, "quantized") }
}

/// The kernels for many rows.
#[derive(Clone, Debug)]
pub(crate) struct TileKernels {
    tiled: TypedKernel<TiledSignature>,
    /// One for each token tile, or none on the portable path.
    warpgroup: Vec<TypedKernel<WarpgroupSignature>>,
    finish: Option<TypedKernel<FinishSignature>>,
}

impl TileKernels {
    pub fn load(compiler: &Compiler, device: Device, packing: Packing) -> Result<Self> {
        let (tiled, kind) = by_kind([&embedded::TILED, &embedded::TILED_QUANTIZED], packing);
        let family = family_name(packing);
        let image = match family {
            "bf16" => &embedded::WARPGROUP,
            "biased4" | "fp4" => &embedded::WARPGROUP_4BIT,
            _ => &embedded::WARPGROUP_QUANTIZED,
        };
        let finish = || embedded::load_dependent(compiler, &embedded::FINISH, "finish_product");
        let tiles = Warpgroup::TOKEN_TILES.iter().filter(|_| device.has_warpgroups);
        let warpgroup = tiles.map(|tokens| {
            embedded::load_dependent(compiler, image, &format!("warpgroup_{family}_{tokens}"))
        });
        Ok(Self {
            tiled: embedded::load_dependent(compiler, tiled, &format!("tiled_{kind}"))?,
            warpgroup: warpgroup.collect::<Result<_>>()?,
            finish: device.has_warpgroups.then(finish).transpose()?,
        })
    }

    /// Whether the plan ends in a kernel that can also norm rows of `features`.
    pub fn can_norm(plan: Plan, features: u32) -> bool {
        let is_split =
            matches!(plan, Plan::Tiles(Tiles::Warpgroup(Warpgroup { block_steps: Some(_), .. })));
        is_split && features <= 1024 * FINISHED_BY_THREAD
    }

    /// # Safety
    ///
    /// `product` must describe `buffers`, in the packing that the kernels were loaded for. Any
    /// groups must lie inside its rows and its bank, and fit the plan's tiles. `plan` must have been
    /// made for that product, its scratch and this device. A normed output must have been checked
    /// against whole rows of the product's, be aligned, and suit [`Self::can_norm`].
    pub unsafe fn launch<Out: LinearOutput>(
        &self,
        stream: &Stream,
        plan: Tiles,
        product: params::Product,
        buffers: Buffers<Out>,
        normed: Option<params::NormedOutput>,
    ) -> Result<()> {
        let plan = match plan {
            Tiles::Warpgroup(plan) => plan,
            Tiles::Portable { blocks } => {
                // SAFETY: the caller's promises cover this kernel's.
                return unsafe { self.launch_portable(stream, blocks, product) };
            }
        };
        let params = warpgroup_params(stream, plan, product, buffers)?;
        let config = embedded::blocks(plan.blocks, plan.threads(), plan.shared_bytes);
        let kernel = self.warpgroup[(plan.tokens / 16).ilog2() as usize].clone().with_cluster((
            plan.cluster,
            1,
            1,
        ));
        // SAFETY: tensor maps bound the bulk copies, whose boxes are the plan's stages. Other
        // stores stay inside the product's shape, or the scratch that the plan counted on.
        unsafe { kernel.launch(stream, config, (params,)) }?;

        let Some(finish) = self.finish.as_ref().filter(|_| plan.block_steps.is_some()) else {
            return Ok(());
        };
        let row_threads = product.epilogue.output_features / FINISHED_BY_THREAD;
        let threads = if normed.is_some() { row_threads.next_multiple_of(32) } else { 128 };
        let grid = (row_threads.div_ceil(threads), product.epilogue.rows, 1);
        let config = LaunchConfig { grid, ..embedded::blocks(1, threads, 0) };
        let normed = normed.unwrap_or(NormedOutput::NONE);
        let params =
            params::FinishParams { product, split: params.split, normed, tile_tokens: plan.tokens };
        // SAFETY: it reads the parts that were just written. Only an aligned output with a regular
        // epilogue is given scratch to split in.
        Ok(unsafe { finish.launch(stream, config, (params,)) }?)
    }

    /// # Safety
    ///
    /// `product` must describe live buffers, in the packing that the kernels were loaded for. Any
    /// groups must lie inside its rows and its bank.
    pub unsafe fn launch_portable(
        &self,
        stream: &Stream,
        blocks: u32,
        product: params::Product,
    ) -> Result<()> {
        let config =
            embedded::blocks(blocks, Tiles::PORTABLE_THREADS, Tiles::PORTABLE_SHARED_BYTES);
        // SAFETY: the kernel stays inside the product's shape, at any alignment.
        Ok(unsafe { self.tiled.launch(stream, config, (product,)) }?)
    }
}
