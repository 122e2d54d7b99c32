//! The second launch of a split product: see `kernels/linear/finish.cuh`.

use mircuda::{Compiler, LaunchConfig, Stream, TypedKernel, cuda_export};

use super::plan::{Device, Plan, Tiles};
use crate::norm::MAX_NORM_THREADS;
use crate::{NormedOutput, Result, embedded, params};

cuda_export!(FinishSignature = "finish_product"(params: params::FinishParams));
cuda_export!(RoundingFinish = "finish_and_round"(params: params::FinishParams, next: params::RoundParams));

const OUTPUTS_A_THREAD: u32 = 8;
/// Those of a block that takes only a part of its row.
const PART_THREADS: u32 = 128;
const MAX_ROW_THREADS: u32 = 1024;

/// What becomes of a product's whole rows for the next one.
#[derive(Clone, Copy)]
pub(crate) enum Sequel {
    Norm(params::NormedOutput),
    /// Its input is the product's output.
    Round(params::RoundParams),
}

/// What the launch does beside adding the parts.
#[derive(Clone, Copy, Default)]
pub(crate) struct Ending {
    pub sequel: Option<Sequel>,
    /// Whether it must give the bits that whole tiles would.
    pub is_deterministic: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Finisher {
    multiprocessors: u32,
    plain: TypedKernel<FinishSignature>,
    /// Absent on the portable path.
    in_cluster: Option<TypedKernel<FinishSignature>>,
    rounding: TypedKernel<RoundingFinish>,
}

impl Finisher {
    pub fn load(compiler: &Compiler, device: Device) -> Result<Self> {
        let load = |image, symbol| embedded::load_dependent(compiler, image, symbol);
        let in_cluster = || load(&embedded::FINISH_IN_CLUSTER, "finish_in_cluster");
        Ok(Self {
            multiprocessors: device.multiprocessors,
            plain: load(&embedded::FINISH, "finish_product")?,
            in_cluster: device.has_warpgroups.then(in_cluster).transpose()?,
            rounding: embedded::load_dependent(compiler, &embedded::FINISH, "finish_and_round")?,
        })
    }

    /// Whether the plan ends in a kernel that can also norm rows of `features`. In deterministic mode, that
    /// must have the threads of a norm's own kernel.
    pub fn can_norm(plan: Plan, features: u32, is_deterministic: bool) -> bool {
        let threads = if is_deterministic { MAX_NORM_THREADS } else { MAX_ROW_THREADS };
        matches!(plan, Plan::Tiles(tiles) if tiles.needs_finish())
            && features <= threads * OUTPUTS_A_THREAD
    }

    /// # Safety
    ///
    /// The last launch must have been that of `plan`, for this product and split. A sequel must have been
    /// checked against whole rows of the product's, be aligned, and suit [`Self::can_norm`].
    pub unsafe fn launch(
        &self,
        stream: &Stream,
        plan: Tiles,
        (product, split): (params::Product, params::TileSplit),
        Ending { sequel, is_deterministic }: Ending,
    ) -> Result<()> {
        let params = params::FinishParams {
            product,
            split,
            normed: NormedOutput::NONE,
            tile_tokens: plan.division().tokens,
            rounds_twice: (is_deterministic && matches!(plan, Tiles::Warpgroup(_))).into(),
        };
        let (rows, threads) =
            (product.epilogue.rows, product.epilogue.output_features / OUTPUTS_A_THREAD);
        let blocks = |count, threads| LaunchConfig {
            grid: (count, rows, 1),
            ..embedded::blocks(1, threads, 0)
        };
        let parts = threads.div_ceil(PART_THREADS);
        let threads = threads.next_multiple_of(32);
        let (in_parts, whole) = (blocks(parts, threads.min(PART_THREADS)), blocks(1, threads));
        let in_cluster = self
            .in_cluster
            .as_ref()
            .filter(|_| parts > 1 && rows * parts <= 2 * self.multiprocessors);
        // SAFETY: it reads the parts that were just written. Only an aligned output with a regular
        // epilogue is given scratch to split in.
        Ok(unsafe {
            match (sequel, in_cluster) {
                (None, _) => self.plain.launch(stream, in_parts, (params,)),
                (Some(Sequel::Round(next)), _) => {
                    self.rounding.launch(stream, whole, (params, next))
                }
                (Some(Sequel::Norm(normed)), None) => {
                    self.plain.launch(stream, whole, (params::FinishParams { normed, ..params },))
                }
                (Some(Sequel::Norm(normed)), Some(kernel)) => {
                    let params = params::FinishParams { normed, ..params };
                    kernel.clone().with_cluster((parts, 1, 1)).launch(stream, in_parts, (params,))
                }
            }
        }?)
    }
}
