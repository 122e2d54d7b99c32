//! How often a cell is timed, and what that gives.

use std::num::NonZeroUsize;
use std::time::Duration;

use anyhow::Result;

use super::workload::Phase;

#[derive(Clone, Copy, clap::Args)]
pub struct RepeatArgs {
    /// The fewest timed runs of each cell, after one to warm up; the median is reported
    #[arg(long, value_name = "N", default_value = "3")]
    runs: NonZeroUsize,
    /// Repeat each prefill without rest for this long, since a busy GPU slows. 0 gives a quick figure
    #[arg(long, value_name = "SECONDS", default_value = "3", value_parser = seconds)]
    sustain: Duration,
}

/// One run of a cell.
#[derive(Clone, Copy, Default)]
pub struct Timing {
    pub wall: Duration,
    /// The part of it in which the host was not reading a step's results.
    pub host: Duration,
    /// The time on the device, if the session takes drafts.
    pub device: Duration,
    pub steps: usize,
    pub tokens: usize,
    /// Prompt tokens that came from the prefix cache.
    pub cached_tokens: u64,
}

/// The timed runs of a cell.
pub struct Runs {
    pub median: Timing,
    pub count: usize,
    pub total: Duration,
}

impl RepeatArgs {
    pub fn repeat(self, phase: Phase, mut run: impl FnMut() -> Result<Timing>) -> Result<Runs> {
        let least = if phase == Phase::Prefill { self.sustain } else { Duration::ZERO };
        let (mut timings, mut total) = (Vec::new(), Duration::ZERO);
        while timings.len() < self.runs.get() || total < least {
            let timing = run()?;
            total += timing.wall;
            timings.push(timing);
        }
        timings.sort_unstable_by_key(|timing| timing.wall);
        Ok(Runs { median: timings[timings.len() / 2], count: timings.len(), total })
    }
}

fn seconds(text: &str) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}

#[cfg(test)]
mod tests {
    use clap::{Args, Command, FromArgMatches};

    use super::*;

    /// The count, sum and median in milliseconds, where two runs take 400 and the rest 500.
    fn repeat(flags: &str, phase: Phase) -> (usize, u128, u128) {
        let command = RepeatArgs::augment_args(Command::new("").no_binary_name(true));
        let args =
            RepeatArgs::from_arg_matches(&command.get_matches_from(flags.split_whitespace()));
        let mut walls = [400, 400].into_iter().chain(std::iter::repeat(500));
        let mut wall = || Duration::from_millis(walls.next().unwrap());
        let runs = args.unwrap().repeat(phase, || Ok(Timing { wall: wall(), ..Timing::default() }));
        let Runs { median, count, total } = runs.unwrap();
        (count, total.as_millis(), median.wall.as_millis())
    }

    #[test]
    fn prefill_alone_goes_on_for_three_seconds() {
        assert_eq!(repeat("", Phase::Prefill), (7, 3300, 500));
        assert_eq!(repeat("--runs 1", Phase::Prefill), (7, 3300, 500));
        assert_eq!(repeat("--runs 9", Phase::Prefill), (9, 4300, 500));
        assert_eq!(repeat("--sustain 0", Phase::Prefill), (3, 1300, 400));
        assert_eq!(repeat("", Phase::Decode(8)), (3, 1300, 400));
        assert_eq!(repeat("--runs 1", Phase::Cached), (1, 400, 400));
    }
}
