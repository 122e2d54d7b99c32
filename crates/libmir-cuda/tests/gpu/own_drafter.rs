//! A drafter from outside the crate.

#[path = "../../examples/drafter/heads.rs"]
mod heads;

use libmir_cuda::libmir_models::{Checkpoint, DrafterNeeds};
use libmir_cuda::libmir_runtime::backend::{
    Executor, Input, SamplingLogits, SequenceStep, Step, check_contract,
};
use libmir_cuda::libmir_runtime::{SessionOptions, Uuid};
use libmir_cuda::{CudaBackend, CudaModel, CudaModelSession, DeviceDrafter};

use self::heads::{Heads, own_head};
use crate::drafting::{Oracle, answers};
use crate::support::{Fixture, backend, backends, options};

const HEADS: usize = 3;

/// Head n is the model's own, with each row n tokens later.
fn turned_heads(backend: &CudaBackend, checkpoint: &Checkpoint, options: &SessionOptions) -> Heads {
    let turned = |tokens: usize| {
        let mut head = own_head(checkpoint).unwrap();
        head.rotate_right(tokens * checkpoint.spec().hidden_size);
        head
    };
    Heads::new(backend, checkpoint, options, &Vec::from_iter((0..HEADS).map(turned))).unwrap()
}

fn open(
    backend: &CudaBackend,
    checkpoint: &Checkpoint,
    options: SessionOptions,
) -> CudaModelSession {
    let model = CudaModel::load(backend, checkpoint, |_, _| {}).unwrap();
    CudaModelSession::with_drafter(&model, options, turned_heads(backend, checkpoint, &options))
        .unwrap()
}

#[test]
#[ignore = "needs a GPU"]
fn it_reads_the_last_hidden_state_that_stands_also_in_graphs() {
    let fixture = Fixture::open("llama");
    let vocabulary = fixture.vocabulary();
    for backend in backends() {
        let mut session = open(&backend, &fixture.checkpoint, options(1));
        let mut cache = session.limits().cache_manager().unwrap();
        let (mut lease, mut input, mut best) = (cache.start(), &fixture.tokens[..5], Vec::new());
        // Each step is made to keep so many of the text's own tokens as drafts.
        for number in 0..14 {
            let (first, kept) = (lease.token_count(), usize::from(number % 3 == 1));
            let drafts = [fixture.tokens[first + input.len()], 1];
            cache.grow(&mut lease, input.len() + HEADS).unwrap();
            let step = |table| {
                SequenceStep::new(Uuid::nil(), Input::Tokens(input), table, SamplingLogits::None)
            };
            if number > 0 {
                let guessed = session.draft(&[step(lease.table()).with_own_drafts(HEADS)]).unwrap();
                for (turn, &token) in guessed[0].iter().enumerate() {
                    let unturned = (token as usize + vocabulary - turn) % vocabulary;
                    assert!(best.contains(&unturned), "step {number}: {guessed:?}, {best:?}");
                }
            }
            let mut table = lease.table().clone();
            table.set_token_count(first + input.len() + drafts.len());
            let mut sequence = step(&table).with_drafts(&drafts);
            sequence.assumed_drafts = Some(kept);
            session.enqueue(&Step::new(&[sequence])).unwrap();
            session.read().unwrap();

            // Its product is not the model's, so it may break a near tie the other way.
            let logits = backend.stream().read(session.logits()).unwrap();
            let logits = Vec::from_iter(logits[kept * vocabulary..].iter().map(|it| it.to_f32()));
            let top = logits[..vocabulary].iter().copied().fold(f32::MIN, f32::max);
            best = (0..vocabulary).filter(|&it| logits[it] >= top - top.abs() / 64.0).collect();
            let length = first + input.len() + kept;
            cache.take_back(&mut lease, length).unwrap();
            input = &fixture.tokens[length..][..1];
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn its_sessions_keep_the_contract_and_give_the_plain_answers() {
    for backend in backends() {
        let checkpoint = Fixture::open("qwen3.5").checkpoint;
        check_contract(|it| open(&backend, &checkpoint, it.with_deterministic(true)), 0.0);
        answers::a_sessions_drafter_gives_the_plain_answers(|it, options| {
            open(&backend, it, options)
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn needs_are_checked_and_take_their_share_of_each_page() {
    let (backend, options) = (backend(), options(1));
    let load = |checkpoint: &Checkpoint| CudaModel::load(&backend, checkpoint, |_, _| {}).unwrap();
    let checkpoint = Fixture::open("llama").checkpoint;
    let (model, needs) = (load(&checkpoint), turned_heads(&backend, &checkpoint, &options).needs());
    let refusal = |model: &CudaModel, needs| {
        model.fitting_pages_beside(needs, &options).unwrap_err().to_string()
    };
    for (needs, cause) in [
        (DrafterNeeds::new(0), "max_drafts"),
        (needs.with_mask_token(u32::MAX), "mask_token"),
        (needs.with_last_tap(99), "last_tap"),
        (needs.with_carried_width(7), "carried_width"),
    ] {
        assert!(refusal(&model, needs).contains(cause), "{cause}");
    }
    assert!(refusal(&load(&Oracle::open("eagle3").checkpoint()), needs).contains("second drafter"));

    let pages = model.fitting_pages_beside(needs.with_carried_width(1 << 24), &options).unwrap();
    assert!(pages << 25 <= backend.context().device().total_memory);
}
