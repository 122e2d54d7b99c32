use mircuda::{Compiler, DeviceBuffer, Stream, bf16};

use super::grouping::Grouping;
use super::spec::Routed;
use crate::linear::finish::Ending;
use crate::linear::kernels::TileKernels;
use crate::linear::maps::Buffers;
use crate::linear::plan::{Device, Input, Problem, Tiles, Vector, VectorShape};
use crate::linear::rounding::Rounding;
use crate::linear::vector::{VectorKernel, VectorWork};
use crate::{Epilogue, Result, Weight, WeightLayout, embedded, params};

/// The groups of a sort, on the device.
pub(super) struct Groups {
    pub grouping: Grouping,
    pub list: *const params::Group,
    pub count: *const u32,
    /// Whether the last launch writes them.
    pub follows_sort: bool,
    /// How their rows were rounded to FP8, and where to.
    pub rounded: Option<(Rounding, params::Rounding)>,
}

/// A weight that has one matrix for each expert, with the kernels of its encoding.
#[derive(Debug)]
pub struct ExpertBank {
    weight: Weight,
    device: Device,
    project: VectorKernel,
    reduce: VectorKernel,
    tiles: TileKernels,
}

impl ExpertBank {
    /// Loads the kernels for `weight`, whose layout comes from [`WeightLayout::with_matrices`].
    pub fn new(compiler: &Compiler, weight: Weight) -> Result<Self> {
        let (device, packing) = (Device::of(compiler.context()), weight.layout().packing());
        let load = |name| {
            VectorKernel::load(
                compiler,
                name,
                [&embedded::SELECTED, &embedded::SELECTED_QUANTIZED, &embedded::SELECTED_NESTED],
                packing,
            )
        };
        Ok(Self {
            device,
            project: load("project")?,
            reduce: load("reduce")?,
            tiles: TileKernels::load(compiler, device, packing)?,
            weight,
        })
    }

    /// The experts' matrices.
    pub fn weight(&self) -> &Weight {
        &self.weight
    }

    /// Their shape, number and encoding.
    pub fn layout(&self) -> WeightLayout {
        self.weight.layout()
    }

    /// The launch of [`stream_project`](Self::stream_project), if there is one.
    pub(super) fn plan_project(&self, routed: Routed, has_norm: bool) -> Option<Vector> {
        let shape = self.token_shape(routed)?;
        let tiles = shape.tiles * routed.assignments.selections;
        Vector::new(self.device, VectorShape { tiles, has_norm, ..shape })
    }

    /// That of [`stream_reduce`](Self::stream_reduce).
    pub(super) fn plan_reduce(&self, routed: Routed) -> Option<Vector> {
        let shape = self.token_shape(routed)?;
        let slices = shape.slices * routed.assignments.selections;
        Vector::new(self.device, VectorShape { slices, starts_beside: true, ..shape })
    }

    /// One expert for each token, whose row starts at a multiple of 16 bytes.
    fn token_shape(&self, routed: Routed) -> Option<VectorShape> {
        let layout = self.layout();
        let shape =
            VectorShape::new(layout.rows().div_ceil(16), layout.columns(), layout.packing());
        (self.is_aligned() && !self.weight.has_column_order())
            .then_some(VectorShape { teams: routed.tokens, ..shape })
    }

    fn is_aligned(&self) -> bool {
        self.layout().columns().is_multiple_of(8) && self.weight.values.is_aligned_to(16)
    }

    /// Its product with `rows` aligned rows.
    pub(super) fn problem(&self, epilogue: Epilogue, rows: u32) -> Problem {
        let layout = self.layout();
        Problem {
            is_regular: epilogue.is_regular(layout),
            ..Problem::new(rows, layout, self.is_aligned())
        }
    }

    /// Enqueues each token's row times each of its experts, into a row for each assignment.
    ///
    /// # Safety
    ///
    /// `work` must be a product of its weight with an aligned row for each token, with assignments for them
    /// and an output row for each assignment. `plan` must have been made for those, and for any norm.
    pub(super) unsafe fn stream_project(
        &self,
        stream: &Stream,
        plan: Vector,
        work: VectorWork,
    ) -> Result<()> {
        // SAFETY: the plan has a team for each token, and the caller vouches for the rest.
        unsafe { self.project.launch(stream, plan, work) }
    }

    /// Enqueues each assignment's row times its expert, summed into a row for each token.
    ///
    /// # Safety
    ///
    /// `work` must be a product of its weight with an aligned row for each assignment, with an output row
    /// for each token and no norm. `plan` must have been made for those assignments.
    pub(super) unsafe fn stream_reduce(
        &self,
        stream: &Stream,
        plan: Vector,
        work: VectorWork,
    ) -> Result<()> {
        // SAFETY: the plan has a team for each token, and the caller vouches for the rest.
        unsafe { self.reduce.launch(stream, plan, work) }
    }

    /// Enqueues each group of sorted rows times its expert.
    ///
    /// # Safety
    ///
    /// `groups` must come from a sort with `grouping`, chosen for this bank and epilogue. The buffers
    /// must be aligned, apart, and hold the grouping's rows at this product's widths. Without
    /// `follows_sort`, the kernel before must wait for the sort before it lets this one start.
    pub(super) unsafe fn multiply_groups(
        &self,
        stream: &Stream,
        epilogue: Epilogue,
        Groups { grouping, list, count, follows_sort, rounded }: Groups,
        input: &DeviceBuffer<bf16>,
        output: &mut DeviceBuffer<bf16>,
    ) -> Result<()> {
        let product = params::Product {
            groups: list,
            group_count: count,
            follows_sort: follows_sort.into(),
            ..self.weight.product(stream, epilogue, input, output, grouping.rows)?
        };
        let (kind, rounding) =
            rounded.map_or((Input::Bf16, Rounding::NONE), |(it, place)| (it.input, place));
        let problem = Problem { input: kind, ..self.problem(epilogue, grouping.rows) };
        let plan = Tiles::grouped(self.device, problem, grouping.tokens, grouping.max_groups);
        let buffers = Buffers { rounding, ..Buffers::new(input, &self.weight, output) };
        // SAFETY: the plan's tiles are the grouping's, and the caller vouches for the rest.
        unsafe { self.tiles.launch(stream, plan, product, buffers, Ending::default()) }
    }
}
