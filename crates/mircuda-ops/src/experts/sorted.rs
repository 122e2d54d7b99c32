//! The path for many tokens: sort the rows by expert, so that each expert is read once.

use std::mem;

use mircuda::{Compiler, DeviceBuffer, MemoryPool, Stream, TypedKernel, bf16, cuda_export};

use super::ExpertBank;
use super::bank::Groups;
use super::grouping::Grouping;
use super::spec::{ExpertsSpec, Routed};
use crate::linear::plan::Device;
use crate::linear::rounding::Rounding;
use crate::norm::row_blocks;
use crate::{Epilogue, NormWeight, Result, WeightLayout, embedded, params};

cuda_export!(SortKernel = "sort_assignments"(params: params::SortParams));
cuda_export!(SortRowsKernel = "sort_rows"(params: params::SortRowsParams));
cuda_export!(MoveKernel = "move_rows"(params: params::MoveParams));
cuda_export!(CombineKernel = "combine_rows"(params: params::CombineParams));

/// What memory can deliver while the rows of a decode step are sorted and moved.
const PREFETCHED_BYTES: usize = 12 << 20;
/// From here on, a block for each token fills the GPU, and its row is read once for all its experts.
const MIN_COPIED_TOKENS: u32 = 512;
/// The most that `kernels/experts/sort_rows.cu` takes.
const MAX_COUNTED_ROWS: u32 = 1024;
/// Smaller tiles wait for memory, so FP8 inputs would only add a launch.
const MIN_ROUNDED_TOKENS: u32 = 128;
const GROUP_WORDS: usize = size_of::<params::Group>() / size_of::<u32>();

#[derive(Debug)]
pub(super) struct Sorter {
    pub is_deterministic: bool,
    device: Device,
    sort: TypedKernel<SortKernel>,
    sort_rows: TypedKernel<SortRowsKernel>,
    shuffle: TypedKernel<MoveKernel>,
    /// The same into FP8. The portable path has none.
    round: Option<TypedKernel<MoveKernel>>,
    combine: TypedKernel<CombineKernel>,
    positions: DeviceBuffer<u32>,
    /// Their count, and then the groups.
    groups: DeviceBuffer<u32>,
    /// The first holds the current sorted rows, and each step writes the second and swaps them.
    rows: [DeviceBuffer<bf16>; 2],
}

/// Assignments that have been sorted, and their rows on their way through products.
pub(super) struct Sorted<'a> {
    sorter: &'a mut Sorter,
    stream: &'a Stream,
    routed: Routed,
    grouping: Grouping,
    /// Whether the last launch writes the groups.
    follows_sort: bool,
    /// Present while the current rows are FP8.
    rounded: Option<(Rounding, params::Rounding)>,
}

impl ExpertsSpec {
    /// The device memory that [`Experts::prepare`](super::Experts::prepare) allocates.
    pub fn scratch_bytes(&self) -> usize {
        let Grouping { rows, max_groups, .. } = Grouping::largest(self.assignments(), self.experts);
        let words = self.assignments() as usize + max_groups as usize * GROUP_WORDS;
        2 * rows as usize * self.width as usize * size_of::<bf16>() + words * size_of::<u32>()
    }
}

impl Sorter {
    pub fn prepare(
        compiler: &Compiler,
        pool: &MemoryPool,
        stream: &Stream,
        spec: ExpertsSpec,
    ) -> Result<Self> {
        let Grouping { rows, max_groups, .. } = Grouping::largest(spec.assignments(), spec.experts);
        let rows = || pool.allocate(stream, rows as usize * spec.width as usize);
        let device = Device::of(compiler.context());
        let round = || embedded::load_dependent(compiler, &embedded::ROUNDING, "move_rounded_rows");
        Ok(Self {
            is_deterministic: false,
            device,
            round: device.has_warpgroups.then(round).transpose()?,
            sort: embedded::load_dependent(compiler, &embedded::SORT, "sort_assignments")?,
            sort_rows: embedded::load_dependent(compiler, &embedded::SORT_ROWS, "sort_rows")?,
            shuffle: embedded::load_dependent(compiler, &embedded::SHUFFLE, "move_rows")?,
            combine: embedded::load_dependent(compiler, &embedded::SHUFFLE, "combine_rows")?,
            positions: pool.allocate(stream, spec.assignments() as usize)?,
            groups: pool.allocate(stream, 1 + max_groups as usize * GROUP_WORDS)?,
            rows: [rows()?, rows()?],
        })
    }

    /// Scratch for the path that sorts nothing.
    pub fn scratch(&self, len: usize) -> Result<DeviceBuffer<bf16>> {
        Ok(self.rows[0].view(..len)?)
    }

