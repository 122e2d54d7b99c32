//! Steps that verify drafts, and the drafters that make them.

use std::panic::{AssertUnwindSafe, catch_unwind};

use libmir_cuda::libmir_models::Checkpoint;
use libmir_cuda::libmir_runtime::backend::{
    Draft, Executor, Input, Positions, Readback, SamplingLogits, SequenceStep, Step, check_contract,
};
use libmir_cuda::libmir_runtime::kv::KvElement;
use libmir_cuda::libmir_runtime::{Lookup, SessionOptions, Uuid};
use libmir_cuda::{CudaBackend, CudaModel, CudaModelSession};

use crate::drafting::answers::{self, Open};
use crate::drafting::{CUTS, DRAFTERS, Oracle};
use crate::support::{Fixture, backends, options, relative_error};

fn on(backend: CudaBackend) -> impl Open<CudaModelSession> {
    move |checkpoint: &Checkpoint, options: SessionOptions| {
        CudaModelSession::new(&CudaModel::load(&backend, checkpoint, |_, _| {}).unwrap(), options)
            .unwrap()
    }
}

/// What is wrong with a drafter's guesses or their logits, if anything is.
pub fn fault_of_drafts(oracle: &Oracle, drafts: &[Draft]) -> Option<String> {
    let error = |(draft, logits): (&Draft, &[f32])| {
        // Clusters leave most tokens out.
        let scored = draft.logits.iter().zip(logits).filter(|(_, it)| it.is_finite());
        let (actual, expected): (Vec<f32>, Vec<f32>) = scored.unzip();
        relative_error(&actual, &expected)
    };
    let errors =
        Vec::from_iter(drafts.iter().zip(oracle.logits.chunks(drafts[0].logits.len())).map(error));
    let (tokens, tolerance) =
        (Vec::from_iter(drafts.iter().map(|it| it.token)), 2.5 * oracle.bf16_error);
    (tokens != oracle.drafts || !errors.iter().all(|&error| error <= tolerance))
        .then(|| format!("{tokens:?} for {:?}, off by {errors:?} of {tolerance}", oracle.drafts))
}

/// Goes on after a failure, so that one run shows them all.
fn check_each<T>(cases: impl IntoIterator<Item = T>, check: impl Fn(T)) {
    let outcomes = cases.into_iter().map(|case| catch_unwind(AssertUnwindSafe(|| check(case))));
    assert_eq!(outcomes.filter(Result::is_err).count(), 0, "some cases failed");
}

