//! Where the time of one step goes.

use std::fmt;
use std::time::Duration;

use anyhow::Result;
use indicatif::DecimalBytes;
use libmir_cuda::{CudaModelSession, KernelProfile};
use libmir_runtime::Uuid;
use libmir_runtime::backend::{Executor, Input, SequenceStep, Step};
use serde::Serialize;

use super::choice::Choice;
use super::workload::{Phase, SUFFIX_TOKENS, Workload, random_tokens};

/// One launch in a step.
pub struct KernelRun {
    operation: &'static str,
    kernel: String,
    start: Duration,
    end: Duration,
    bytes: usize,
}

/// Traces a step like the cell's: a decode step at its mean context, or its prompt's last rows. The
/// pages hold the keys and values of the timed runs.
pub fn trace(
    session: &mut CudaModelSession,
    workload: Workload,
    choice: Choice,
) -> Result<Vec<KernelRun>> {
    let limits = *session.limits();
    let rows = match workload.phase {
        Phase::Decode(_) => 1,
        Phase::Prefill => workload.rows(),
        Phase::Cached => SUFFIX_TOKENS,
    };
    let drafts = random_tokens(
        workload.batch,
        choice.drafting.length.unwrap_or(0).min(workload.drafts),
        limits.vocabulary,
    );
    let mut cache = limits.cache_manager()?;
    let mut sequences = Vec::new();
    for row in 0..workload.batch {
        let mut lease = cache.start();
        cache.grow(&mut lease, workload.mean_context())?;
        sequences.push((random_tokens(row, rows, limits.vocabulary), lease));
    }
    let sequences = Vec::from_iter(sequences.iter().enumerate().map(|(row, (tokens, lease))| {
        let mut sequence = SequenceStep::new(
            Uuid::new_v4(),
            Input::Tokens(tokens),
            lease.table(),
            choice.sampling.into(),
        )
        .with_adapter(row.checked_rem(limits.adapters));
        if !choice.penalties.is_neutral() {
            sequence = sequence.with_penalties(choice.penalties, workload.prompt);
        }
        match limits.looks_up {
            true => sequence.with_drafts(&drafts),
            false => sequence.with_own_drafts(drafts.len().min(limits.max_own_drafts)),
        }
    }));
    let run = |KernelProfile { operation, kernel, start, end, bytes, .. }| KernelRun {
        operation,
        kernel,
        start,
        end,
        bytes,
    };
    Ok(session.profile(&Step::new(&sequences))?.into_iter().map(run).collect())
}

/// A step's kernels, summed over the layers, in the order of their first launch.
#[derive(Serialize)]
#[serde(transparent)]
pub struct Profile(Vec<Entry>);

/// All launches of one kernel for one operation.
#[derive(Default, Serialize)]
struct Entry {
    operation: &'static str,
    kernel: String,
    launches: usize,
    /// Kernels overlap under dependent launch, so each counts from the end of those before it. The
    /// entries then add up to the step.
    seconds: f64,
    /// The part of that time in which no kernel ran.
    gap_seconds: f64,
    bytes: usize,
    share_of_read: Option<f64>,
}

impl Profile {
    pub fn new(runs: &[KernelRun], read_bytes_per_second: f64) -> Self {
        let mut entries = Vec::<Entry>::new();
        let mut clock = runs.first().map_or(Duration::ZERO, |first| first.start);
        for KernelRun { operation, kernel, start, end, bytes } in runs {
            let is_same = |entry: &Entry| entry.operation == *operation && entry.kernel == *kernel;
            let entry = match entries.iter().position(is_same) {
                Some(index) => &mut entries[index],
                None => entries.push_mut(Entry::new(operation, kernel)),
            };
            entry.launches += 1;
            entry.seconds += end.saturating_sub(clock).as_secs_f64();
            entry.gap_seconds += start.saturating_sub(clock).as_secs_f64();
            entry.bytes += bytes;
            clock = clock.max(*end);
        }
        for entry in &mut entries {
            let rate = entry.bytes as f64 / entry.seconds;
            entry.share_of_read = rate.is_normal().then_some(rate / read_bytes_per_second);
        }
        Self(entries)
    }
}

impl Entry {
    fn new(operation: &'static str, kernel: &str) -> Self {
        Self { operation, kernel: kernel.into(), ..Self::default() }
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width =
            |text: fn(&Entry) -> &str| self.0.iter().map(|it| text(it).len()).fold(9, usize::max);
        let (first, second) = (width(|entry| entry.operation), width(|entry| &entry.kernel));
        let mut line = |operation: &str, kernel: &str, figures: [String; 7]| {
            let figures = figures.map(|figure| format!("{figure:>11}")).concat();
            writeln!(formatter, "{operation:<first$}  {kernel:<second$}{figures}")
        };
        let titles =
            ["launches", "µs each", "µs in all", "of step", "gaps, µs", "bytes", "of read"];
        line("operation", "kernel", titles.map(String::from))?;

        let sum = |seconds: fn(&Entry) -> f64| self.0.iter().map(seconds).sum::<f64>();
        let (step, gaps) = (sum(|entry| entry.seconds), sum(|entry| entry.gap_seconds));
        for entry in &self.0 {
            let figures = [
                entry.launches.to_string(),
                microseconds(entry.seconds / entry.launches as f64),
                microseconds(entry.seconds),
                percent(entry.seconds / step),
                microseconds(entry.gap_seconds),
                DecimalBytes(entry.bytes as u64).to_string(),
                entry.share_of_read.map_or("-".into(), percent),
            ];
            line(entry.operation, &entry.kernel, figures)?;
        }
        let launches: usize = self.0.iter().map(|entry| entry.launches).sum();
        let [step, gaps] = [step, gaps].map(microseconds);
        writeln!(formatter, "{launches} launches in {step} µs, of which {gaps} µs are gaps")
    }
}

pub fn microseconds(seconds: f64) -> String {
    format!("{:.1}", seconds * 1e6)
}

pub fn percent(share: f64) -> String {
    format!("{:.1}%", share * 100.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlap_counts_once_and_idle_time_is_a_gap() {
        let runs = [
            ("qkv", "product", 10, 20, 8000),
            ("attention", "decode", 15, 24, 0),
            ("down", "product", 26, 30, 3000),
            ("qkv", "product", 27, 36, 8000),
            ("attention", "decode", 31, 35, 0),
        ];
        let runs = runs.map(|(operation, kernel, start, end, bytes)| {
            let [start, end] = [start, end].map(Duration::from_micros);
            KernelRun { operation, kernel: kernel.into(), start, end, bytes }
        });
        let report = Profile::new(&runs, 2e9).to_string();
        let words = |line: &str| Vec::from_iter(line.split_whitespace()).join(" ");
        let expected = [
            "qkv product 2 8.0 16.0 61.5% 0.0 16.00 kB 50.0%",
            "attention decode 2 2.0 4.0 15.4% 0.0 0 B -",
            "down product 1 6.0 6.0 23.1% 2.0 3.00 kB 25.0%",
            "5 launches in 26.0 µs, of which 2.0 µs are gaps",
        ];
        assert_eq!(Vec::from_iter(report.lines().skip(1).map(words)), expected);
    }
}