    /// Enqueues the sort for the `products` that will follow, and brings in the rows of `source`,
    /// normed and as the first one takes them.
    ///
    /// # Safety
    ///
    /// `routed` must describe live buffers, and with each product fit the spec of this sorter.
    /// `source` must have a row of the first one's input for each token or assignment, as `order` says.
    pub unsafe fn sort<'a>(
        &'a mut self,
        stream: &'a Stream,
        routed: Routed,
        (source, order, norm): (&DeviceBuffer<bf16>, params::RowOrder, Option<&NormWeight>),
        products: &[(&ExpertBank, Epilogue)],
    ) -> Result<Sorted<'a>> {
        let (count, assignments, bank) = (routed.count(), routed.assignments, products[0].0);
        let problems: Vec<_> =
            products.iter().map(|(bank, epilogue)| bank.problem(*epilogue, count)).collect();
        let grouping = Grouping::choose(self.device, count, assignments.experts, &problems);
        let group_count = stream.pointer_mut(&mut self.groups)?;
        let sort = params::SortParams {
            assignments,
            positions: stream.pointer_mut(&mut self.positions)?,
            groups: group_count.wrapping_add(1).cast(),
            group_count,
            count,
            group_rows: grouping.tokens,
            alignment: grouping.alignment,
        };
        let mut sorted =
            Sorted { sorter: self, stream, routed, grouping, follows_sort: false, rounded: None };
        let moving = sorted.gathering(source, order, norm, bank)?;
        // Its first block needs a thread for each expert.
        let config = row_blocks(count + 1, moving.features.max(assignments.experts * 8));
        sorted.follows_sort = count <= MAX_COUNTED_ROWS
            && grouping.alignment == 1
            && assignments.experts <= config.block.0
            && moving.orders.is_null()
            && sorted.rounded.is_none();
        // SAFETY: the kernels bound each expert, and the buffers hold the largest grouping. The
        // limits of the first were just checked.
        unsafe {
            if sorted.follows_sort {
                let params = params::SortRowsParams { sort, move_: moving };
                sorted.sorter.sort_rows.launch(stream, config, (params,))?;
            } else {
                sorted.sorter.sort.launch(stream, embedded::blocks(1, 1024, 0), (sort,))?;
                sorted.move_rows(moving)?;
            }
        }
        sorted.sorter.rows.reverse();
        Ok(sorted)
    }
}

