//! Drafts change no answer.

use crate::drafting::answers;
use crate::support::session;

#[test]
fn every_drafter_with_weights_gives_the_plain_answers() {
    answers::every_drafter_with_weights_gives_the_plain_answers(session);
}

#[test]
fn lookup_and_a_second_model_give_the_plain_answers() {
    answers::lookup_and_a_second_model_give_the_plain_answers(session);
}

#[test]
fn drafts_that_are_always_right_or_always_wrong_give_the_plain_answers() {
    answers::drafts_that_are_always_right_or_always_wrong_give_the_plain_answers(session);
}
