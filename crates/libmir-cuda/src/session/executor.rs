//! The batched step, whose results go to the host.

use libmir_runtime::Error as RuntimeError;
use libmir_runtime::backend::{
    EmbeddingSpan, Executor, Limits, MAX_STEPS_IN_FLIGHT, Step, StepOutput,
};

use super::state::CudaModelSession;
use crate::error::{Error, Result};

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
        let lane = self.lanes.last();
        let posted = lane.post(&mut mailbox, &self.wanted).and_then(|()| {
            self.reporter.post(&mut self.decoder, step, lane.inputs.shape, &mut mailbox.reports)
        });
        if let Err(error) = posted {
            // The step has replaced the sampled tokens, which a retry would take for its input.
            self.remember(&[])?;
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
        self.decoder.kv.copy(self.limits.page_copies(from, to)?)
    }
}
