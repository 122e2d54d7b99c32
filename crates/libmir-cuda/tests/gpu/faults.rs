//! Failed allocations, careless drops and many threads: nothing panics, leaks or hangs.
//!
//! They test the host's bookkeeping, which both kernel paths share, so they take one path.

use std::any::Any;
use std::sync::Barrier;
use std::thread;

use libmir_cuda::libmir_runtime::Uuid;
use libmir_cuda::libmir_runtime::backend::{
    Executor, Input, Positions, Readback, SamplingLogits, SequenceStep, Step,
};
use libmir_cuda::mircuda::Error::{OutOfMemory, OutOfPinnedMemory};
use libmir_cuda::{CudaBackend, CudaModel, CudaModelSession, Error, Result};

use crate::support::{Fixture, assert_refused, backend, blank, options, read, table};

/// Between them: experts, biases, sinks, norms of every kind, packed weights and a column order.
const FIXTURES: [&str; 3] =
    ["gemma4-routed-multimodal", "gpt-oss-mxfp4", "gptq-qwen3-moe-desc-act"];
const PROMPT: usize = 8;
const ID: Uuid = Uuid::nil();

/// Runs `job` with its first allocation failing, then its second, and so on until it needs no more.
/// Returns its result and the number of failures.
fn fail_each_allocation<T>(
    backend: &CudaBackend,
    mut job: impl FnMut() -> Result<T>,
) -> (T, usize) {
    let (context, used) = (backend.context(), backend.pool().used_bytes());
    let mut failures = 0;
    loop {
        context.fail_allocation_after(Some(failures));
        let outcome = job();
        let has_failed = context.fail_allocation_after(None).is_none();
        match outcome {
            Ok(_) if has_failed => panic!("the failure of allocation {failures} was ignored"),
            Ok(result) => return (result, failures),
            Err(Error::Cuda(OutOfMemory { .. } | OutOfPinnedMemory { .. })) if has_failed => {}
            Err(error) => panic!("at allocation {failures}: {error}"),
        }
        assert_eq!(backend.pool().used_bytes(), used, "allocation {failures} leaks");
        failures += 1;
    }
}

/// The reserved bytes are the driver's own count.
#[track_caller]
fn assert_nothing_is_left(backend: &CudaBackend) {
    backend.synchronize().unwrap();
    backend.trim_memory_pool(0).unwrap();
    assert_eq!((backend.pool().used_bytes(), backend.pool().reserved_bytes()), (0, Ok(0)));
}

/// Enqueues the fixture's tokens from `first` up to `end`, with all their logits.
fn enqueue(
    session: &mut CudaModelSession,
    fixture: &Fixture,
    first: usize,
    end: usize,
) -> Result<()> {
    let (input, table) = (Input::Tokens(&fixture.tokens[first..end]), table(0, end));
    let sequences = [SequenceStep::new(ID, input, &table, SamplingLogits::None)];
    session.enqueue(&Step::new(&sequences).with_readback(Readback::Logits(Positions::All)))
}

