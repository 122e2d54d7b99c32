//! Launches a product of up to four rows: see `kernels/linear/vector.cuh`.

use std::ptr;

use mircuda::{Compiler, KernelImage, Stream, TypedKernel, cuda_export};

use super::kernels::load_for_family;
use super::plan::Vector;
use crate::weight::Packing;
use crate::{Result, embedded, params};

cuda_export!(VectorSignature = "vector_bf16"(params: params::VectorParams));

/// What a kernel computes.
#[derive(Clone, Copy)]
pub(crate) struct VectorWork {
    pub product: params::Product,
    pub norm: params::Norm,
    /// For the kernels of experts.
    pub assignments: Option<params::Assignments>,
    /// With it, they choose the assignments themselves.
    pub route: Option<params::RouteParams>,
    /// Whether they may read either before the previous kernel has ended.
    pub is_routed_early: bool,
    /// Likewise for the input.
    pub is_input_early: bool,
}

impl VectorWork {
    pub fn new(product: params::Product, norm: params::Norm) -> Self {
        Self {
            product,
            norm,
            assignments: None,
            route: None,
            is_routed_early: false,
            is_input_early: false,
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct VectorKernel(TypedKernel<VectorSignature>);

impl VectorKernel {
    pub fn load(
        compiler: &Compiler,
        name: &str,
        images: [&KernelImage; 3],
        packing: Packing,
    ) -> Result<Self> {
        load_for_family(compiler, name, images, packing).map(Self)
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
    pub unsafe fn launch(&self, stream: &Stream, plan: Vector, work: VectorWork) -> Result<()> {
        let assignments = work.assignments.unwrap_or(UNROUTED);
        // Several rows that travel with the weights pass through the L1 cache, which only a wait clears.
        let is_input_early = work.is_input_early && (plan.rows == 1 || plan.has_panel);
        let params = params::VectorParams {
            product: work.product,
            norm: work.norm,
            is_input_early: is_input_early.into(),
            is_routed_early: work.is_routed_early.into(),
            has_panel: plan.has_panel.into(),
            team: plan.team,
            full_blocks: plan.full_blocks,
            block_tiles: plan.block_tiles,
            slices: plan.slices,
            slices_inverse: 256_u32.div_ceil(plan.slices),
            selections_inverse: (1_u32 << 31).div_ceil(assignments.selections),
            assignments,
            route: work.route.unwrap_or(NO_ROUTE),
        };
        let config = embedded::blocks(plan.blocks, plan.threads, plan.shared_bytes);
        // SAFETY: the kernel stays inside the product's shape, bounds each expert, and has the
        // shared memory that the plan laid out.
        Ok(unsafe { self.0.launch(stream, config, (params,)) }?)
    }
}

const UNROUTED: params::Assignments = params::Assignments {
    selected: ptr::null(),
    weights: ptr::null(),
    fault: ptr::null_mut(),
    selections: 1,
    experts: 0,
};

const NO_ROUTE: params::RouteParams = params::RouteParams {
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
