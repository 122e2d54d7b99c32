//! A rank that fails takes the others with it, and none is left waiting.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use libmir_models::Checkpoint;
use libmir_reference::{ReferenceModel, ReferenceRanks, ThreadCollective};
use libmir_runtime::backend::{Collective, Executor, Input, Step};
use libmir_runtime::{Error, Result};

use crate::support::{Fixture, options, sequence, table};

/// Runs `fault` after so many of its calls have succeeded.
struct Faulty {
    end: ThreadCollective,
    calls_left: AtomicUsize,
    fault: fn() -> Result<()>,
}

impl Faulty {
    fn count(&self) -> Result<()> {
        if self.calls_left.fetch_sub(1, Ordering::Relaxed) == 1 { (self.fault)() } else { Ok(()) }
    }
}

impl Collective for Faulty {
    type Buffer = [f32];

    fn rank(&self) -> usize {
        self.end.rank()
    }

    fn ranks(&self) -> usize {
        self.end.ranks()
    }

    fn sum(&self, values: &mut [f32]) -> Result<()> {
        self.end.sum(values).and_then(|()| self.count())
    }

    fn gather(&self, own: &[f32], all: &mut [f32]) -> Result<()> {
        self.end.gather(own, all).and_then(|()| self.count())
    }

    fn fail(&self, reason: &str) {
        self.end.fail(reason);
    }
}

fn llama() -> ReferenceModel {
    let checkpoint = Checkpoint::open(Fixture::open("llama").folder).unwrap();
    ReferenceModel::load(&checkpoint, |_, _| {}).unwrap()
}

fn without_hanging(test: impl FnOnce() + Send + 'static) {
    let (done, wait) = mpsc::channel();
    thread::spawn(move || {
        test();
        done.send(())
    });
    wait.recv_timeout(Duration::from_secs(120)).unwrap();
}

/// Has a rank meet `fault` at each exchange of a second step in turn.
fn assert_fails_the_step(fault: fn() -> Result<()>, message: &str) {
    let (model, table) = (llama(), table(0, 3));
    let sequences = [sequence(0, Input::Tokens(&[5, 8, 13]), &table)];
    // The embedding, two sums a layer, and the logits.
    let exchanges = 2 + 2 * model.spec().layers.len();
    for call in 1..=exchanges {
        let rank = call % 4;
        let ends = ThreadCollective::group(4).into_iter().map(|end| {
            let calls = if end.rank() == rank { exchanges + call } else { usize::MAX };
            Faulty { end, calls_left: calls.into(), fault }
        });
        let mut ranks = ReferenceRanks::linked_by(&model, ends.collect(), options()).unwrap();
        ranks.enqueue(&Step::new(&sequences)).unwrap();
        for _ in 0..2 {
            let error = ranks.enqueue(&Step::new(&sequences)).unwrap_err();
            assert_eq!(error.to_string(), format!("rank {rank} failed: {message}"));
        }
        assert_eq!(ranks.read().unwrap().tokens.len(), 1);
        assert_eq!(ranks.read().unwrap_err().to_string(), Error::NothingToRead.to_string());
    }
}

#[test]
fn an_error_on_any_rank_fails_that_step_and_all_later_ones() {
    without_hanging(|| {
        assert_fails_the_step(|| Err(Error::EmptyStep), "the step has no sequences")
    });
}

#[test]
fn so_does_a_panic() {
    without_hanging(|| assert_fails_the_step(|| panic!("on purpose"), "it panicked"));
}

#[test]
fn a_rank_that_is_gone_fails_the_one_that_waits() {
    without_hanging(|| {
        let [first, second] = ThreadCollective::group(2).try_into().unwrap();
        let waiting = thread::spawn(move || [first.sum(&mut [1.0]), first.sum(&mut [1.0])]);
        let mut values = [2.0];
        second.sum(&mut values).unwrap();
        drop(second);
        let gone = Error::RankFailed { rank: 1, message: "it is gone".into() };
        assert_eq!((values, waiting.join().unwrap()), ([3.0], [Ok(()), Err(gone)]));
    });
}

#[test]
fn buffers_of_other_lengths_fail_every_rank() {
    let misfits: [fn(&ThreadCollective) -> Result<()>; 2] =
        [|end| end.sum(&mut [1.0, 2.0]), |end| end.gather(&[1.0], &mut [0.0])];
    for misfit in misfits {
        without_hanging(move || {
            let [first, second] = ThreadCollective::group(2).try_into().unwrap();
            let waiting = thread::spawn(move || first.sum(&mut [1.0]));
            let error = misfit(&second).unwrap_err();
            assert!(error.to_string().contains("its buffer"), "{error}");
            assert_eq!(waiting.join().unwrap(), Err(error));
        });
    }
}

#[test]
fn a_collective_that_lacks_a_rank_is_refused() {
    for kept in [0, 2] {
        let mut ends = ThreadCollective::group(4);
        ends.truncate(kept);
        let error = ReferenceRanks::linked_by(&llama(), ends, options()).unwrap_err();
        assert!(error.to_string().contains("one end for each of its ranks"), "{error}");
    }
}
