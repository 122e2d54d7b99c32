use libmir_runtime::backend::{NO_TOKEN, StepOutput};
use mircuda::{Context, DeviceBuffer, PinnedBuffer, Stream, bf16};
use mircuda_ops::{Candidate, MAX_CANDIDATES};

use super::decoder::Decoder;
use crate::{Result, sampling};

/// Pinned memory that receives one step's results while later steps run.
#[derive(Debug)]
pub(super) struct Mailbox {
    tokens: PinnedBuffer<u32>,
    candidates: PinnedBuffer<Candidate>,
    /// For each sequence, the number of candidates that it asked for.
    listed: Vec<usize>,
    values: Vec<PinnedBuffer<bf16>>,
    /// Kept from the last step, because pinning memory is slow.
    spare: Option<PinnedBuffer<bf16>>,
}

impl Mailbox {
    pub fn new(context: &Context, max_sequences: usize) -> Result<Self> {
        Ok(Self {
            tokens: PinnedBuffer::new(context, max_sequences)?,
            candidates: PinnedBuffer::new(context, max_sequences * MAX_CANDIDATES)?,
            listed: Vec::new(),
            values: Vec::new(),
            spare: None,
        })
    }

    /// Enqueues the copy of the sampler's results.
    pub fn post_tokens(
        &mut self,
        stream: &Stream,
        decoder: &Decoder,
        listed: &[usize],
    ) -> Result<()> {
        stream.copy_prefix_to_host(&decoder.tokens, &mut self.tokens, listed.len())?;
        if listed.iter().any(|&count| count > 0) {
            stream.copy_prefix_to_host(
                &decoder.candidates,
                &mut self.candidates,
                listed.len() * MAX_CANDIDATES,
            )?;
        }
        listed.clone_into(&mut self.listed);
        Ok(())
    }

    /// Enqueues the copy of more rows of logits or hidden states.
    pub fn post_values(&mut self, stream: &Stream, values: &DeviceBuffer<bf16>) -> Result<()> {
        let mut pinned = match self.spare.take_if(|spare| spare.len() == values.len()) {
            Some(spare) => spare,
            None => PinnedBuffer::new(stream.context(), values.len())?,
        };
        stream.copy_to_host(values, &mut pinned)?;
        self.values.push(pinned);
        Ok(())
    }

    /// Waits for the copies, and empties the mailbox.
    pub fn collect(&mut self) -> Result<StepOutput> {
        let mut chunks = std::mem::take(&mut self.values);
        let tokens = self.tokens.as_slice()?[..self.listed.len()].to_vec();
        let lists =
            self.candidates.as_slice()?.chunks(MAX_CANDIDATES).zip(&self.listed).zip(&tokens);
        let candidates = lists.map(|((list, &count), &token)| {
            sampling::unmasked(&list[..if token == NO_TOKEN { 0 } else { count }])
        });
        let candidates = candidates.collect();

        let mut values = Vec::with_capacity(chunks.iter().map(PinnedBuffer::len).sum());
        for chunk in &chunks {
            values.extend(chunk.as_slice()?.iter().map(|value| value.to_f32()));
        }
        self.spare = chunks.pop().or(self.spare.take());
        let mut output = StepOutput::default();
        output.log_probabilities = vec![None; tokens.len()];
        (output.tokens, output.candidates, output.values) = (tokens, candidates, values);
        Ok(output)
    }
}
