use libmir_runtime::backend::{Candidate, NO_TOKEN, SamplingLogits};
use mircuda::{DeviceBuffer, Stream, bf16};
use mircuda_ops::{MAX_CANDIDATES, Sampler, SamplerOperands, SamplerRow, StagedBuffer};

use crate::{CudaBackend, Result, sampling};

/// Picks a token from one row of logits, and leaves it on the device.
#[derive(Debug)]
pub struct DeviceSamplerBf16 {
    stream: Stream,
    sampler: Sampler,
    vocabulary: usize,
    position: usize,
    settings: StagedBuffer<SamplerRow>,
    selected: DeviceBuffer<u32>,
    candidates: DeviceBuffer<Candidate>,
    listed: usize,
}

impl DeviceSamplerBf16 {
    /// Enqueues the choice, and returns [`selected`](Self::selected). Logits past the vocabulary
    /// are padding, and are never chosen.
    pub fn sample(
        &mut self,
        logits: &DeviceBuffer<bf16>,
        policy: SamplingLogits,
    ) -> Result<&DeviceBuffer<u32>> {
        let row = sampling::sampler_row(policy, self.position)?;
        let mut operands = SamplerOperands {
            logits,
            vocabulary: self.vocabulary,
            rows: &self.settings.write(&self.stream, &[row])?,
            tokens: &mut self.selected,
            candidates: Some(&mut self.candidates),
        };
        self.sampler.execute(&self.stream, &mut operands)?;
        self.listed = sampling::candidate_count(policy, self.vocabulary);
        self.position = self.position.wrapping_add(1);
        Ok(&self.selected)
    }

    /// The last token, or [`NO_TOKEN`] if the logits held NaN or no finite value.
    pub fn selected(&self) -> &DeviceBuffer<u32> {
        &self.selected
    }

    /// Waits for the candidates that the last policy asked for, best first.
    pub fn read_candidates(&self) -> Result<Vec<Candidate>> {
        if self.stream.read(&self.selected)? == [NO_TOKEN] {
            return Ok(Vec::new());
        }
        Ok(sampling::unmasked(&self.stream.read(&self.candidates)?[..self.listed]))
    }

    /// Sets the position of the next draw. It starts at 0, and each sample advances it.
    pub fn set_position(&mut self, position: usize) {
        self.position = position;
    }
}

impl CudaBackend {
    /// Prepares a sampler of the token ids below `vocabulary`.
    pub fn prepare_device_sampler_bf16(&self, vocabulary: usize) -> Result<DeviceSamplerBf16> {
        let (pool, stream) = (self.pool(), self.stream());
        Ok(DeviceSamplerBf16 {
            stream: stream.clone(),
            sampler: Sampler::prepare(self.compiler(), pool, stream)?,
            vocabulary,
            position: 0,
            settings: StagedBuffer::new(pool, stream, 1)?,
            selected: pool.upload(stream, &[NO_TOKEN])?,
            candidates: pool.allocate(stream, MAX_CANDIDATES)?,
            listed: 0,
        })
    }
}
