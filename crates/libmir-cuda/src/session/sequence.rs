//! Steps of one sequence, whose results stay on the device.

use libmir_runtime::Uuid;
use libmir_runtime::backend::{Input, SamplingLogits, SequenceStep, Step};
use libmir_runtime::kv::BlockTable;
use mircuda::{DeviceBuffer, bf16};

use super::state::CudaModelSession;
use crate::error::Result;

impl CudaModelSession {
    /// Runs `tokens`, the last that `table` counts, in chunks of the session's `max_rows`. Samples
    /// the next token and returns its logits.
    pub fn prefill(
        &mut self,
        session_id: Uuid,
        tokens: &[u32],
        table: &BlockTable,
        sampling: SamplingLogits,
    ) -> Result<&DeviceBuffer<bf16>> {
        // Everything is checked before the first chunk writes a page.
        let (count, rows) = (table.token_count(), tokens.len());
        self.limits.check_tokens(tokens)?;
        self.limits.check_context(count)?;
        sampling.check()?;
        let mut length = count
            .checked_sub(rows)
            .ok_or(libmir_runtime::Error::TokensNotCounted { tokens: count, rows })?;
        self.limits.check_table(table, length)?;

        let mut table = table.clone();
        for chunk in tokens.chunks(self.limits.max_rows) {
            length += chunk.len();
            table.set_token_count(length);
            self.run_one(session_id, Input::Tokens(chunk), &table, sampling)?;
        }
        Ok(self.logits())
    }

    /// Runs `token`, the last that `table` counts, and returns the next one's logits.
    pub fn decode(
        &mut self,
        session_id: Uuid,
        token: u32,
        table: &BlockTable,
    ) -> Result<&DeviceBuffer<bf16>> {
        self.decode_for_sampling(session_id, token, table, SamplingLogits::Full)
    }

    /// Like [`decode`](Self::decode), with the sampling in the same graph.
    pub fn decode_for_sampling(
        &mut self,
        session_id: Uuid,
        token: u32,
        table: &BlockTable,
        sampling: SamplingLogits,
    ) -> Result<&DeviceBuffer<bf16>> {
        self.run_one(session_id, Input::Tokens(&[token]), table, sampling)
    }

    /// Runs the token that was last sampled, without waiting for it. Fails if that token was not
    /// this sequence's.
    pub fn decode_sampled(
        &mut self,
        session_id: Uuid,
        table: &BlockTable,
    ) -> Result<&DeviceBuffer<bf16>> {
        self.decode_sampled_for_sampling(session_id, table, SamplingLogits::Full)
    }

    /// Like [`decode_sampled`](Self::decode_sampled), with the sampling in the same graph.
    pub fn decode_sampled_for_sampling(
        &mut self,
        session_id: Uuid,
        table: &BlockTable,
        sampling: SamplingLogits,
    ) -> Result<&DeviceBuffer<bf16>> {
        self.run_one(session_id, Input::Sampled, table, sampling)
    }

    fn run_one(
        &mut self,
        id: Uuid,
        input: Input,
        table: &BlockTable,
        sampling: SamplingLogits,
    ) -> Result<&DeviceBuffer<bf16>> {
        self.limits.check_head()?;
        self.run(&Step::new(&[SequenceStep::new(id, input, table, sampling)]), None)?;
        Ok(self.logits())
    }
}