/// Runs a prompt and `steps` decode steps in a new session, and checks their logits.
fn assert_runs(model: &CudaModel, fixture: &Fixture, steps: usize) {
    let mut session = CudaModelSession::new(model, options(1)).unwrap();
    let decodes = (PROMPT..PROMPT + steps).map(|position| (position, position + 1));
    for (first, end) in [(0, PROMPT)].into_iter().chain(decodes) {
        enqueue(&mut session, fixture, first, end).unwrap();
        fixture.assert_logits(first, &session.read().unwrap().values);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn any_allocation_of_a_load_may_fail() {
    let backend = backend();
    for fixture in FIXTURES.map(Fixture::open) {
        let load = || CudaModel::load(&backend, &fixture.checkpoint, |_, _| {});
        let (model, failures) = fail_each_allocation(&backend, load);
        assert!(failures > 10, "{failures}");
        assert_runs(&model, &fixture, 1);
    }
    assert_nothing_is_left(&backend);
}

#[test]
#[ignore = "needs a GPU"]
fn any_allocation_of_a_session_or_its_steps_may_fail() {
    let fixture = Fixture::open(FIXTURES[0]);
    let backend = backend();
    let model = fixture.model(&backend);
    let (mut session, failures) =
        fail_each_allocation(&backend, || CudaModelSession::new(&model, options(1)));
    assert!(failures > 10, "{failures}");

    // Steps allocate only the pinned memory of their results, which later ones use again.
    for (first, end) in [(0, PROMPT), (PROMPT, PROMPT + 1)] {
        let step = || enqueue(&mut session, &fixture, first, end);
        assert_eq!(fail_each_allocation(&backend, step).1 > 0, first == 0);
        fixture.assert_logits(first, &session.read().unwrap().values);
    }
    drop((model, session));
    assert_nothing_is_left(&backend);
}

#[test]
#[ignore = "needs a GPU"]
fn the_token_of_a_failed_step_is_not_taken_for_the_one_before() {
    let fixture = Fixture::open("llama");
    let backend = backend();
    let mut session = fixture.session(&backend, options(1));
    let (input, prompt) = (Input::Tokens(&fixture.tokens[..PROMPT]), table(0, PROMPT));
    session
        .enqueue(&Step::new(&[SequenceStep::new(ID, input, &prompt, SamplingLogits::None)]))
        .unwrap();
    session.read().unwrap();

    // The next step runs, and then finds no memory for its logits.
    backend.context().fail_allocation_after(Some(0));
    assert_refused(enqueue(&mut session, &fixture, PROMPT, PROMPT + 1), "pinned");
    assert_refused(session.decode_sampled(ID, &table(0, PROMPT + 1)), "sampled");
}

#[test]
#[ignore = "needs a GPU"]
fn a_model_is_loaded_and_dropped_a_hundred_times() {
    let fixture = Fixture::open("gpt-oss-mxfp4");
    let backend = backend();
    for round in 1..=100 {
        let model = fixture.model(&backend);
        if round % 25 == 0 {
            assert_runs(&model, &fixture, 1);
        }
        drop(model);
        assert_eq!(backend.pool().used_bytes(), 0, "round {round} leaks");
    }
    assert_nothing_is_left(&backend);
}

#[test]
#[ignore = "needs a GPU"]
fn everything_may_be_dropped_in_any_order_with_work_in_flight() {
    let fixture = Fixture::open("gpt-oss-mxfp4");
    let backend = backend();
    let (stream, pool) = (backend.stream(), backend.pool());
    for seed in 0..12 {
        let model = fixture.model(&backend);
        let [mut decoding, mut unread] =
            [(); 2].map(|()| CudaModelSession::new(&model, options(1)).unwrap());
        let logits = decoding.decode(ID, 0, &table(0, 1)).unwrap().view(..).unwrap();
        let mut kept = blank(&backend, logits.len());
        let graph = stream.capture(|stream| stream.copy(&logits, &mut kept)).unwrap();

        // Zeroing holds the stream up, so that the host gets ahead of it.
        let mut ballast = pool.allocate::<u8>(stream, 1 << 30).unwrap();
        (0..20).for_each(|_| stream.zero(&mut ballast).unwrap());
        decoding.decode(ID, fixture.tokens[0], &table(0, 1)).unwrap();
        enqueue(&mut unread, &fixture, 0, PROMPT).unwrap();
        graph.launch(stream).unwrap();

        let mut things: [Box<dyn Any>; 6] = [
            Box::new(model),
            Box::new(decoding),
            Box::new(unread),
            Box::new(logits),
            Box::new(graph),
            Box::new(ballast),
        ];
        fastrand::Rng::with_seed(seed).shuffle(&mut things);
        let _take_any_freed_memory = things.map(|thing| {
            drop(thing);
            pool.allocate::<u8>(stream, 1 << 16).unwrap()
        });
        fixture.assert_logits(0, &read(&backend, &kept));
    }
    assert_nothing_is_left(&backend);
}

#[test]
#[ignore = "needs a GPU"]
fn threads_load_and_run_on_one_backend() {
    let (dense, routed) = (Fixture::open("llama"), FIXTURES.map(Fixture::open));
    let backend = backend();
    let (shared, start) = (dense.model(&backend), Barrier::new(routed.len()));
    thread::scope(|scope| {
        for fixture in &routed {
            scope.spawn(|| {
                start.wait();
                for _ in 0..3 {
                    assert_runs(&shared, &dense, 8);
                    assert_runs(&fixture.model(&backend), fixture, 8);
                    backend.trim_memory_pool(0).unwrap();
                }
            });
        }
    });
    drop(shared);
    assert_nothing_is_left(&backend);
}
