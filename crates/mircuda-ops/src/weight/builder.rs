use mircuda::{Compiler, DeviceBuffer, MemoryPool, Stream, TypedKernel, bf16, cuda_export};

use super::{Weight, WeightLayout};
use crate::check::{self, Operand};
use crate::{Result, images, params};

cuda_export!(PlaceKernel = "place_rows"(params: params::PlaceParams));

/// Fills a [`Weight`] a few rows at a time, so that fusing projections needs no second copy.
///
/// Rows are numbered as if the projections were stacked. In a gated weight, all gate rows come
/// before all up rows. Rows that are never written are zero.
#[derive(Debug)]
pub struct WeightBuilder {
    place: TypedKernel<PlaceKernel>,
    pool: MemoryPool,
    stream: Stream,
    weight: Weight,
}

impl WeightBuilder {
    /// Allocates the weight.
    pub fn new(
        compiler: &Compiler,
        pool: &MemoryPool,
        stream: &Stream,
        layout: WeightLayout,
    ) -> Result<Self> {
        let values = pool.allocate(stream, layout.rows() as usize * layout.input_features())?;
        Ok(Self {
            place: compiler.load(&images::ROWS)?.kernel()?,
            pool: pool.clone(),
            stream: stream.clone(),
            weight: Weight { layout, values, bias: None },
        })
    }

    /// Enqueues a copy of whole rows, from `first_row` on.
    pub fn write_rows(&mut self, first_row: usize, rows: &DeviceBuffer<bf16>) -> Result<()> {
        let mut target = self.weight.values.view(..)?;
        self.place(first_row, rows, &mut target, self.weight.layout.columns())
    }

    /// Enqueues a copy of the bias of the rows from `first_row` on.
    pub fn write_bias(&mut self, first_row: usize, bias: &DeviceBuffer<bf16>) -> Result<()> {
        let rows = self.weight.layout.rows() as usize;
        let mut target = match &self.weight.bias {
            Some(target) => target.view(..)?,
            None => self.weight.bias.insert(self.pool.allocate(&self.stream, rows)?).view(..)?,
        };
        self.place(first_row, bias, &mut target, 1)
    }

    /// Waits for the copies.
    pub fn finish(self) -> Result<Weight> {
        self.stream.synchronize()?;
        Ok(self.weight)
    }

    fn place(
        &self,
        first_row: usize,
        source: &DeviceBuffer<bf16>,
        target: &mut DeviceBuffer<bf16>,
        columns: u32,
    ) -> Result<()> {
        let layout = self.weight.layout;
        let (halves, half_rows) = (1 + usize::from(layout.is_gated()), layout.output_features());
        let end = first_row.saturating_add(Operand("rows", source).rows(columns)? as usize);
        check::at_most("the end of the written rows", end, halves * half_rows)?;

        for half in 0..halves {
            let rows = first_row.max(half * half_rows)..end.min((half + 1) * half_rows);
            if rows.is_empty() {
                continue;
            }
            let source = source.view((rows.start - first_row) * columns as usize..)?;
            let params = params::PlaceParams {
                source: self.stream.pointer(&source)?,
                target: self.stream.pointer_mut(target)?,
                first_row: (rows.start - half * half_rows) as u32,
                columns,
                is_gated: layout.is_gated().into(),
                half: half as u32,
            };
            let config = images::blocks(rows.len() as u32, 256, 0);
            // SAFETY: the rows lie inside the source, and inside one half of the target, which has
            // the layout's padded number of rows.
            unsafe { self.place.launch(&self.stream, config, (params,)) }?;
        }
        Ok(())
    }
}
