//! A line of `bench/run`, and the method by which it must have been taken.

use anyhow::{Result, ensure};
use serde::Deserialize;

use super::table::{Mode, Workload};

/// After a prompt of 128 tokens, they make a mean context of 256.
const DECODE_STEPS: usize = 256;
/// A card needs a second or so of load to slow to the speed that it can keep.
const SUSTAINED_SECONDS: f64 = 3.0;

#[derive(Deserialize)]
pub struct Cell {
    pub row: String,
    #[serde(flatten)]
    pub workload: Workload,
    generate: usize,
    pub tokens_per_second: f64,
    pub bytes_per_step: Option<f64>,
    pub share_of_read: Option<f64>,
    pub experts_per_step: Option<f64>,
    pub device: String,
    pub read_bytes_per_second: f64,
    kernels: String,
    kv_dtype: String,
    greedy: bool,
    deterministic: bool,
    #[serde(default)]
    speculative: bool,
    #[serde(default)]
    timed_seconds: f64,
    #[serde(default)]
    default_step: bool,
}

impl Cell {
    /// `mode` is that of its row.
    pub fn check_method(&self, mode: Option<Mode>) -> Result<()> {
        let Self { row, generate, timed_seconds, .. } = self;
        for (setting, is_on) in [
            (Mode::Deterministic, self.deterministic),
            (Mode::Portable, self.kernels != "tuned"),
            (Mode::Fp8Kv, self.kv_dtype != "bf16"),
        ] {
            let word = if is_on { "without" } else { "with" };
            ensure!(
                is_on == (mode == Some(setting)),
                "{row} is measured {word} {}",
                setting.flag()
            );
        }
        ensure!(self.greedy, "the table is of greedy steps");
        ensure!(!self.speculative, "the table is measured without --speculate");
        if self.workload.is_decode() {
            let is_whole = *generate == DECODE_STEPS;
            ensure!(is_whole, "the table is of {DECODE_STEPS} decode steps, not {generate}");
        } else {
            ensure!(
                *timed_seconds >= SUSTAINED_SECONDS,
                "the table's prefill is sustained for {SUSTAINED_SECONDS} seconds, not {timed_seconds}"
            );
            ensure!(self.default_step, "the table's prefill has the default --max-step-tokens");
        }
        Ok(())
    }
}
