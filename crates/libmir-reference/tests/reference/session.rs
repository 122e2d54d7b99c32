use libmir_models::{Checkpoint, bf16};
use libmir_reference::{Error, ReferenceSession, best_candidates, choose_token};
use libmir_runtime::{
    Error as RuntimeError,
    backend::{
        Executor, Input, NO_TOKEN, Positions, Readback, Sampling, SamplingLogits, SequenceStep,
        Step,
    },
    kv::BlockTable,
};

use crate::support::{
    ALL_LOGITS, Fixture, PAGE_COUNT, logits_in_chunks, open_session, options, run, sequence,
    session, table,
};

const VOCABULARY: usize = 128;
const HIDDEN_SIZE: usize = 64;
const LAST_LOGITS: Readback = Readback::Logits(Positions::Last);

fn llama() -> ReferenceSession {
    open_session(Fixture::open("llama").folder)
}

fn seeded(mut sequence: SequenceStep, seed: u64) -> SequenceStep {
    sequence.sampling = Sampling::new(3.0, 0, 1.0, seed).unwrap().into();
    sequence
}

fn refusal(session: &mut ReferenceSession, sequences: &[SequenceStep]) -> RuntimeError {
    match session.enqueue(&Step::new(sequences)) {
        Err(Error::Runtime(error)) => error,
        other => panic!("expected a refusal, got {other:?}"),
    }
}

#[test]
fn a_ragged_batch_changes_no_bit() {
    let Fixture { folder, tokens, .. } = Fixture::open("llama");
    let (first, second) = (&tokens[..7], &tokens[7..12]);
    let mut session = llama();
    run(&mut session, &[sequence(0, Input::Tokens(&first[..6]), &table(0, 6))], Readback::Nothing);
    let tables = [table(1, 5), table(0, 7)];
    let batch = [
        sequence(1, Input::Tokens(second), &tables[0]),
        sequence(0, Input::Tokens(&first[6..]), &tables[1]),
    ];
    let [first, second] = [first, second].map(|tokens| logits_in_chunks(&folder, tokens, 7));
    let decoded = &first[6 * VOCABULARY..];
    assert_eq!(run(&mut session, &batch, ALL_LOGITS).values, [&second, decoded].concat());
    assert_eq!(
        run(&mut session, &batch, LAST_LOGITS).values,
        [&second[4 * VOCABULARY..], decoded].concat()
    );
}

#[test]
fn sequences_that_share_a_page_share_its_tokens() {
    let Fixture { folder, tokens, .. } = Fixture::open("llama");
    let mut session = llama();
    let (prefix, branch) =
        (BlockTable::from_pages(vec![9], 4), BlockTable::from_pages(vec![9, 2], 6));
    run(&mut session, &[sequence(0, Input::Tokens(&tokens[..4]), &prefix)], Readback::Nothing);
    let output =
        run(&mut session, &[sequence(1, Input::Tokens(&tokens[4..6]), &branch)], ALL_LOGITS);
    assert_eq!(output.values, logits_in_chunks(folder, &tokens[..6], 6)[4 * VOCABULARY..]);
}

#[test]
fn hidden_states_are_the_input_of_the_head() {
    let checkpoint = Checkpoint::open(Fixture::open("llama").folder).unwrap();
    let (mut session, table) = (llama(), table(0, 3));
    let prompt = [sequence(0, Input::Tokens(&[1, 2, 3]), &table)];
    let all = run(&mut session, &prompt, Readback::Hidden(Positions::All)).values;
    let last = run(&mut session, &prompt, Readback::Hidden(Positions::Last)).values;
    assert_eq!(last, all[2 * HIDDEN_SIZE..]);

    let mut head = [0.0; HIDDEN_SIZE];
    checkpoint.tensor("lm_head.weight").unwrap().read_f32(5..6, 0..HIDDEN_SIZE, &mut head).unwrap();
    let logit: f32 = head.iter().zip(last).map(|(weight, state)| weight * state).sum();
    assert!((logit - run(&mut session, &prompt, LAST_LOGITS).values[5]).abs() < 1e-5);
}

#[test]
fn candidates_come_only_where_they_are_asked_for() {
    let tables = [table(0, 2), table(1, 2)];
    let mut batch = [0, 1].map(|id| sequence(id as u128, Input::Tokens(&[1, 2]), &tables[id]));
    batch[1].sampling = SamplingLogits::TopK { k: 5 };
    let output = run(&mut llama(), &batch, LAST_LOGITS);
    let best = best_candidates(&output.values[VOCABULARY..], 5);
    assert_eq!(output.tokens, [best[0].token; 2]);
    assert_eq!(output.candidates, [Vec::new(), best]);
}

