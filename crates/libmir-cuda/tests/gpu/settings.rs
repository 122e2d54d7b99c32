//! Penalties, masks and log-probabilities, checked against the logits that the same step reads back.

use libmir_cuda::libmir_runtime::Uuid;
use libmir_cuda::libmir_runtime::backend::{
    Executor, Input, LogProbabilities, NO_TOKEN, Penalties, Positions, Readback, Sampling,
    SamplingLogits, SequenceStep, Step, StepOutput, TokenMask,
};
use libmir_cuda::libmir_runtime::kv::BlockTable;
use libmir_cuda::mircuda::bf16;
use libmir_reference::{
    adjust_logits, apply_mask, best_candidates, choose_token, log_probabilities,
};

use crate::support::{Fixture, assert_refused, backends, options, table};

/// Odd, and narrower than the head.
const VOCABULARY: usize = 101;

/// Each sequence has another mix of the settings.
fn with_settings<'a>(
    mut step: SequenceStep<'a>,
    index: usize,
    mask: &'a TokenMask,
) -> SequenceStep<'a> {
    let sampling = Sampling::new(0.9, 0, 0.95, index as u64).unwrap().with_min_p(0.05).unwrap();
    step.sampling =
        [SamplingLogits::None, sampling.into(), SamplingLogits::TopK { k: 7 }][index % 3];
    step.penalties = (index & 1 != 0).then(|| Penalties::new(1.5, 0.25, 0.5).unwrap());
    step.prompt_length = index + 1;
    step.allowed = (index & 2 != 0).then_some(mask);
    step.log_probabilities = (index & 4 != 0).then_some((index - index.min(4)) * 20);
    step
}

fn adjusted(logits: &[f32], step: &SequenceStep, history: &[u32]) -> Vec<f32> {
    let mut logits = logits.to_vec();
    adjust_logits(
        &mut logits,
        step.penalties.unwrap_or_default(),
        step.biases,
        history,
        step.prompt_length,
    );
    if let Some(mask) = step.allowed {
        apply_mask(&mut logits, mask);
    }
    logits.into_iter().map(|logit| bf16::from_f32(logit).to_f32()).collect()
}

fn assert_scores(actual: &LogProbabilities, expected: &LogProbabilities) {
    assert!((actual.chosen - expected.chosen).abs() < 1e-5);
    assert_eq!(actual.top.len(), expected.top.len());
    for (actual, expected) in actual.top.iter().zip(&expected.top) {
        assert_eq!(actual.token, expected.token);
        assert!((actual.log_probability - expected.log_probability).abs() < 1e-5);
    }
}

fn assert_row(output: &StepOutput, row: usize, step: &SequenceStep, history: &[u32]) {
    let logits = &output.values[row * output.values.len() / output.tokens.len()..][..VOCABULARY];
    let (adjusted, token) = (adjusted(logits, step, history), output.tokens[row]);
    assert_eq!(token, choose_token(&adjusted, step.sampling, history.len()), "row {row}");
    let listed = if let SamplingLogits::TopK { k } = step.sampling { k } else { 0 };
    assert_eq!(output.candidates[row], best_candidates(&adjusted, listed));
    assert_eq!(output.log_probabilities[row].is_some(), step.log_probabilities.is_some());
    if let Some((scores, count)) =
        output.log_probabilities[row].as_ref().zip(step.log_probabilities)
    {
        assert_scores(scores, &log_probabilities(logits, token, count).unwrap());
    }
}

fn run(session: &mut impl Executor, sequences: &[SequenceStep]) -> StepOutput {
    let step = Step::new(sequences).with_readback(Readback::Logits(Positions::Last));
    session.enqueue(&step).unwrap();
    session.read().unwrap()
}

#[test]
#[ignore = "needs a GPU"]
fn every_row_of_a_padded_batch_follows_its_own_settings() {
    const SEQUENCES: usize = 17;
    let fixture = Fixture::open("llama");
    let mut mask = TokenMask::none(VOCABULARY);
    (0..VOCABULARY as u32).step_by(20).for_each(|token| mask.allow(token));
    for backend in backends() {
        let mut session =
            fixture.session(&backend, options(32).with_sampled_vocabulary(VOCABULARY));
        let mut histories: Vec<_> =
            (1..=SEQUENCES).map(|length| fixture.tokens[..length].to_vec()).collect();
        for round in 0..16 {
            let tables: Vec<_> =
                (0..SEQUENCES).map(|index| table(index, histories[index].len())).collect();
            let sequences = (0..SEQUENCES).map(|index| {
                let input =
                    if round == 0 { Input::Tokens(&histories[index]) } else { Input::Sampled };
                let id = Uuid::from_u128(index as u128);
                let plain = SequenceStep::new(id, input, &tables[index], SamplingLogits::None);
                // Steps with no settings must keep the history too.
                if round % 3 == 2 { plain } else { with_settings(plain, index, &mask) }
            });
            let sequences: Vec<_> = sequences.collect();
            let output = run(&mut session, &sequences);
            for (row, sequence) in sequences.iter().enumerate() {
                assert_row(&output, row, sequence, &histories[row]);
            }
            histories
                .iter_mut()
                .zip(output.tokens)
                .for_each(|(history, token)| history.push(token));
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_copied_page_keeps_its_keys_values_and_history() {
    let fixture = Fixture::open("gemma4");
    let (tokens, id) = (&fixture.tokens[..8], Uuid::new_v4());
    let penalties = Penalties::new(1.0, 100.0, 0.0).unwrap();
    for backend in backends() {
        let mut session = fixture.session(&backend, options(1));
        session.prefill(id, &tokens[..7], &table(0, 7), SamplingLogits::None).unwrap();
        for (from, to) in table(0, 7).pages().iter().zip([3, 5]) {
            session.copy_page(*from, to).unwrap();
        }
        assert_refused(session.copy_page(0, 32), "page 32");

        let copies = BlockTable::from_pages(vec![3, 5], 8);
        let policy = SamplingLogits::TopK { k: 256 };
        let step = SequenceStep::new(id, Input::Tokens(&tokens[7..]), &copies, policy);
        let output = run(&mut session, &[step.with_penalties(penalties, 0)]);
        fixture.assert_logits(7, &output.values);
        let expected = adjusted(&output.values, &step.with_penalties(penalties, 0), tokens);
        assert_eq!(output.candidates[0], best_candidates(&expected, 256));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_mask_that_allows_nothing_fails_its_row_alone() {
    let fixture = Fixture::open("llama");
    let (nothing, tables) = (TokenMask::none(fixture.vocabulary()), [table(0, 3), table(1, 3)]);
    let [first, second] = [0, 1].map(|index| {
        let (id, input) = (Uuid::new_v4(), Input::Tokens(&fixture.tokens[..3]));
        SequenceStep::new(id, input, &tables[index], SamplingLogits::None).with_log_probabilities(2)
    });
    for backend in backends() {
        let mut session = fixture.session(&backend, options(2));
        let output = run(&mut session, &[first.with_allowed(&nothing), second]);
        assert_eq!((output.tokens[0], &output.log_probabilities[0]), (NO_TOKEN, &None));
        assert_eq!(output.tokens[1], output.log_probabilities[1].as_ref().unwrap().top[0].token);
    }
}
