//! A session that notes what an engine does with it.

use std::time::{Duration, Instant};

use libmir::{Error, Result, Session};
use libmir_runtime::backend::{Executor, Input, Limits, SequenceStep, Step, StepOutput, TokenMask};

pub struct Watched<'a> {
    session: &'a mut Session,
    /// The time spent in `read`, which waits for the device.
    pub waited: Duration,
    /// The time that the steps took on the device, where the session knows it.
    pub busy: Duration,
    /// The mean number of drafts that it has each step assume, and the fraction that is left over.
    assumed: Option<(f64, f64)>,
    /// Routing is read after each step that decodes this many sequences, which stalls the run.
    routed_batch: Option<usize>,
    /// For each such step, the experts that each layer chose.
    pub routing: Vec<Vec<Vec<u32>>>,
}

impl<'a> Watched<'a> {
    pub fn new(
        session: &'a mut Session,
        routed_batch: Option<usize>,
        assumed: Option<f64>,
    ) -> Self {
        let (waited, busy, assumed) =
            (Duration::ZERO, Duration::ZERO, assumed.map(|mean| (mean, 0.5)));
        Self { session, waited, busy, assumed, routed_batch, routing: Vec::new() }
    }
}

impl Executor for Watched<'_> {
    type Error = Error;

    fn limits(&self) -> &Limits {
        self.session.limits()
    }

    fn enqueue(&mut self, step: &Step) -> Result<()> {
        if let Some((mean, left)) = &mut self.assumed {
            let (due, mut sequences, mut step) = (*left + *mean, step.sequences.to_vec(), *step);
            sequences.iter_mut().for_each(|sequence| sequence.assumed_drafts = Some(due as usize));
            (*left, step.sequences) = (due.fract(), &sequences);
            return self.session.enqueue(&step);
        }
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

    fn draft(&mut self, sequences: &[SequenceStep]) -> Result<Vec<Vec<u32>>> {
        self.session.draft(sequences)
    }

    fn read(&mut self) -> Result<StepOutput> {
        let started = Instant::now();
        let output = self.session.read()?;
        self.waited += started.elapsed();
        self.busy += output.duration.unwrap_or_default();
        Ok(output)
    }

    fn copy_page(&mut self, from: u32, to: u32) -> Result<()> {
        self.session.copy_page(from, to)
    }
}
