//! One request's drafts.

use super::acceptance::Acceptance;
use super::drafter::{Drafter, Lookup};
use super::pace::Budget;
use crate::backend::{Limits, TokenMask};
use crate::engine::callback::contain;

/// What a step keeps of a request's rate of acceptance.
const RATE_KEPT: f32 = 0.9;

#[derive(Default)]
pub(in crate::engine) struct Drafting {
    source: Source,
    acceptance: Acceptance,
    /// How many its next step should have.
    wanted: usize,
    /// The host's guesses, and the number of tokens that they follow.
    guesses: Vec<u32>,
    guessed_after: usize,
    /// Whether the executor looks up as the host does, and whether the last step that was read accepted a draft.
    has_deputy: bool,
    was_right: bool,
    /// Its drafts so far, and those of them that were accepted.
    pub verified: usize,
    pub accepted: usize,
}

#[derive(Default)]
enum Source {
    #[default]
    None,
    Host(Box<dyn Drafter>),
    Executor,
}

/// A sequence's drafts in one step.
#[derive(Default)]
pub(in crate::engine) struct Drafts {
    pub tokens: Vec<u32>,
    /// One for each of the tokens, if the request is constrained.
    pub masks: Vec<TokenMask>,
    /// Those that the executor makes instead.
    pub own: usize,
}

impl Drafts {
    pub fn count(&self) -> usize {
        self.tokens.len() + self.own
    }
}

impl Drafting {
    /// The request's drafter comes first, then the executor's, and then any lookup.
    pub fn new(drafter: Option<Box<dyn Drafter>>, looks_up: bool, limits: &Limits) -> Self {
        let has_deputy = drafter.is_none() && looks_up && limits.looks_up;
        let source = match drafter {
            _ if limits.max_drafts == 0 => Source::None,
            Some(drafter) => Source::Host(drafter),
            None if limits.max_own_drafts > 0 && !limits.looks_up => Source::Executor,
            None if looks_up => Source::Host(Box::new(Lookup)),
            None => Source::None,
        };
        Self { source, has_deputy, ..Self::default() }
    }

    pub fn allot(&mut self, budget: Budget, limits: &Limits) {
        self.wanted = match self.source {
            Source::None => 0,
            Source::Host(_) => budget.drafts(self.acceptance).min(limits.max_drafts),
            Source::Executor => budget.drafts(self.acceptance).min(limits.max_own_drafts),
        };
    }

    /// Asks a host's drafter what follows `tokens`, unless it has been asked. One that panics is dropped.
    pub fn guess(&mut self, tokens: &[u32], limits: &Limits) {
        let Source::Host(drafter) = &mut self.source else { return };
        if self.wanted == 0 || self.guessed_after == tokens.len() {
            return;
        }
        let Ok(guesses) = contain("drafter", || drafter.draft(tokens, self.wanted)) else {
            return self.stop();
        };
        let is_token = |&token: &u32| (token as usize) < limits.vocabulary;
        self.guesses = guesses.into_iter().take(self.wanted).take_while(is_token).collect();
        self.guessed_after = tokens.len();
    }

    /// Whether a step is worth holding back for its token. A drafter that had a guess before that token
    /// is likely to have one after it.
    pub fn needs_token(&self, is_constrained: bool) -> bool {
        self.wanted > 0
            && match self.source {
                Source::Executor => is_constrained,
                _ => !self.guesses.is_empty() && (is_constrained || !self.is_copying()),
            }
    }

    /// Whether the executor may look up in the host's place, so that steps overlap. It cannot decline, so it gets
    /// only the rest of a copy that has begun well.
    fn is_copying(&self) -> bool {
        self.has_deputy && self.was_right
    }

    /// Up to `most` drafts that follow `length` tokens. The executor's need an input of one row.
    pub fn drafts(&self, rows: usize, length: usize, most: usize) -> Drafts {
        let most = most.min(self.wanted);
        match self.source {
            Source::Executor if rows == 1 => Drafts { own: most, ..Drafts::default() },
            Source::Host(_) if self.guessed_after == length => Drafts {
                tokens: self.guesses.iter().copied().take(most).collect(),
                ..Drafts::default()
            },
            Source::Host(_) if rows == 1 && self.is_copying() => {
                Drafts { own: most.min(self.guesses.len()), ..Drafts::default() }
            }
            _ => Drafts::default(),
        }
    }

    pub fn note(&mut self, drafts: usize, accepted: usize) {
        self.acceptance.fade(RATE_KEPT);
        self.acceptance.note(drafts, accepted);
        self.verified += drafts;
        self.was_right = accepted > 0;
    }

    pub fn stop(&mut self) {
        (self.source, self.wanted) = (Source::None, 0);
    }
}