/// Three sequences go through the fixture's text. Each verifies its next tokens, and wrong ones after those.
fn verify_text(fixture: &Fixture, mut session: CudaModelSession) {
    const RIGHT_AND_WRONG: [[(usize, usize); 3]; 2] =
        [[(2, 1), (0, 0), (0, 15)], [(0, 0), (0, 15), (1, 2)]];
    let (mut cache, width) = (session.limits().cache_manager().unwrap(), fixture.vocabulary());
    let mut leases = [0, 1, 2].map(|_| cache.start());
    for number in 0..15 {
        // The first step starts the prompts, and the second goes on with one of them. The others have one
        // shape, so the last are graphs that replay with other tails.
        let rows =
            |index: usize| if number == 0 || (number, index) == (1, 1) { 2 + index } else { 1 };
        let (counts, starts) =
            (RIGHT_AND_WRONG[number / 2 % 2], leases.each_ref().map(|it| it.token_count()));
        let tokens = [0, 1, 2].map(|index| {
            let (right, wrong) = counts[index];
            [&fixture.tokens[starts[index]..][..rows(index) + right], &vec![1; wrong]].concat()
        });
        leases
            .iter_mut()
            .zip(&tokens)
            .for_each(|(lease, new)| cache.grow(lease, new.len()).unwrap());
        let sequences = [0, 1, 2].map(|index| {
            let ((input, drafts), id) =
                (tokens[index].split_at(rows(index)), Uuid::from_u128(index as u128));
            let mut sequence = SequenceStep::new(
                id,
                Input::Tokens(input),
                leases[index].table(),
                SamplingLogits::None,
            );
            sequence.assumed_drafts = Some(counts[index].0);
            sequence.with_drafts(drafts)
        });
        let positions = if number % 3 == 1 { Positions::Last } else { Positions::All };
        session.enqueue(&Step::new(&sequences).with_readback(Readback::Logits(positions))).unwrap();
        let mut logits = session.read().unwrap().values;
        for (index, lease) in leases.iter_mut().enumerate() {
            let end = starts[index] + rows(index) + counts[index].0;
            let (first, read) = if positions == Positions::All {
                (starts[index], tokens[index].len())
            } else {
                (end - 1, 1)
            };
            fixture.assert_logits(
                first,
                &logits.drain(..read * width).as_slice()[..(end - first) * width],
            );
            cache.take_back(lease, end).unwrap();
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn verified_rows_have_each_fixtures_logits_and_rejected_ones_leave_no_trace() {
    let fixtures = Vec::from_iter([false, true].into_iter().flat_map(Fixture::with_states));
    for backend in backends() {
        check_each(&fixtures, |it| verify_text(it, it.session(&backend, options(3))));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn drafters_have_their_oracles_logits_whole_in_chunks_and_after_rejections() {
    for open in backends().map(on) {
        check_each(
            DRAFTERS.into_iter().flat_map(|name| CUTS.map(|cut| (name, cut))),
            |(name, cut)| {
                let oracle = Oracle::open(name);
                let drafts = oracle.guess(
                    open(&oracle.checkpoint(), options(2)),
                    cut,
                    CudaModelSession::draft_with_logits,
                );
                assert_eq!(fault_of_drafts(&oracle, &drafts), None, "{name}, {cut:?}");
            },
        );
    }
}

#[test]
#[ignore = "needs a GPU"]
fn sessions_with_drafters_keep_the_contract_to_the_bit_with_fp8_too() {
    for open in backends().map(on) {
        check_each(["mtp-qwen3.5", "mtp-deepseek-v3", "eagle3", "dflash2", "assistant"], |name| {
            let checkpoint = Oracle::open(name).checkpoint();
            for element in [KvElement::Bf16, KvElement::Fp8] {
                println!("{name}, {element}");
                check_contract(
                    |it| open(&checkpoint, it.with_deterministic(true).with_kv_element(element)),
                    0.0,
                );
            }
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn lookup_in_long_texts_guesses_what_the_host_does_beside_a_prompt() {
    const LENGTHS: [usize; 4] = [1, 17, 1025, 3000];
    let sizes = serde_json::json!({"max_position_embeddings": 4096});
    let (checkpoint, mut random) =
        (Fixture::open("llama").resized(sizes), fastrand::Rng::with_seed(3));
    let options = SessionOptions::new().with_capacity(5, 4096).with_max_rows(4096);
    for (open, letters) in backends().map(on).zip([2, 3, 50].into_iter().cycle()) {
        let mut session = open(&checkpoint, options);
        let mut cache = session.limits().cache_manager().unwrap();
        let texts = LENGTHS.map(|it| Vec::from_iter((0..it).map(|_| random.u32(..letters))));
        let mut leases = [(); 5].map(|()| cache.start());
        let step = |index: usize, tokens, table| {
            let id = Uuid::from_u128(index as u128);
            SequenceStep::new(id, Input::Tokens(tokens), table, SamplingLogits::None)
        };
        for (text, lease) in texts.iter().zip(&mut leases).skip(1) {
            let known = &text[..text.len() - 1];
            cache.grow(lease, known.len()).unwrap();
            let prompt = SequenceStep::new(
                Uuid::nil(),
                Input::Tokens(known),
                lease.table(),
                SamplingLogits::None,
            );
            session.enqueue(&Step::new(&[prompt])).unwrap();
            session.read().unwrap();
        }
        let counts = [15, 2, 7, 15, 4];
        leases.iter_mut().zip(counts).for_each(|(it, count)| cache.grow(it, 1 + count).unwrap());
        let drafting = texts.iter().enumerate().map(|(index, text)| {
            step(index, &text[text.len() - 1..], leases[index].table())
                .with_own_drafts(counts[index])
        });
        let prompt = step(4, &[1; 5], leases[4].table());
        let sequences = Vec::from_iter([prompt].into_iter().chain(drafting));
        let expected =
            Vec::from_iter(texts.iter().zip(counts).map(|(it, count)| Lookup::fill(it, count)));
        assert_eq!(session.draft(&sequences).unwrap()[1..], expected);
        assert_eq!(session.draft(&sequences[1..]).unwrap(), expected);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn every_drafter_with_weights_gives_the_plain_answers() {
    backends().map(on).for_each(answers::every_drafter_with_weights_gives_the_plain_answers);
}

#[test]
#[ignore = "needs a GPU"]
fn lookup_and_a_second_model_give_the_plain_answers() {
    backends().map(on).for_each(answers::lookup_and_a_second_model_give_the_plain_answers);
}

#[test]
#[ignore = "needs a GPU"]
fn drafts_that_are_always_right_or_always_wrong_give_the_plain_answers() {
    backends()
        .map(on)
        .for_each(answers::drafts_that_are_always_right_or_always_wrong_give_the_plain_answers);
}
