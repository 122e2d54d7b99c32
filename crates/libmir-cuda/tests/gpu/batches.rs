//! The session as an executor of batched steps.

use std::ops::Range;

use libmir_cuda::libmir_runtime::Uuid;
use libmir_cuda::libmir_runtime::backend::{
    Executor, Input, NO_TOKEN, Positions, Readback, Sampling, SamplingLogits, SequenceStep, Step,
    StepOutput,
};
use libmir_reference::{ReferenceModel, ReferenceSession, best_candidates, choose_token};

use crate::support::{Fixture, assert_refused, backends, blank, options, relative_error, table};

fn id(sequence: usize) -> Uuid {
    Uuid::from_u128(sequence as u128)
}

/// Seeded, greedy and listing sequences side by side.
fn policy(sequence: usize) -> SamplingLogits {
    match sequence % 3 {
        0 => SamplingLogits::Sample(Sampling::new(1.0, 0, 0.9, sequence as u64).unwrap()),
        1 => SamplingLogits::None,
        _ => SamplingLogits::TopK { k: sequence },
    }
}

/// Sequence `i` runs the positions `spans[i]` of `tokens`, or its sampled token if there are none.
fn enqueue<E: Executor>(
    session: &mut E,
    tokens: Option<&[u32]>,
    spans: &[Range<usize>],
    readback: Readback,
) -> Result<(), E::Error> {
    let tables: Vec<_> =
        spans.iter().enumerate().map(|(index, span)| table(index, span.end)).collect();
    let sequences = spans.iter().enumerate().map(|(index, span)| {
        let input = tokens.map_or(Input::Sampled, |tokens| Input::Tokens(&tokens[span.clone()]));
        SequenceStep::new(id(index), input, &tables[index], policy(index))
    });
    session.enqueue(&Step::new(&sequences.collect::<Vec<_>>()).with_readback(readback))
}

fn run(
    session: &mut impl Executor,
    tokens: &[u32],
    spans: &[Range<usize>],
    readback: Readback,
) -> StepOutput {
    enqueue(session, Some(tokens), spans, readback).unwrap();
    session.read().unwrap()
}

fn one_more(spans: &[Range<usize>]) -> Vec<Range<usize>> {
    spans.iter().map(|span| span.end..span.end + 1).collect()
}

#[test]
#[ignore = "needs a GPU"]
fn every_batch_size_matches_and_samples_by_row() {
    let fixture = Fixture::open("gemma3");
    for backend in backends() {
        let mut session = fixture.session(&backend, options(64));
        session.warm_up().unwrap();
        for size in [2, 3, 5, 8, 9, 17, 64] {
            let prompts: Vec<_> = (0..size).map(|index| 0..index % 23 + 1).collect();
            for spans in [prompts.clone(), one_more(&prompts)] {
                let output =
                    run(&mut session, &fixture.tokens, &spans, Readback::Logits(Positions::Last));
                assert_eq!(output.values.len(), size * fixture.vocabulary());
                for (index, logits) in output.values.chunks(fixture.vocabulary()).enumerate() {
                    fixture.assert_logits(spans[index].end - 1, logits);
                    assert_eq!(
                        output.tokens[index],
                        choose_token(logits, policy(index), spans[index].end)
                    );
                    let listed = if index % 3 == 2 { index } else { 0 };
                    assert_eq!(output.candidates[index], best_candidates(logits, listed));
                }
            }
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn prefill_and_decode_rows_share_a_step_and_read_back_as_on_the_reference() {
    let fixture = Fixture::open("qwen2-sliding-f32");
    let model = ReferenceModel::load(&fixture.checkpoint, |_, _| {}).unwrap();
    let steps =
        [vec![0..9, 0..2], vec![9..10, 2..35, 0..36, 0..36, 0..36], vec![10..11, 35..36, 36..37]];
    for backend in backends() {
        for positions in [Positions::Last, Positions::All] {
            for readback in [Readback::Logits(positions), Readback::Hidden(positions)] {
                let mut reference = ReferenceSession::new(&model, options(5)).unwrap();
                let mut session = fixture.session(&backend, options(5));
                for spans in &steps {
                    let actual = run(&mut session, &fixture.tokens, spans, readback).values;
                    let expected = run(&mut reference, &fixture.tokens, spans, readback).values;
                    assert!(
                        relative_error(&actual, &expected) <= fixture.tolerance(),
                        "{readback:?} {spans:?}"
                    );
                }
            }
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn steps_in_flight_give_the_tokens_of_steps_read_in_turn() {
    let fixture = Fixture::open("llama");
    for backend in backends() {
        let mut session = fixture.session(&backend, options(3));
        let [in_turn, in_flight] = [false, true].map(|runs_ahead| {
            let (mut spans, mut tokens) = (vec![0..5, 0..1, 0..12], Vec::new());
            enqueue(&mut session, Some(&fixture.tokens), &spans, Readback::Nothing).unwrap();
            for _ in 0..20 {
                spans = one_more(&spans);
                if !runs_ahead {
                    tokens.push(session.read().unwrap().tokens);
                }
                enqueue(&mut session, None, &spans, Readback::Nothing).unwrap();
                if runs_ahead {
                    assert_refused(
                        enqueue(&mut session, None, &spans, Readback::Nothing),
                        "in flight",
                    );
                    tokens.push(session.read().unwrap().tokens);
                }
            }
            session.read().unwrap();
            tokens
        });
        assert_eq!(in_flight, in_turn);
        assert_refused(session.read(), "nothing to read");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_sequence_whose_logits_go_nan_fails_alone() {
    let fixture = Fixture::open("llama");
    for backend in backends() {
        let (mut session, prompts) = (fixture.session(&backend, options(3)), vec![0..6; 3]);
        run(&mut session, &fixture.tokens, &prompts, Readback::Nothing);
        let cache = &mut session.caches_mut()[0];
        let page = blank(&backend, cache.pages().layout().page_bytes() / 2);
        cache.import_page(table(2, 6).pages()[0], &page).unwrap();

        let output = run(
            &mut session,
            &fixture.tokens,
            &one_more(&prompts),
            Readback::Logits(Positions::Last),
        );
        fixture.assert_logits(6, &output.values[..fixture.vocabulary()]);
        assert!(output.tokens[2] == NO_TOKEN && output.candidates[2].is_empty());
        enqueue(&mut session, None, &vec![7..8; 3], Readback::Nothing).unwrap();
        let failed: Vec<_> =
            session.read().unwrap().tokens.iter().map(|&token| token == NO_TOKEN).collect();
        assert_eq!(failed, [false, false, true]);
    }
}
