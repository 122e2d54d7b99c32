//! What a cell runs, and the room that it needs.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

/// The tokens that follow a shared prefix, and differ between its requests.
pub const SUFFIX_TOKENS: usize = 32;

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    /// This many tokens of each are timed, once every prompt has been run.
    Decode(usize),
    /// The time to the first token.
    Prefill,
    /// The same, after a request that differed only in its suffix.
    Cached,
}

/// `batch` requests of `prompt` tokens each.
#[derive(Clone, Copy)]
pub struct Workload {
    pub phase: Phase,
    pub batch: usize,
    pub prompt: usize,
    /// The most drafts of each in a step.
    pub drafts: usize,
    /// The most new tokens in a step. It is at least `batch`.
    pub chunk: usize,
}

impl Workload {
    pub fn name(&self) -> &'static str {
        match self.phase {
            Phase::Decode(_) => "decode",
            Phase::Prefill => "prefill",
            Phase::Cached => "cached",
        }
    }

    pub fn decode_steps(&self) -> Option<usize> {
        if let Phase::Decode(steps) = self.phase { Some(steps) } else { None }
    }

    /// The last step may give more, if it has drafts.
    pub fn timed_tokens(&self) -> usize {
        self.batch * self.decode_steps().unwrap_or(self.prompt)
    }

    /// The length of a sequence halfway through the timed steps.
    pub fn mean_context(&self) -> usize {
        self.prompt + self.decode_steps().unwrap_or(0).div_ceil(2)
    }

    /// The most tokens that a sequence holds when the timed steps end.
    pub fn length(&self) -> usize {
        // The drafts of the last timed step, and of two in flight, need room too.
        let more =
            self.head_start().saturating_mul(1 + self.drafts).saturating_add(3 * self.drafts);
        let decoded = self.decode_steps().map_or(0, |steps| steps.saturating_add(more));
        self.prompt.saturating_add(decoded)
    }

    /// The tokens of all prompts, as far as one step takes them.
    pub fn rows(&self) -> usize {
        self.batch.saturating_mul(self.prompt).min(self.chunk)
    }

    /// The sets of states that it holds at once, if the model has any.
    pub fn states(&self) -> usize {
        /// One is taken after the prefix, and two near the prompt's end.
        const SNAPSHOTS: usize = 3;
        self.batch + if self.phase == Phase::Cached { SNAPSHOTS } else { 0 }
    }

    /// A shorter run that meets the same kernels.
    pub fn warm_up(self) -> Self {
        const STEPS: usize = 4;
        match self.phase {
            Phase::Decode(_) if self.drafts > 0 => self,
            Phase::Decode(steps) => Self { phase: Phase::Decode(steps.min(STEPS)), ..self },
            Phase::Prefill => {
                Self { prompt: self.prompt.min(self.chunk.saturating_mul(2)), ..self }
            }
            Phase::Cached => self,
        }
    }

    /// The most tokens that the first request decodes while later prompts are still being run.
    fn head_start(&self) -> usize {
        if self.batch == 1 || self.batch.saturating_mul(self.prompt) <= self.chunk {
            return 0;
        }
        // Each request that decodes takes a row from the chunks of those after it.
        let steps = |decoding| self.prompt as f64 / (self.chunk - decoding) as f64;
        (0..self.batch).map(steps).sum::<f64>() as usize
    }
}

/// Differs from `stream` to `stream`, and is the same in every run.
pub fn random_tokens(stream: usize, count: usize, vocabulary: usize) -> Vec<u32> {
    let hasher = BuildHasherDefault::<DefaultHasher>::default();
    (0..count).map(|at| (hasher.hash_one((stream, at)) % vocabulary as u64) as u32).collect()
}