/// Every method needs a bank and an epilogue that were given to the sort. A buffer must have a row
/// of the bank's width for each token or assignment.
impl Sorted<'_> {
    /// Puts the current rows in the bank's column order, or rounds them to FP8, if it takes them so.
    ///
    /// # Safety
    ///
    /// As above, and the current rows must be as wide as the bank's input.
    pub unsafe fn prepare_for(&mut self, bank: &ExpertBank) -> Result<()> {
        if !bank.weight().has_column_order() && self.rounding(bank).is_none() {
            return Ok(());
        }
        let moving =
            self.gathering(&self.sorter.rows[0].view(..)?, params::ROW_OF_POSITION, None, bank)?;
        // SAFETY: the current rows lie at their positions.
        unsafe { self.move_rows(moving) }?;
        self.sorter.rows.reverse();
        Ok(())
    }

    /// # Safety
    ///
    /// As above.
    pub unsafe fn multiply(&mut self, bank: &ExpertBank, epilogue: Epilogue) -> Result<()> {
        let count = self.stream.pointer(&self.sorter.groups)?;
        let (list, follows_sort) =
            (count.wrapping_add(1).cast(), mem::take(&mut self.follows_sort));
        let groups = Groups {
            grouping: self.grouping,
            list,
            count,
            follows_sort,
            rounded: self.rounded.take(),
        };
        let [input, output] = &mut self.sorter.rows;
        // SAFETY: these are the sort's groups, and both halves of the scratch fit the spec's width.
        unsafe { bank.multiply_groups(self.stream, epilogue, groups, input, output) }?;
        self.sorter.rows.reverse();
        Ok(())
    }

    /// Writes the current rows, of `features` each, in the order of the assignments.
    ///
    /// # Safety
    ///
    /// As above.
    pub unsafe fn scatter(self, features: u32, output: &mut DeviceBuffer<bf16>) -> Result<()> {
        let moving = self.moving(&self.sorter.rows[0], output, features)?;
        let moving = params::MoveParams { target_order: params::ROW_OF_ASSIGNMENT, ..moving };
        // SAFETY: the output has a row for each assignment.
        unsafe { self.move_rows(moving) }
    }

    /// Sums each token's current rows with their weights, and applies the scale and residual.
    ///
    /// # Safety
    ///
    /// As above, and the assignments must have weights. `normed` must have been checked against
    /// `output`.
    pub unsafe fn combine(
        self,
        layout: WeightLayout,
        epilogue: Epilogue,
        output: &mut DeviceBuffer<bf16>,
        normed: params::NormedOutput,
    ) -> Result<()> {
        let (output, tokens) = (self.stream.pointer_mut(output)?, self.routed.tokens);
        let params::Epilogue { scale, keep, .. } = epilogue.params(output, tokens, layout);
        let params = params::CombineParams {
            source: self.stream.pointer(&self.sorter.rows[0])?,
            output,
            normed,
            assignments: self.routed.assignments,
            positions: self.stream.pointer(&self.sorter.positions)?,
            features: layout.outputs(),
            scale,
            keep,
        };
        // SAFETY: positions lie inside the scratch, and the output has a row for each token.
        Ok(unsafe {
            self.sorter.combine.launch(self.stream, row_blocks(tokens, params.features), (params,))
        }?)
    }

    /// # Safety
    ///
    /// The source and the target must have the rows that their orders name.
    unsafe fn move_rows(&self, params: params::MoveParams) -> Result<()> {
        let rows = self.routed.count() / params.copies;
        let (kernel, config) = match self.sorter.round.as_ref().filter(|_| self.rounded.is_some()) {
            Some(round) => (round, Rounding::blocks(rows, params.features)),
            None => (&self.sorter.shuffle, row_blocks(rows, params.features)),
        };
        // SAFETY: positions lie inside the scratch, and each column order is a permutation of a row.
        Ok(unsafe { kernel.launch(self.stream, config, (params,)) }?)
    }

    fn rounding(&self, bank: &ExpertBank) -> Option<Rounding> {
        let gains = self.sorter.is_deterministic || self.grouping.tokens >= MIN_ROUNDED_TOKENS;
        Rounding::of(self.sorter.device, bank.weight()).filter(|_| gains)
    }

    /// A move into the spare scratch, of the input of `bank`.
    fn gathering(
        &mut self,
        source: &DeviceBuffer<bf16>,
        source_order: params::RowOrder,
        norm: Option<&NormWeight>,
        bank: &ExpertBank,
    ) -> Result<params::MoveParams> {
        let (weight, features) = (bank.weight(), bank.layout().columns());
        let expert_bytes = weight.values.len() / bank.layout().matrices();
        let Routed { tokens, assignments: params::Assignments { selections, .. } } = self.routed;
        let part = (PREFETCHED_BYTES / selections as usize).min(expert_bytes) / tokens as usize;
        let is_decode = self.grouping.tokens <= 32 && source_order != params::ROW_OF_POSITION;
        let is_shared = source_order == params::ROW_OF_TOKEN && !weight.has_column_order();
        let mut target = self.sorter.rows[1].view(..)?;
        let place = |it: Rounding| {
            it.params(self.stream, self.grouping.rows, &mut target).map(|place| (it, place))
        };
        self.rounded = self.rounding(bank).map(place).transpose()?;
        Ok(params::MoveParams {
            rounding: self.rounded.map_or(Rounding::NONE, |(_, place)| place),
            copies: if is_shared && tokens >= MIN_COPIED_TOKENS { selections } else { 1 },
            bank: self.stream.pointer(&weight.values)?,
            expert_bytes: expert_bytes as u64,
            prefetched_bytes: if is_decode { part as u32 } else { 0 },
            orders: params::optional(self.stream, weight.column_order.as_ref())?,
            norm: NormWeight::params(norm, self.stream, features)?,
            source_order,
            ..self.moving(source, &mut target, features)?
        })
    }

    /// A plain move from sorted rows to sorted rows.
    fn moving(
        &self,
        source: &DeviceBuffer<bf16>,
        target: &mut DeviceBuffer<bf16>,
        features: u32,
    ) -> Result<params::MoveParams> {
        Ok(params::MoveParams {
            source: self.stream.pointer(source)?,
            target: self.stream.pointer_mut(target)?,
            assignments: self.routed.assignments,
            positions: self.stream.pointer(&self.sorter.positions)?,
            orders: std::ptr::null(),
            bank: std::ptr::null(),
            expert_bytes: 0,
            prefetched_bytes: 0,
            norm: NormWeight::NONE,
            source_order: params::ROW_OF_POSITION,
            target_order: params::ROW_OF_POSITION,
            rounding: Rounding::NONE,
            copies: 1,
            features,
        })
    }
}
