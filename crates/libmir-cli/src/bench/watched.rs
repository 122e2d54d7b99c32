//! A session that notes what an engine does with it.

use std::time::{Duration, Instant};

use libmir::{Error, Result, Session};
use libmir_runtime::backend::{Executor, Input, Limits, Step, StepOutput, TokenMask};

pub struct Watched<'a> {
    session: &'a mut Session,
    /// The time spent in `read`, which waits for the device.
    pub waited: Duration,
    /// Routing is read after each step that decodes this many sequences, which stalls the run.
    routed_batch: Option<usize>,
    /// For each such step, the experts that each layer chose.
    pub routing: Vec<Vec<Vec<u32>>>,
}

impl<'a> Watched<'a> {
    pub fn new(session: &'a mut Session, routed_batch: Option<usize>) -> Self {
        Self { session, waited: Duration::ZERO, routed_batch, routing: Vec::new() }
    }
}

impl Executor for Watched<'_> {
    type Error = Error;

    fn limits(&self) -> &Limits {
        self.session.limits()
    }

    fn enqueue(&mut self, step: &Step) -> Result<()> {
        self.session.enqueue(step)?;
        if self.routed_batch == Some(step.sequences.len())
            && step.sequences.iter().all(|sequence| matches!(sequence.input, Input::Sampled))
            && let Some(session) = self.session.gpu_mut()
        {
            self.routing.push(session.read_routing()?);
        }
        Ok(())
    }

    fn give_masks(&mut self, masks: &[&TokenMask]) -> Result<()> {
        self.session.give_masks(masks)
    }

    fn read(&mut self) -> Result<StepOutput> {
        let started = Instant::now();
        let output = self.session.read();
        self.waited += started.elapsed();
        output
    }

    fn copy_page(&mut self, from: u32, to: u32) -> Result<()> {
        self.session.copy_page(from, to)
    }
}
