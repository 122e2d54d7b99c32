//! Weighs drafts against the time that they add to a step.
//!
//! A draft is worth its row if its chance of acceptance is above what plain progress would gain in the
//! row's time. Both times are measured for each size of batch, on steps that only decode.

use std::time::Duration;

use rustc_hash::FxHashMap;

use super::acceptance::Acceptance;
use crate::backend::MAX_DRAFTS;

/// What is assumed until it is measured: the rate of acceptance, and a draft's share of a plain step.
const FIRST_RATE: f32 = 0.7;
const FIRST_COST: f32 = 1.0 / 32.0;
/// What a step keeps of the engine's rate of acceptance, and of its times.
const RATE_KEPT: f32 = 0.995;
const TIME_KEPT: f32 = 0.8;
/// Whichever kind of step is not chosen is measured again after so many. That costs about 1%.
const TRIAL_STEPS: f32 = 100.0;
/// Sizes of batch that are told apart, for each doubling.
const SIZES: f32 = 4.0;

pub(in crate::engine) struct Pace {
    fixed: Option<usize>,
    acceptance: Acceptance,
    loads: FxHashMap<u32, Load>,
}

/// What steps of one size of batch cost.
#[derive(Clone, Copy)]
struct Load {
    /// The seconds of one without drafts.
    plain: Option<f32>,
    /// What a draft adds, as a share of that.
    cost: f32,
    /// Tokens in a given time, as a multiple of those without drafts.
    speedup: f32,
    since_plain: f32,
    since_drafts: f32,
}

const UNKNOWN: Load = Load {
    plain: None,
    cost: FIRST_COST,
    speedup: 1.0,
    since_plain: TRIAL_STEPS,
    since_drafts: 0.0,
};

/// How many drafts the sequences of one step get.
#[derive(Clone, Copy)]
pub(in crate::engine) struct Budget {
    least: usize,
    /// Further ones must be accepted with this chance.
    chance: f32,
    prior: f32,
}

/// What a step that only decodes has shown.
pub(in crate::engine) struct Trial {
    pub batch: usize,
    pub drafts: usize,
    pub accepted: usize,
    pub duration: Duration,
}

impl Pace {
    pub fn new(fixed: Option<usize>) -> Self {
        Self { fixed, acceptance: Acceptance::default(), loads: FxHashMap::default() }
    }

    pub fn budget(&self, batch: usize) -> Budget {
        let (load, prior) = (self.loads.get(&size(batch)), self.acceptance.rate(FIRST_RATE));
        let Load { cost, speedup, since_plain, since_drafts, .. } = *load.unwrap_or(&UNKNOWN);
        let chance = cost * batch as f32 * speedup.max(1.0);
        match self.fixed {
            Some(least) => Budget { least, chance: 1.0, prior },
            None if since_plain >= TRIAL_STEPS => Budget { least: 0, chance: 1.0, prior },
            None => {
                let is_due = since_drafts >= TRIAL_STEPS * chance.max(1.0);
                Budget { least: is_due.into(), chance, prior }
            }
        }
    }

    /// Notes that a step which only decodes is planned.
    pub fn begin(&mut self, batch: usize, budget: Budget, has_drafts: bool) {
        let load = self.load(batch);
        load.since_plain = if has_drafts { load.since_plain + 1.0 } else { 0.0 };
        load.since_drafts =
            if has_drafts || budget.least > 0 { 0.0 } else { load.since_drafts + 1.0 };
        self.acceptance.fade(RATE_KEPT);
    }

    /// Notes how one sequence's drafts fared.
    pub fn note(&mut self, drafts: usize, accepted: usize) {
        self.acceptance.note(drafts, accepted);
    }

    pub fn measure(&mut self, Trial { batch, drafts, accepted, duration }: Trial) {
        let (load, seconds) = (self.load(batch), duration.as_secs_f32().max(f32::MIN_POSITIVE));
        let blend = |old: f32, new: f32| TIME_KEPT * old + (1.0 - TIME_KEPT) * new;
        match load.plain {
            // While drafts pay, plain steps are rare, and the context has grown since the last.
            Some(plain) if drafts == 0 => load.plain = Some(plain.midpoint(seconds)),
            Some(plain) => {
                let gain = (batch + accepted) as f32 / batch as f32;
                load.cost = blend(load.cost, (seconds / plain - 1.0).max(0.0) / drafts as f32);
                load.speedup = blend(load.speedup, gain * plain / seconds.max(plain));
            }
            None => load.plain = (drafts == 0).then_some(seconds),
        }
    }

    fn load(&mut self, batch: usize) -> &mut Load {
        self.loads.entry(size(batch)).or_insert(UNKNOWN)
    }
}

impl Budget {
    pub fn drafts(self, acceptance: Acceptance) -> usize {
        let rate = acceptance.rate(self.prior);
        let chances = std::iter::successors(Some(rate), |chance| Some(chance * rate));
        chances.take(MAX_DRAFTS).take_while(|&chance| chance > self.chance).count().max(self.least)
    }
}

fn size(batch: usize) -> u32 {
    ((batch as f32).log2() * SIZES) as u32
}
