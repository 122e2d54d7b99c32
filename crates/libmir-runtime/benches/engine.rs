//! The host's work for one decode step of 256 requests, on an executor that only checks the step.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use criterion::{Criterion, criterion_group, criterion_main};
use libmir_runtime::backend::{Executor, Limits, Sampling, Step, StepOutput};
use libmir_runtime::{Engine, EngineOptions, Error, RequestOptions, Result, SessionOptions};

const BATCH: usize = 256;
/// The steps timed on one engine, which bounds the growth of its contexts.
const STEPS: usize = 512;

struct Null {
    limits: Limits,
    unread: VecDeque<usize>,
}

impl Executor for Null {
    type Error = Error;

    fn limits(&self) -> &Limits {
        &self.limits
    }

    fn enqueue(&mut self, step: &Step) -> Result<()> {
        self.limits.check_step(step)?;
        self.unread.push_back(step.sequences.len());
        Ok(())
    }

    fn read(&mut self) -> Result<StepOutput> {
        let mut output = StepOutput::default();
        output.tokens = vec![1; self.unread.pop_front().ok_or(Error::NothingToRead)?];
        Ok(output)
    }

    fn copy_page(&mut self, _: u32, to: u32) -> Result<()> {
        self.limits.check_page(to)
    }
}

/// An engine in which every request decodes. Their lengths differ, so each step fills some pages.
fn decoding_engine(context: usize) -> Result<Engine<Null>> {
    let capacity = context + BATCH + 2 * STEPS;
    let options = SessionOptions::new().with_capacity(BATCH, capacity).with_max_rows(1 << 16);
    let limits = Limits::new(&options, 128_256, 4096, capacity)?;
    let mut engine = Engine::new(Null { limits, unread: VecDeque::new() }, EngineOptions::new())?;
    for index in 0..BATCH {
        let sampling = Sampling::new(0.8, 0, 0.95, index as u64)?;
        let options = RequestOptions::new().with_sampling(sampling).with_stop_tokens([2, 3]);
        engine.submit(vec![index as u32; context + index], options)?;
    }
    while engine.step()?.len() < BATCH {}
    Ok(engine)
}

fn time_steps(context: usize, steps: usize) -> Result<Duration> {
    let mut total = Duration::ZERO;
    for first in (0..steps).step_by(STEPS) {
        let mut engine = decoding_engine(context)?;
        let start = Instant::now();
        for _ in first..steps.min(first + STEPS) {
            assert_eq!(engine.step()?.len(), BATCH);
        }
        total += start.elapsed();
    }
    Ok(total)
}

fn decode(criterion: &mut Criterion) {
    for context in [128, 4096] {
        criterion.bench_function(&format!("decode/{BATCH}x{context}"), |bencher| {
            bencher.iter_custom(|steps| time_steps(context, steps as usize).unwrap());
        });
    }
}

criterion_group!(benches, decode);
criterion_main!(benches);
