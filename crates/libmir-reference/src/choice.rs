//! From one sequence's rows of logits to its tokens.

use libmir_runtime::backend::{
    AcceptedDraft, Candidate, LogProbabilities, NO_TOKEN, SamplingLogits, SequenceStep,
};

use crate::logits::{adjust_logits, apply_mask, log_probabilities};
use crate::sampler::{best_candidates, choose_token};

pub(crate) struct Choice {
    pub(crate) accepted: Vec<AcceptedDraft>,
    pub(crate) token: u32,
    pub(crate) log_probabilities: Option<LogProbabilities>,
    pub(crate) candidates: Vec<Candidate>,
}

impl Choice {
    /// `logits` has the row after the sequence's input and one after each draft, over the sampled
    /// vocabulary. `history` gives as many of its first tokens as it is asked for.
    pub(crate) fn new<'a>(
        sequence: &SequenceStep,
        logits: impl Iterator<Item = &'a [f32]>,
        history: impl Fn(usize) -> Vec<u32>,
    ) -> Self {
        let mut choice = Self {
            accepted: Vec::new(),
            token: NO_TOKEN,
            log_probabilities: None,
            candidates: Vec::new(),
        };
        let first_length = sequence.table.token_count() - sequence.drafts.len();
        for (index, logits) in logits.enumerate() {
            let (length, mut adjusted) = (first_length + index, logits.to_vec());
            if sequence.penalties.is_some() || !sequence.biases.is_empty() {
                let (penalties, tokens) = (sequence.penalties.unwrap_or_default(), history(length));
                adjust_logits(
                    &mut adjusted,
                    penalties,
                    sequence.biases,
                    &tokens,
                    sequence.prompt_length,
                );
            }
            sequence.allowed_after(index).inspect(|allowed| apply_mask(&mut adjusted, allowed));
            let token = choose_token(&adjusted, sequence.sampling, length);
            let figures =
                sequence.log_probabilities.and_then(|best| log_probabilities(logits, token, best));
            let is_assumed = |assumed: usize| index < assumed && token != NO_TOKEN;
            let is_right =
                |&draft: &u32| sequence.assumed_drafts.map_or(draft == token, is_assumed);
            if sequence.drafts.get(index).is_some_and(is_right) {
                choice.accepted.push(AcceptedDraft { token, log_probabilities: figures });
                continue;
            }
            (choice.token, choice.log_probabilities) = (token, figures);
            if let SamplingLogits::TopK { k } = sequence.sampling {
                choice.candidates = best_candidates(&adjusted, k);
            }
            break;
        }
        choice
    }
}
