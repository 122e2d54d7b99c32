//! Moves a checkpoint's tensors to the device through one small staging buffer.

use std::sync::Arc;

use bytemuck::Pod;
use libmir_models::{Checkpoint, MatrixSpec, NormSpec, ProjectionSpec, RopeSpec, VectorSpec};
use mircuda::{DeviceBuffer, bf16};
use mircuda_ops::{
    Epilogue, Linear, NormWeight, RopeTable, StagedBuffer, Weight, WeightBuilder, WeightLayout,
};

use super::Projection;
use crate::{CudaBackend, Error, Result};

/// 16 MiB: long enough to hide the cost of a copy's launch, and quick to pin.
const STAGED_VALUES: usize = 8 << 20;

/// How the projections of one input form one weight.
#[derive(Clone, Copy)]
pub(super) enum Fusion {
    Stacked,
    /// A gate and an up projection.
    Gated,
}

pub(super) struct Loader<'a> {
    backend: &'a CudaBackend,
    checkpoint: &'a Checkpoint,
    staging: StagedBuffer<bf16>,
    progress: &'a mut dyn FnMut(u64, u64),
    done: u64,
    total: u64,
    device_bytes: usize,
}

impl<'a> Loader<'a> {
    pub fn new(
        backend: &'a CudaBackend,
        checkpoint: &'a Checkpoint,
        progress: &'a mut dyn FnMut(u64, u64),
    ) -> Result<Self> {
        let spec = checkpoint.spec();
        let chunks = spec.matrices().map(|matrix| chunk_rows(matrix) * matrix.columns);
        let staging =
            StagedBuffer::new(backend.pool(), backend.stream(), chunks.max().unwrap_or(0))?;
        Ok(Self {
            backend,
            checkpoint,
            staging,
            progress,
            done: 0,
            total: spec.parameter_count(),
            device_bytes: 0,
        })
    }

    /// The memory of all that has been loaded.
    pub fn device_bytes(&self) -> usize {
        self.device_bytes
    }

    pub fn matrix(&mut self, spec: &MatrixSpec) -> Result<Arc<Weight>> {
        let mut builder = self.builder(WeightLayout::new(spec.rows, spec.columns)?)?;
        self.copy_rows(spec, &mut builder, 0)?;
        Ok(Arc::new(builder.finish()?))
    }

    pub fn projection(
        &mut self,
        parts: &[&ProjectionSpec],
        fusion: Fusion,
        epilogue: Epilogue,
    ) -> Result<Projection> {
        let (rows, columns) =
            (parts.iter().map(|part| part.weight.rows).sum::<usize>(), parts[0].weight.columns);
        let mut builder = self.builder(match fusion {
            Fusion::Stacked => WeightLayout::new(rows, columns)?,
            Fusion::Gated => WeightLayout::gated(rows / 2, columns)?,
        })?;
        let mut first_row = 0;
        for part in parts {
            self.copy_rows(&part.weight, &mut builder, first_row)?;
            if let Some(bias) = &part.bias {
                builder.write_bias(first_row, &self.vector(bias, bf16::from_f32)?)?;
            }
            first_row += part.weight.rows;
        }
        self.compile(Arc::new(builder.finish()?), epilogue)
    }

    pub fn compile(&self, weight: Arc<Weight>, epilogue: Epilogue) -> Result<Projection> {
        Ok(Projection {
            linear: Linear::compile(self.backend.compiler(), weight.layout(), epilogue)?,
            weight,
        })
    }

    pub fn norm(&mut self, spec: &NormSpec) -> Result<NormWeight> {
        let values = self.vector(&spec.weight, bf16::from_f32)?;
        Ok(NormWeight::new(values, spec.epsilon)?.with_offset(spec.offset))
    }

    pub fn optional_norm(&mut self, spec: Option<&NormSpec>) -> Result<Option<NormWeight>> {
        spec.map(|spec| self.norm(spec)).transpose()
    }

    pub fn rope(&self, spec: &RopeSpec) -> Result<RopeTable> {
        Ok(RopeTable::new(
            self.backend.pool(),
            self.backend.stream(),
            &spec.frequencies(),
            spec.amplitude(),
        )?)
    }

    pub fn vector<T: Pod>(
        &mut self,
        spec: &VectorSpec,
        convert: fn(f32) -> T,
    ) -> Result<DeviceBuffer<T>> {
        let values: Vec<T> = self.checkpoint.vector(spec)?.into_iter().map(convert).collect();
        let buffer = self.backend.pool().upload(self.backend.stream(), &values)?;
        self.device_bytes += buffer.bytes();
        self.advance(spec.len);
        Ok(buffer)
    }

    fn builder(&mut self, layout: WeightLayout) -> Result<WeightBuilder> {
        self.device_bytes += layout.bytes();
        Ok(WeightBuilder::new(
            self.backend.compiler(),
            self.backend.pool(),
            self.backend.stream(),
            layout,
        )?)
    }

    /// The host reads each chunk while the device copies the one before.
    fn copy_rows(
        &mut self,
        spec: &MatrixSpec,
        builder: &mut WeightBuilder,
        first_row: usize,
    ) -> Result<()> {
        let matrix = self.checkpoint.matrix(spec)?;
        for start in (0..spec.rows).step_by(chunk_rows(spec)) {
            let rows = start..spec.rows.min(start + chunk_rows(spec));
            let len = rows.len() * spec.columns;
            self.staging.upload(self.backend.stream(), len, |chunk| {
                matrix.read_bf16(rows, 0..spec.columns, chunk).map_err(Error::from)
            })?;
            builder.write_rows(first_row + start, &self.staging.device().view(..len)?)?;
            self.advance(len);
        }
        Ok(())
    }

    fn advance(&mut self, parameters: usize) {
        self.done += parameters as u64;
        (self.progress)(self.done, self.total);
    }
}

fn chunk_rows(matrix: &MatrixSpec) -> usize {
    (STAGED_VALUES / matrix.columns).clamp(1, matrix.rows)
}
