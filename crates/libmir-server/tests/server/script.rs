//! An executor that recites its answer, and fails when it is told to.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use libmir_runtime::backend::{
    EmbeddingSpan, Executor, Input, Limits, LogProbabilities, SequenceStep, Step, StepOutput,
    TokenLogProbability,
};
use libmir_runtime::{Error, Result, SessionOptions};

#[derive(Default)]
pub struct Control {
    pub fails: bool,
    pub panics: bool,
    /// A step lasts for as long as this is set.
    pub stalls: bool,
    pub step_time: Duration,
    pub last_prompt: Vec<u32>,
}

pub struct Script {
    /// Repeated without end.
    answer: Vec<u32>,
    limits: Limits,
    unread: VecDeque<StepOutput>,
    pub control: Arc<Mutex<Control>>,
}

impl Script {
    /// Two sequences at once, with room for answers that outlast any test.
    pub fn new(answer: Vec<u32>) -> Self {
        let options = SessionOptions::new().with_page_size(256).with_capacity(2, 1 << 22);
        let control = Control { step_time: Duration::from_millis(1), ..Control::default() };
        Self {
            answer,
            limits: Limits::new(&options, 512, 32, usize::MAX).unwrap(),
            unread: VecDeque::new(),
            control: Arc::new(control.into()),
        }
    }

    fn next_token(&self, sequence: &SequenceStep) -> u32 {
        if let Input::Tokens(tokens @ [_, _, ..]) = sequence.input {
            self.control.lock().unwrap().last_prompt = tokens.into();
        }
        self.answer[(sequence.table.token_count() - sequence.prompt_length) % self.answer.len()]
    }
}

impl Executor for Script {
    type Error = Error;

    fn limits(&self) -> &Limits {
        &self.limits
    }

    fn check_span(&self, _: &EmbeddingSpan) -> Result<()> {
        Ok(())
    }

    fn enqueue(&mut self, step: &Step) -> Result<()> {
        let mut output = StepOutput::default();
        output.tokens = step.sequences.iter().map(|sequence| self.next_token(sequence)).collect();
        let figures = |count| {
            let best = |token| TokenLogProbability { token, log_probability: -1.0 };
            LogProbabilities::new(-1.0, (0..count as u32).map(best).collect())
        };
        let wanted = step.sequences.iter().map(|sequence| sequence.log_probabilities);
        output.log_probabilities = wanted.map(|count| count.map(figures)).collect();
        while self.control.lock().unwrap().stalls {
            thread::sleep(Duration::from_millis(1));
        }
        self.unread.push_back(output);
        Ok(())
    }

    fn read(&mut self) -> Result<StepOutput> {
        let output = self.unread.pop_front().ok_or(Error::NothingToRead)?;
        let Control { fails, panics, step_time, .. } = *self.control.lock().unwrap();
        assert!(!panics || thread::panicking(), "the script panics");
        thread::sleep(step_time);
        if fails {
            return Err(Error::Callback { name: "device", message: "it is poisoned".into() });
        }
        Ok(output)
    }

    fn copy_page(&mut self, _: u32, _: u32) -> Result<()> {
        Ok(())
    }
}
