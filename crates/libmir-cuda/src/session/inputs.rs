use std::collections::HashMap;

use libmir_runtime::Uuid;
use libmir_runtime::backend::{Input, Limits, SequenceStep};
use mircuda::{DeviceBuffer, Stream};
use mircuda_ops::{Batch, BatchSequence, Embedding, SamplerRow, StagedBuffer};

use crate::{CudaBackend, Result, sampling};

const SAMPLER_WORDS: usize = size_of::<SamplerRow>() / size_of::<u32>();

/// All that differs between two steps, in device memory, so that no graph is captured twice.
///
/// A decode step needs one copy. The batch's payload holds a word for each sequence, and then
/// each one's sampling settings. The word is its token in decode, and its last row in prefill.
#[derive(Debug)]
pub(super) struct Inputs {
    batch: Batch,
    prompt_tokens: StagedBuffer<u32>,
    max_sequences: usize,
}

impl Inputs {
    pub fn new(backend: &CudaBackend, limits: &Limits) -> Result<Self> {
        let (pool, stream, max_sequences) =
            (backend.pool(), backend.stream(), limits.max_sequences);
        let max_pages = limits.max_context.div_ceil(limits.page_size);
        let payload_len = max_sequences.saturating_mul(1 + SAMPLER_WORDS);
        Ok(Self {
            batch: Batch::new(
                pool,
                stream,
                limits.page_size,
                max_sequences,
                max_pages,
                payload_len,
            )?,
            prompt_tokens: StagedBuffer::new(pool, stream, limits.max_rows)?,
            max_sequences,
        })
    }

    /// The size of the graph that decodes `sequences`. Few sizes mean few graphs.
    pub fn bucket(&self, sequences: usize) -> usize {
        let size = if sequences <= 16 {
            sequences.next_power_of_two()
        } else {
            sequences.next_multiple_of(16)
        };
        size.min(self.max_sequences)
    }

    /// Enqueues the upload of a checked step. `sampled` has the previous step's sequences.
    pub fn upload(
        &mut self,
        stream: &Stream,
        step: &[SequenceStep],
        sampled: &HashMap<Uuid, u32>,
    ) -> Result<()> {
        let (mut tokens, mut last_rows, mut settings) = (Vec::new(), Vec::new(), Vec::new());
        for &SequenceStep { id, input, table, sampling, .. } in step {
            match input {
                Input::Tokens(new) => tokens.extend(new),
                Input::Sampled => {
                    let index = sampled.get(&id).ok_or(libmir_runtime::Error::NotSampled { id })?;
                    tokens.push(Embedding::sampled(*index));
                }
            }
            last_rows.push(tokens.len() as u32 - 1);
            settings.push(sampling::sampler_row(sampling, table.token_count())?);
        }
        let mut sequences: Vec<_> = step.iter().map(describe).collect();

        let mut payload = if tokens.len() == step.len() {
            sequences.resize(self.bucket(step.len()), BatchSequence::PADDING);
            tokens
        } else {
            self.prompt_tokens.write(stream, &tokens)?;
            last_rows
        };
        payload.resize(self.max_sequences, 0);
        payload.extend(bytemuck::cast_slice::<_, u32>(&settings));
        Ok(self.batch.upload(stream, &sequences, &payload)?)
    }

    /// Enqueues the upload of a decode step that is all padding, and so touches no KV page.
    pub fn upload_padding(&mut self, stream: &Stream, bucket: usize) -> Result<()> {
        Ok(self.batch.upload(stream, &vec![BatchSequence::PADDING; bucket], &[])?)
    }

    pub fn batch(&self) -> &Batch {
        &self.batch
    }

    /// One token for each row.
    pub fn tokens(&self) -> Result<DeviceBuffer<u32>> {
        if self.batch.is_decode() {
            self.words()
        } else {
            Ok(self.prompt_tokens.device().view(..self.batch.rows())?)
        }
    }

    /// Each sequence's last row, unless it has only one.
    pub fn last_rows(&self) -> Result<Option<DeviceBuffer<u32>>> {
        (!self.batch.is_decode()).then(|| self.words()).transpose()
    }

    pub fn sampler_rows(&self) -> Result<DeviceBuffer<SamplerRow>> {
        let rows = self.batch.payload()?.view(self.max_sequences..)?.cast()?;
        Ok(rows.view(..self.batch.sequences())?)
    }

    fn words(&self) -> Result<DeviceBuffer<u32>> {
        Ok(self.batch.payload()?.view(..self.batch.sequences())?)
    }
}

fn describe<'a>(sequence: &SequenceStep<'a>) -> BatchSequence<'a> {
    let table = sequence.table;
    BatchSequence { rows: sequence.rows(), length: table.token_count(), pages: table.pages() }
}
