use std::sync::Arc;

use libmir_models::Image;
use libmir_runtime::backend::{EmbeddingSpan, Limits};
use mircuda::{DeviceBuffer, Stream, bf16};
use mircuda_ops::StagedBuffer;

use super::encoder::CudaImageEncoder;
use crate::backend::CudaBackend;
use crate::error::{Error, Result};
use crate::model::CudaModel;

/// Puts the rows of spans into the residual stream.
#[derive(Debug)]
pub(super) struct SpanWriter {
    backend: CudaBackend,
    limits: Limits,
    encoder: Option<CudaImageEncoder>,
    /// For values on the host, which most sessions never see.
    staging: Option<StagedBuffer<bf16>>,
}

impl SpanWriter {
    pub fn new(model: &CudaModel, limits: Limits) -> Result<Self> {
        let backend = model.backend();
        let encoder = model.tower().map(|tower| CudaImageEncoder::new(backend, Arc::clone(tower)));
        Ok(Self { backend: backend.clone(), limits, encoder: encoder.transpose()?, staging: None })
    }

    pub fn check(&self, stream: &Stream, span: &EmbeddingSpan) -> libmir_runtime::Result<()> {
        let width = self.limits.hidden_size;
        if let Some(image) = span.content::<Image>() {
            let encoder =
                self.encoder.as_ref().ok_or_else(|| span.refusal(Error::TowerNotLoaded))?;
            image.check(encoder.spec()).map_err(|error| span.refusal(error))?;
            span.check_elements(image.tokens() * width, width)
        } else if let Some(buffer) = span.content::<DeviceBuffer<bf16>>() {
            // It fails for a buffer of another device.
            stream.pointer(buffer).map_err(|error| span.refusal(error))?;
            span.check_elements(buffer.len(), width)
        } else {
            span.check_values(width)
        }
    }

    /// Enqueues the rows of a span that has been checked.
    pub fn write(
        &mut self,
        stream: &Stream,
        span: &EmbeddingSpan,
        first_row: usize,
        residual: &mut DeviceBuffer<bf16>,
    ) -> Result<()> {
        let width = self.limits.hidden_size;
        let mut rows =
            residual.view(first_row * width..(first_row + span.positions().len()) * width)?;
        if let (Some(image), Some(encoder)) = (span.content(), &mut self.encoder) {
            return encoder.encode(image, &mut rows);
        }
        let source = match span.content::<DeviceBuffer<bf16>>() {
            Some(buffer) => stream.wait_for_uses(buffer).map(|()| buffer)?,
            None => &self.stage(stream, span.values().unwrap_or_default())?,
        };
        Ok(stream.copy(source, &mut rows)?)
    }

    fn stage(&mut self, stream: &Stream, values: &[f32]) -> Result<DeviceBuffer<bf16>> {
        let capacity = self.limits.max_rows * self.limits.hidden_size;
        let staging = match &mut self.staging {
            Some(staging) => staging,
            none => none.insert(StagedBuffer::new(self.backend.pool(), stream, capacity)?),
        };
        staging.upload(stream, values.len(), |pinned| {
            pinned.iter_mut().zip(values).for_each(|(to, &from)| *to = bf16::from_f32(from));
            Ok::<_, Error>(())
        })?;
        Ok(staging.device().view(..values.len())?)
    }
}
