//! A collective among the threads of one process.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use libmir_runtime::{Error, Result, backend::Collective};

use crate::math;

/// One rank's end of a [`Collective`] among threads. Sums run in the order of the ranks. To drop it is to fail.
#[derive(Debug)]
pub struct ThreadCollective {
    rank: usize,
    ranks: usize,
    shared: Arc<(Mutex<Meeting>, Condvar)>,
}

#[derive(Debug, Default)]
struct Meeting {
    /// What each rank has brought to this round.
    brought: Vec<Option<Vec<f32>>>,
    /// All of the last round. It stays until every rank has come to the next.
    last: Arc<[Vec<f32>]>,
    rounds: u64,
    /// The first.
    failure: Option<Error>,
}

impl ThreadCollective {
    /// The ends of so many ranks, in their order.
    pub fn group(ranks: usize) -> Vec<Self> {
        let meeting = Meeting { brought: vec![None; ranks], ..Meeting::default() };
        let shared = Arc::new((Mutex::new(meeting), Condvar::new()));
        (0..ranks).map(|rank| Self { rank, ranks, shared: Arc::clone(&shared) }).collect()
    }

    /// Waits for the values of all ranks.
    fn exchange(&self, own: &[f32]) -> Result<Arc<[Vec<f32>]>> {
        let (mut meeting, changed) = (self.meeting(), &self.shared.1);
        meeting.failure.clone().map_or(Ok(()), Err)?;
        let round = meeting.rounds;
        meeting.brought[self.rank] = Some(own.into());
        if meeting.brought.iter().all(Option::is_some) {
            meeting.last = meeting.brought.iter_mut().flat_map(Option::take).collect();
            meeting.rounds += 1;
            changed.notify_all();
        }
        let meeting = changed.wait_while(meeting, |it| it.rounds == round && it.failure.is_none());
        let meeting = meeting.unwrap_or_else(PoisonError::into_inner);
        let all = match &meeting.failure {
            Some(failure) if meeting.rounds == round => return Err(failure.clone()),
            _ => Arc::clone(&meeting.last),
        };
        drop(meeting);
        self.require(
            all.iter().all(|it| it.len() == own.len()),
            "its buffer is not as long as the others",
        )?;
        Ok(all)
    }

    fn require(&self, holds: bool, reason: &str) -> Result<()> {
        if holds { Ok(()) } else { Err(self.give_up(reason)) }
    }

    /// Gives the first failure of any rank.
    fn give_up(&self, reason: &str) -> Error {
        let own = Error::RankFailed { rank: self.rank, message: reason.into() };
        let first = self.meeting().failure.get_or_insert(own).clone();
        self.shared.1.notify_all();
        first
    }

    fn meeting(&self) -> MutexGuard<'_, Meeting> {
        self.shared.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Collective for ThreadCollective {
    type Buffer = [f32];

    fn rank(&self) -> usize {
        self.rank
    }

    fn ranks(&self) -> usize {
        self.ranks
    }

    fn sum(&self, values: &mut [f32]) -> Result<()> {
        let terms = self.exchange(values)?;
        values.fill(0.0);
        terms.iter().for_each(|term| math::add(values, term));
        Ok(())
    }

    fn gather(&self, own: &[f32], all: &mut [f32]) -> Result<()> {
        self.require(
            all.len() == own.len() * self.ranks,
            "its buffer cannot hold all ranks' values",
        )?;
        all.copy_from_slice(&self.exchange(own)?.concat());
        Ok(())
    }

    fn fail(&self, reason: &str) {
        self.give_up(reason);
    }
}

impl Drop for ThreadCollective {
    fn drop(&mut self) {
        self.fail("it is gone");
    }
}
