use std::ptr;

use mircuda::{Compiler, DeviceBuffer, MemoryPool, Stream, TypedKernel, bf16, cuda_export};

use super::{Encoding, QuantizedRows, RowPacket, Weight, WeightLayout};
use crate::check::{self, Operand};
use crate::{InputScale, Result, embedded, params};

cuda_export!(PlaceKernel = "place_rows"(params: params::PlaceParams));
cuda_export!(RepackKernel = "repack_rows"(params: params::RepackParams));

/// Fills a [`Weight`] a few rows at a time, so that fusing and repacking need no second copy.
///
/// Rows are numbered as if the projections were stacked. In a gated weight, all gate rows come
/// before all up rows. Rows that are never written are zero.
#[derive(Debug)]
pub struct WeightBuilder {
    place: TypedKernel<PlaceKernel>,
    repack: TypedKernel<RepackKernel>,
    pool: MemoryPool,
    stream: Stream,
    weight: Weight,
    /// The matrix that is being written.
    matrix: u32,
    /// Empty, or an order for every matrix.
    column_orders: Vec<u32>,
}

/// Rows of one write that all lie in the gate half or in the up half.
struct Run {
    /// The rows of the write that come before it.
    skipped: usize,
    rows: u32,
    placement: params::Placement,
}

impl WeightBuilder {
    /// Allocates the weight.
    pub fn new(
        compiler: &Compiler,
        pool: &MemoryPool,
        stream: &Stream,
        layout: WeightLayout,
    ) -> Result<Self> {
        check::require(
            !layout.is_compact(),
            "the layout",
            layout,
            "plain until the weight is finished",
        )?;
        let [values, records, row_scales] = layout.lengths();
        let weight = Weight {
            records: (records > 0).then(|| pool.allocate(stream, records)).transpose()?,
            row_scales: (row_scales > 0).then(|| pool.allocate(stream, row_scales)).transpose()?,
            ..Weight::of_values(layout, pool.allocate(stream, values)?)
        };
        let module = compiler.load(&embedded::LOAD)?;
        Ok(Self {
            place: module.kernel()?,
            repack: module.kernel()?,
            pool: pool.clone(),
            stream: stream.clone(),
            weight,
            matrix: 0,
            column_orders: Vec::new(),
        })
    }

    /// The layout of the weight.
    pub fn layout(&self) -> WeightLayout {
        self.weight.layout
    }

    /// Directs the writes that follow to matrix number `index`. They start at matrix 0.
    pub fn select_matrix(&mut self, index: usize) -> Result<()> {
        check::at_most("the number of a matrix", index, self.weight.layout.matrices() - 1)?;
        self.matrix = index as u32;
        Ok(())
    }

    /// Enqueues a copy of whole rows of a BF16 weight, from `first_row` on.
    pub fn write_rows(&mut self, first_row: usize, rows: &DeviceBuffer<bf16>) -> Result<()> {
        let layout = self.weight.layout;
        check::require(layout.encoding() == Encoding::Dense, "the weight", layout, "BF16")?;
        self.place(first_row, rows, &mut self.weight.values.cast()?, layout.columns())
    }

    /// Uploads whole rows of a quantized weight, from `first_row` on, and enqueues their repacking.
    /// It waits for the stream, which [`write_packet`](Self::write_packet) does not.
    pub fn write_quantized(&mut self, first_row: usize, rows: &QuantizedRows) -> Result<()> {
        let (packet, words) = rows.pack(self.weight.layout)?;
        self.write_packet(first_row, packet, &self.pool.upload(&self.stream, &words)?)
    }

    /// Enqueues the repacking of the rows from `first_row` on, which `words` holds as a `packet`.
    pub fn write_packet(
        &mut self,
        first_row: usize,
        packet: RowPacket,
        words: &DeviceBuffer<u32>,
    ) -> Result<()> {
        let (layout, stream) = (self.weight.layout, &self.stream);
        check::require(packet.layout == layout, "the packet's layout", packet.layout, layout)?;
        packet.check_length(words.len())?;
        for run in self.runs(first_row, packet.rows)? {
            let base = stream.pointer(words)?;
            let [codes, scales, scale_codes, offsets, row_scales] =
                packet.offsets(run.skipped).map(|bytes| base.wrapping_byte_add(bytes));
            let params = params::RepackParams {
                codes,
                scales: scales.cast(),
                scale_codes: scale_codes.cast(),
                offsets: offsets.cast(),
                row_scales: row_scales.cast(),
                target: self.weight.params(stream)?,
                target_row_scales: self
                    .weight
                    .row_scales
                    .as_mut()
                    .map_or(Ok(ptr::null_mut()), |scales| stream.pointer_mut(scales))?,
                placement: run.placement,
                source_groups: layout.source_groups() as u32,
            };
            // SAFETY: each list that the encoding uses has the run's rows, which lie inside the
            // weight. Nothing else can reach the weight before `finish`.
            unsafe { self.repack.launch(stream, embedded::blocks(run.rows, 256, 0), (params,)) }?;
        }
        Ok(())
    }

