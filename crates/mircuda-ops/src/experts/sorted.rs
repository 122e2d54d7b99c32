//! The path for many tokens: sort the rows by expert, so that each expert is read once.

use mircuda::{Compiler, DeviceBuffer, MemoryPool, Stream, TypedKernel, bf16, cuda_export};

use super::grouping::Grouping;
use super::{ExpertBank, ExpertsSpec, Routed};
use crate::linear::plan::Device;
use crate::{Epilogue, NormWeight, Result, WeightLayout, images, params};

cuda_export!(SortKernel = "sort_assignments"(params: params::SortParams));
cuda_export!(MoveKernel = "move_rows"(params: params::MoveParams));
cuda_export!(CombineKernel = "combine_rows"(params: params::CombineParams));

/// What memory can deliver while the rows of a decode step are sorted and moved.
const PREFETCHED_BYTES: usize = 12 << 20;
const GROUP_WORDS: usize = size_of::<params::Group>() / size_of::<u32>();

#[derive(Debug)]
pub(super) struct Sorter {
    device: Device,
    sort: TypedKernel<SortKernel>,
    shuffle: TypedKernel<MoveKernel>,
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
}

/// The bytes of a sorter's scratch.
pub(super) fn scratch_bytes(spec: ExpertsSpec) -> usize {
    let Grouping { rows, max_groups, .. } = Grouping::largest(spec.assignments(), spec.experts);
    let words = spec.assignments() as usize + max_groups as usize * GROUP_WORDS;
    2 * rows as usize * spec.width as usize * size_of::<bf16>() + words * size_of::<u32>()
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
        Ok(Self {
            device: Device::of(compiler.context()),
            sort: images::load_dependent(compiler, &images::SORT, "sort_assignments")?,
            shuffle: images::load_dependent(compiler, &images::SHUFFLE, "move_rows")?,
            combine: images::load_dependent(compiler, &images::SHUFFLE, "combine_rows")?,
            positions: pool.allocate(stream, spec.assignments() as usize)?,
            groups: pool.allocate(stream, 1 + max_groups as usize * GROUP_WORDS)?,
            rows: [rows()?, rows()?],
        })
    }

    /// Scratch for the path that sorts nothing.
    pub fn scratch(&self, len: usize) -> Result<DeviceBuffer<bf16>> {
        Ok(self.rows[0].view(..len)?)
    }

    /// Enqueues the sort, for the `products` that will follow.
    ///
    /// # Safety
    ///
    /// `routed` must describe live buffers, and with each product fit the spec of this sorter.
    pub unsafe fn sort<'a>(
        &'a mut self,
        stream: &'a Stream,
        routed: Routed,
        products: &[(&ExpertBank, Epilogue)],
    ) -> Result<Sorted<'a>> {
        let (count, assignments) = (routed.count(), routed.assignments);
        let problems: Vec<_> =
            products.iter().map(|(bank, epilogue)| bank.problem(*epilogue, count)).collect();
        let grouping = Grouping::choose(self.device, count, assignments.experts, &problems);
        let group_count = stream.pointer_mut(&mut self.groups)?;
        let params = params::SortParams {
            assignments,
            positions: stream.pointer_mut(&mut self.positions)?,
            groups: group_count.wrapping_add(1).cast(),
            group_count,
            count,
            group_rows: grouping.tokens,
            alignment: grouping.alignment,
        };
        // SAFETY: the kernel bounds each expert, and the buffers hold the largest grouping.
        unsafe { self.sort.launch(stream, images::blocks(1, 1024, 0), (params,)) }?;
        Ok(Sorted { sorter: self, stream, routed, grouping })
    }
}

/// Every method needs a bank and an epilogue that were given to the sort. A buffer must have a row
/// of the bank's width for each token or assignment, as its order says.
impl Sorted<'_> {
    /// Brings in the rows of `source`, normed and in the bank's column order.
    ///
    /// # Safety
    ///
    /// As above.
    pub unsafe fn gather(
        &mut self,
        source: &DeviceBuffer<bf16>,
        source_order: params::RowOrder,
        norm: Option<&NormWeight>,
        bank: &ExpertBank,
    ) -> Result<()> {
        let (features, mut target) = (bank.layout().columns(), self.sorter.rows[1].view(..)?);
        let expert_bytes = bank.weight().values.len() / bank.layout().matrices();
        let Routed { tokens, assignments } = self.routed;
        let part = (PREFETCHED_BYTES / assignments.selections as usize).min(expert_bytes)
            / tokens as usize;
        let is_decode = self.grouping.tokens <= 32 && source_order != params::ROW_OF_POSITION;
        let params = params::MoveParams {
            bank: self.stream.pointer(&bank.weight().values)?,
            expert_bytes: expert_bytes as u64,
            prefetched_bytes: if is_decode { part as u32 } else { 0 },
            orders: params::optional(self.stream, bank.weight().column_order.as_ref())?,
            norm: NormWeight::params(norm, self.stream, features)?,
            source_order,
            ..self.moving(source, &mut target, features)?
        };
        // SAFETY: positions lie inside the scratch, and each order is a permutation of a row.
        unsafe {
            self.sorter.shuffle.launch(
                self.stream,
                images::blocks(self.routed.count(), 256, 0),
                (params,),
            )
        }?;
        self.sorter.rows.reverse();
        Ok(())
    }

    /// Puts the current rows in the bank's column order, if it has one.
    ///
    /// # Safety
    ///
    /// As above, and the current rows must be as wide as the bank's input.
    pub unsafe fn reorder_columns(&mut self, bank: &ExpertBank) -> Result<()> {
        if !bank.weight().has_column_order() {
            return Ok(());
        }
        // SAFETY: the current rows lie at their positions.
        unsafe { self.gather(&self.sorter.rows[0].view(..)?, params::ROW_OF_POSITION, None, bank) }
    }

    /// # Safety
    ///
    /// As above.
    pub unsafe fn multiply(&mut self, bank: &ExpertBank, epilogue: Epilogue) -> Result<()> {
        let group_count = self.stream.pointer(&self.sorter.groups)?;
        let groups = (self.grouping, group_count.wrapping_add(1).cast(), group_count);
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
        let params = params::MoveParams { target_order: params::ROW_OF_ASSIGNMENT, ..moving };
        // SAFETY: positions lie inside the scratch, and the output has a row for each assignment.
        Ok(unsafe {
            self.sorter.shuffle.launch(
                self.stream,
                images::blocks(self.routed.count(), 256, 0),
                (params,),
            )
        }?)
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
            self.sorter.combine.launch(self.stream, images::blocks(tokens, 256, 0), (params,))
        }?)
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
            features,
        })
    }
}