#[test]
fn a_step_continues_from_a_token_that_is_not_read_yet() {
    let mut session = llama();
    assert!(matches!(session.read(), Err(Error::Runtime(RuntimeError::NothingToRead))));
    session.enqueue(&Step::new(&[sequence(0, Input::Tokens(&[1, 2]), &table(0, 2))])).unwrap();
    let (three, four) = (table(0, 3), table(0, 4));
    session
        .enqueue(&Step::new(&[sequence(0, Input::Sampled, &three)]).with_readback(ALL_LOGITS))
        .unwrap();
    assert_eq!(
        refusal(&mut session, &[sequence(0, Input::Sampled, &four)]),
        RuntimeError::TooManySteps
    );

    let tokens = [1, 2, session.read().unwrap().tokens[0]];
    let expected = logits_in_chunks(Fixture::open("llama").folder, &tokens, 3);
    assert_eq!(session.read().unwrap().values, expected[2 * VOCABULARY..]);
}

#[test]
fn a_refused_step_changes_nothing() {
    let mut session = llama();
    run(&mut session, &[sequence(0, Input::Tokens(&[1, 2]), &table(0, 2))], Readback::Nothing);
    let mut refused = |id, input, table| refusal(&mut session, &[sequence(id, input, &table)]);
    let (token, page) = (Input::Tokens(&[3]), PAGE_COUNT as u32);
    assert!(matches!(
        refused(0, Input::Tokens(&[128]), table(0, 1)),
        RuntimeError::TokenOutOfRange { .. }
    ));
    assert!(matches!(
        refused(0, token, table(0, 513)),
        RuntimeError::ContextExceeded { max_context: 512, .. }
    ));
    assert!(matches!(
        refused(0, token, BlockTable::from_pages(vec![0], 5)),
        RuntimeError::TableTooShort { .. }
    ));
    assert!(matches!(
        refused(0, token, BlockTable::from_pages(vec![page], 1)),
        RuntimeError::PageOutOfRange { .. }
    ));
    assert!(matches!(refused(1, Input::Sampled, table(0, 1)), RuntimeError::NotSampled { .. }));

    let mut untroubled = llama();
    run(&mut untroubled, &[sequence(0, Input::Tokens(&[1, 2]), &table(0, 2))], Readback::Nothing);
    let next = |session| run(session, &[sequence(0, Input::Sampled, &table(0, 3))], ALL_LOGITS);
    assert_eq!(next(&mut session), next(&mut untroubled));
}

#[test]
fn a_draw_depends_on_its_seed_and_position_alone() {
    let (mut session, tables) = (llama(), [table(0, 3), table(1, 3), table(2, 3)]);
    let prompt = |lane: usize, seed| {
        seeded(sequence(lane as u128, Input::Tokens(&[1, 2, 3]), &tables[lane]), seed)
    };
    let mut drawn = Vec::new();
    for seed in 0..6 {
        let alone = run(&mut session, &[prompt(0, seed)], LAST_LOGITS);
        let batch =
            run(&mut session, &[prompt(0, 99), prompt(1, 98), prompt(2, seed)], Readback::Nothing);
        assert_eq!(alone.tokens[0], batch.tokens[2]);
        assert_eq!(alone.tokens[0], choose_token(&alone.values, prompt(0, seed).sampling, 3));
        drawn.push(alone.tokens[0]);
    }
    assert!(drawn.iter().any(|&token| token != drawn[0]));
}

#[test]
fn the_padding_of_a_wide_head_is_never_sampled() {
    let checkpoint = Checkpoint::open(Fixture::open("llama-biases-f16").folder).unwrap();
    let mut session = session(&checkpoint, options().with_sampled_vocabulary(3));
    let table = table(0, 1);
    let mut prompt = sequence(0, Input::Tokens(&[100]), &table);
    for seed in 0..20 {
        assert!(run(&mut session, &[seeded(prompt, seed)], Readback::Nothing).tokens[0] < 3);
    }
    prompt.sampling = SamplingLogits::TopK { k: 10 };
    let output = run(&mut session, &[prompt], LAST_LOGITS);
    assert_eq!(output.values.len(), 101);
    assert_eq!(output.candidates[0], best_candidates(&output.values[..3], 3));
}

#[test]
fn nan_stays_within_its_sequence() {
    let poison_token_0 = |bytes: &mut [u8]| bytes[..2].copy_from_slice(&bf16::NAN.to_le_bytes());
    let folder = Fixture::open("llama").with_tensors("embed_tokens.weight", poison_token_0);
    let (mut session, mut clean) = (open_session(&folder), llama());
    for (length, bad, good) in [
        (3, Input::Tokens(&[1, 0, 2]), Input::Tokens(&[1, 5, 2])),
        (4, Input::Sampled, Input::Sampled),
    ] {
        let tables = [table(0, length), table(1, length)];
        let batch = [sequence(0, bad, &tables[0]), sequence(1, good, &tables[1])];
        let expected = run(&mut clean, &batch[1..], Readback::Nothing).tokens[0];
        assert_eq!(run(&mut session, &batch, Readback::Nothing).tokens, [NO_TOKEN, expected]);
    }
    // The rest of the reused page still holds NaN.
    let reuse =
        |session| run(session, &[sequence(2, Input::Tokens(&[7]), &table(0, 1))], ALL_LOGITS);
    assert_eq!(reuse(&mut session), reuse(&mut clean));
}