    /// Enqueues a copy of the bias of the rows from `first_row` on.
    pub fn write_bias(&mut self, first_row: usize, bias: &DeviceBuffer<bf16>) -> Result<()> {
        let rows = self.weight.layout.total_rows() as usize;
        let mut target = match &self.weight.bias {
            Some(target) => target.view(..)?,
            None => self.weight.bias.insert(self.pool.allocate(&self.stream, rows)?).view(..)?,
        };
        self.place(first_row, bias, &mut target, 1)
    }

    /// Declares that column `j` of the rows multiplies input feature `order[j]`.
    pub fn set_column_order(&mut self, order: &[u32]) -> Result<()> {
        let mut sorted = order.to_vec();
        sorted.sort_unstable();
        let is_valid = sorted.into_iter().eq(0..self.weight.layout.columns());
        check::require(
            is_valid,
            "the column order",
            "not a permutation",
            "each input feature once",
        )?;
        if self.column_orders.is_empty() {
            self.column_orders =
                Vec::from_iter(0..order.len() as u32).repeat(self.weight.layout.matrices());
        }
        self.column_orders[self.matrix as usize * order.len()..][..order.len()]
            .copy_from_slice(order);
        Ok(())
    }

    /// Lets products of an FP8 weight round their inputs to FP8 too, for tensor cores that are twice as fast.
    ///
    /// On the tuned path they do so in deterministic mode, and else where they have rows enough to gain by it.
    /// A [`Linear`](crate::Linear) then needs scratch with room for its input. Inputs stay BF16 for a weight
    /// with a column order, with groups below 128, or with rows that are no multiple of 16 long.
    pub fn set_input_scale(&mut self, scale: InputScale) -> Result<()> {
        let layout = self.weight.layout;
        check::require(
            matches!(layout.encoding(), Encoding::Fp8 { .. }),
            "the weight",
            layout,
            "FP8",
        )?;
        if let InputScale::Fixed(scale) = scale {
            check::positive("the scale of the inputs", scale)?;
        }
        self.weight.input_scale = Some(scale);
        Ok(())
    }

    /// Waits for the copies.
    pub fn finish(self) -> Result<Weight> {
        self.stream.synchronize()?;
        self.finish_without_waiting()
    }

    /// Ends the weight while its copies may still run, so that a loader can go on to the next.
    /// A weight with a column order waits even here, to upload it.
    pub fn finish_without_waiting(mut self) -> Result<Weight> {
        if !self.column_orders.is_empty() {
            self.weight.column_order = Some(self.pool.upload(&self.stream, &self.column_orders)?);
        }
        Ok(self.weight)
    }

    fn runs(&self, first_row: usize, rows: usize) -> Result<Vec<Run>> {
        let layout = self.weight.layout;
        let (halves, half_rows) = (1 + usize::from(layout.is_gated()), layout.output_features());
        let end = first_row.saturating_add(rows);
        check::at_most("the end of the written rows", end, halves * half_rows)?;
        let runs = (0..halves).filter_map(|half| {
            let rows = first_row.max(half * half_rows)..end.min((half + 1) * half_rows);
            let placement = params::Placement {
                matrix_row: self.matrix * layout.matrix_rows(),
                first_row: (rows.start - half * half_rows) as u32,
                is_gated: layout.is_gated().into(),
                half: half as u32,
            };
            (!rows.is_empty()).then(|| Run {
                skipped: rows.start - first_row,
                rows: rows.len() as u32,
                placement,
            })
        });
        Ok(runs.collect())
    }

    fn place(
        &self,
        first_row: usize,
        source: &DeviceBuffer<bf16>,
        target: &mut DeviceBuffer<bf16>,
        columns: u32,
    ) -> Result<()> {
        for Run { skipped, rows, placement } in
            self.runs(first_row, Operand("rows", source).rows(columns)? as usize)?
        {
            let source = source.view(skipped * columns as usize..)?;
            let (source, target) =
                (self.stream.pointer(&source)?, self.stream.pointer_mut(target)?);
            let params = params::PlaceParams { source, target, placement, columns };
            // SAFETY: the run lies inside the source, and inside one half of the target, which has
            // the layout's padded number of rows.
            unsafe { self.place.launch(&self.stream, embedded::blocks(rows, 256, 0), (params,)) }?;
        }
        Ok(())
    }
}
