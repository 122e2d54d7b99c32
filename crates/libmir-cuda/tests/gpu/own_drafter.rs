//! A drafter from outside the crate.

#[path = "../../examples/drafter/heads.rs"]
mod heads;

use libmir_cuda::kernels::HeadTokens;
use libmir_cuda::libmir_models::{Checkpoint, DrafterNeeds};
use libmir_cuda::libmir_runtime::backend::{
    Bias, Executor, Input, SamplingLogits, SequenceStep, Step, check_contract,
};
use libmir_cuda::libmir_runtime::{SessionOptions, Uuid};
use libmir_cuda::mircuda::DeviceBuffer;
use libmir_cuda::{
    CudaBackend, CudaModel, CudaModelSession, DeviceDrafter, DraftSlots, Result, StepRows, Tokens,
};

use self::heads::{Heads, own_head};
use crate::drafting::{Oracle, answers};
use crate::support::{Fixture, backend, backends, options, table};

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
fn a_graph_guesses_what_was_guessed_ahead() {
    let fixture = Fixture::open("llama");
    for backend in backends() {
        let mut session = open(&backend, &fixture.checkpoint, options(1).with_deterministic(true));
        let mut cache = session.limits().cache_manager().unwrap();
        let mut lease = cache.start();
        for (number, token) in fixture.tokens[..12].chunks(1).enumerate() {
            let (length, count) = (lease.token_count() + 1, if number == 0 { 0 } else { HEADS });
            cache.grow(&mut lease, 1 + count).unwrap();
            let input = Input::Tokens(token);
            let step = SequenceStep::new(Uuid::nil(), input, lease.table(), SamplingLogits::None);
            let guessed = session.draft(&[step.with_own_drafts(count)]).unwrap().concat();
            let force = |(at, &token)| Bias::force(token).with_positions(at..at + 1);
            let forced = Vec::from_iter(guessed.iter().enumerate().map(force));
            let step = step.with_own_drafts(count).with_biases(&forced, length);
            session.enqueue(&Step::new(&[step])).unwrap();
            assert_eq!(session.read().unwrap().accepted.concat().len(), count, "step {number}");
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_guess_that_stands_for_no_token_gives_token_0() {
    #[derive(Debug)]
    struct Wild(DeviceBuffer<u32>, HeadTokens);

    impl DeviceDrafter for Wild {
        fn needs(&self) -> DrafterNeeds {
            DrafterNeeds::new(3)
        }

        fn guess(&mut self, _: StepRows, _: Tokens, slots: &mut DraftSlots) -> Result<()> {
            (0..slots.passes())
                .try_for_each(|pass| slots.fill(pass, &self.0.view(pass..pass + 1)?, Some(&self.1)))
        }
    }

    let backend = backend();
    let model = CudaModel::load(&backend, &Fixture::open("llama").checkpoint, |_, _| {}).unwrap();
    let upload = |words: &[u32]| backend.pool().upload(backend.stream(), words).unwrap();
    let wild = Wild(upload(&[0, 1, 2]), HeadTokens::Listed(upload(&[1 << 30, 7])));
    let mut session = CudaModelSession::with_drafter(&model, options(1), wild).unwrap();
    let table = table(0, 4);
    let step = SequenceStep::new(Uuid::nil(), Input::Tokens(&[1]), &table, SamplingLogits::None);
    assert_eq!(session.draft(&[step.with_own_drafts(3)]).unwrap(), [[0, 7, 0]]);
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
