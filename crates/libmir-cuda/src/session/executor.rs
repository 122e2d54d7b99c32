//! The batched step, whose results go to the host.

use libmir_runtime::Error as RuntimeError;
use libmir_runtime::backend::{
    EmbeddingSpan, Executor, Limits, MAX_STEPS_IN_FLIGHT, Positions, Readback, Step, StepOutput,
};

use super::CudaModelSession;
use super::activations::first_rows;
use super::readback::Mailbox;
use crate::{Error, Result};

impl Executor for CudaModelSession {
    type Error = Error;

    fn limits(&self) -> &Limits {
        &self.limits
    }

    fn check_span(&self, span: &EmbeddingSpan) -> Result<(), RuntimeError> {
        self.decoder.spans.check(&self.stream, span)
    }

    fn enqueue(&mut self, step: &Step) -> Result<()> {
        if self.unread.len() == MAX_STEPS_IN_FLIGHT {
            return Err(RuntimeError::TooManySteps.into());
        }
        let mut mailbox = self.take_mailbox()?;
        self.run(step)?;
        let posted = self.lanes.last().post(&mut mailbox, &self.wanted);
        if let Err(error) = posted.and_then(|()| self.post_values(step, &mut mailbox)) {
            // The step has replaced the sampled tokens, which a retry would take for its input.
            self.remember(&Step::new(&[]))?;
            return Err(error);
        }
        self.unread.push_back(mailbox);
        Ok(())
    }

    fn read(&mut self) -> Result<StepOutput> {
        let mailbox = self.unread.pop_front().ok_or(RuntimeError::NothingToRead)?;
        self.collect(mailbox)
    }

    fn copy_page(&mut self, from: u32, to: u32) -> Result<()> {
        self.limits.check_page(from)?;
        self.limits.check_page(to)?;
        self.decoder.copy_page(&self.stream, from, to)
    }
}

impl CudaModelSession {
    pub(super) fn take_mailbox(&mut self) -> Result<Mailbox> {
        let spare = self.spare_mailboxes.pop();
        spare.map_or_else(|| Mailbox::new(self.stream.context(), self.limits.max_sequences), Ok)
    }

    pub(super) fn collect(&mut self, mut mailbox: Mailbox) -> Result<StepOutput> {
        let output = mailbox.collect();
        self.spare_mailboxes.push(mailbox);
        output
    }

    fn post_values(&mut self, step: &Step, mailbox: &mut Mailbox) -> Result<()> {
        let (stream, weights) = (&self.stream, self.model.weights());
        let inputs = &self.lanes.last().inputs;
        let batch = inputs.batch();
        // The last layer has left the rows that the step reads back, and in decode any padding.
        let rows = if batch.is_decode() { step.sequences.len() } else { inputs.final_rows() };
        let values = self.decoder.activations.residual(rows)?;
        match step.readback {
            Readback::Nothing => Ok(()),
            Readback::Hidden(_) => mailbox
                .post_values(stream, &self.decoder.activations.hidden(stream, weights, &values)?),
            Readback::Logits(Positions::All) if !batch.is_decode() => {
                // The logits of a whole prompt pass through a buffer of a few rows.
                let Limits { hidden_size, vocabulary, .. } = self.limits;
                let spare = &self.decoder.chooser.spare_logits;
                let chunk_rows = spare.len() / vocabulary;
                for first in (0..batch.rows()).step_by(chunk_rows) {
                    let rows = chunk_rows.min(batch.rows() - first);
                    let chunk = values.view(first * hidden_size..(first + rows) * hidden_size)?;
                    let mut logits = first_rows(spare, rows, vocabulary)?;
                    self.decoder.activations.logits(stream, weights, &chunk, &mut logits)?;
                    mailbox.post_values(stream, &logits)?;
                }
                Ok(())
            }
            Readback::Logits(_) => mailbox.post_values(stream, &self.logits),
        }
    }
}
