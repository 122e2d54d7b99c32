//! What every [`Executor`] promises, as a test that any implementation can run.

mod choices;
mod drafts;
mod harness;
mod memory;
mod steps;

use self::harness::Harness;
use super::executor::Executor;
use super::options::SessionOptions;

/// Checks the executors that `open` makes, each of the same model with the options that it is given.
/// The model needs a context of 48 tokens, a vocabulary of 32, and answers that depend on the prompt.
///
/// Results that should be equal may differ by `tolerance`, as a relative L2 error.
///
/// # Panics
///
/// At the first promise that is broken, which the message names.
pub fn check_contract<E: Executor>(mut open: impl FnMut(SessionOptions) -> E, tolerance: f32) {
    let promises: [fn(&mut Harness<E>); 18] = [
        steps::chunks_change_nothing,
        steps::sequences_share_a_step_in_any_order,
        steps::a_step_goes_on_from_an_unread_token,
        steps::a_refused_step_changes_nothing,
        drafts::excess_drafts_are_refused,
        drafts::drafts_never_change_an_answer,
        drafts::steps_in_flight_move_back_over_rejected_drafts,
        drafts::each_draft_has_its_mask,
        drafts::own_drafts_are_those_made_ahead,
        drafts::lookup_follows_the_longest_match,
        drafts::lookup_goes_on_behind_a_step_in_flight,
        memory::forks_and_hits_go_on_as_a_fresh_run,
        memory::tokens_are_taken_back,
        memory::whole_pages_are_copied,
        choices::rules_decide_the_token,
        choices::late_masks_decide_the_token,
        choices::a_draw_follows_its_seed,
        choices::each_sequence_gets_its_own_rows,
    ];
    for promise in promises {
        promise(&mut Harness::new(open(Harness::<E>::options()), tolerance));
    }
}
