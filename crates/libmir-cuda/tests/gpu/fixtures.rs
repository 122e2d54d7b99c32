//! Every fixture, through prefill and through decode.

use libmir_cuda::libmir_runtime::Uuid;
use libmir_cuda::libmir_runtime::backend::{
    Executor, Input, Positions, Readback, SamplingLogits, SequenceStep, Step,
};

use crate::support::{Fixture, backends, options, read, table};

/// Those with FP8 activations come again without, when BF16 must account for all of their error.
fn fixtures() -> impl Iterator<Item = Fixture> {
    let rounding = Fixture::all().into_iter().filter(Fixture::rounds_inputs);
    Fixture::all().into_iter().chain(rounding.map(Fixture::with_bf16_activations))
}

fn check_prefill(chunk: usize, positions: Positions) {
    for backend in backends() {
        for fixture in fixtures() {
            let (mut session, id, mut length) =
                (fixture.session(&backend, options(1)), Uuid::new_v4(), 0);
            for tokens in fixture.tokens.chunks(chunk) {
                let table = table(0, length + tokens.len());
                let sequences =
                    [SequenceStep::new(id, Input::Tokens(tokens), &table, SamplingLogits::Full)];
                session
                    .enqueue(&Step::new(&sequences).with_readback(Readback::Logits(positions)))
                    .unwrap();
                let unread = if positions == Positions::All { 0 } else { tokens.len() - 1 };
                fixture.assert_logits(length + unread, &session.read().unwrap().values);
                length += tokens.len();
            }
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn whole_prompts_match() {
    check_prefill(usize::MAX, Positions::All);
}

#[test]
#[ignore = "needs a GPU"]
fn chunked_prompts_match() {
    check_prefill(7, Positions::All);
}

/// The last layer then drops the other rows, but must still store their keys and values.
#[test]
#[ignore = "needs a GPU"]
fn last_positions_match_alone() {
    check_prefill(11, Positions::Last);
}

#[test]
#[ignore = "needs a GPU"]
fn decode_steps_match() {
    for backend in backends() {
        for fixture in fixtures() {
            let (mut session, id) = (fixture.session(&backend, options(1)), Uuid::new_v4());
            for (position, &token) in fixture.tokens.iter().enumerate() {
                let logits = session.decode(id, token, &table(0, position + 1)).unwrap();
                fixture.assert_logits(position, &read(&backend, logits));
            }
        }
    }
}
