//! What every drafter on a GPU does.

use std::fmt::Debug;

use libmir_models::DrafterNeeds;
use mircuda::{DeviceBuffer, bf16};

use super::rows::StepRows;
use super::slots::DraftSlots;
use crate::error::Result;
use crate::session::decoder::Tokens;

/// Makes a session's [own drafts](libmir_runtime::backend::SequenceStep::own_drafts) inside its steps, so that
/// the host never waits for them. Lookup and all drafters of checkpoints implement it, and
/// [`with_drafter`](crate::CudaModelSession::with_drafter) takes any other. Answers are the same whatever it guesses.
///
/// A step calls [`guess`](Self::guess) if it has such drafts, [`tap`](Self::tap) as its needs say, and always
/// [`learn`](Self::learn) and [`settle`](Self::settle). [`Executor::draft`](libmir_runtime::backend::Executor::draft)
/// calls `guess` alone, so that must leave nothing behind for later steps.
///
/// These only enqueue, on the [back end's stream](crate::CudaBackend::stream), and a graph replays their work in later
/// steps of the same shape. So they must not allocate or wait, and their launches may depend only on the sizes of
/// what they are given. Some rows and sequences may be padding, whose values can be NaN.
///
/// A step has at most [`max_rows`](libmir_runtime::SessionOptions::max_rows) rows, or those of its tails if that is more.
/// A sequence's *tail* is its drafts and the row before them, so the tails have at most `max_sequences` and
/// `max_step_drafts` together.
pub trait DeviceDrafter: Debug + Send + Sync {
    /// What its session must provide.
    fn needs(&self) -> DrafterNeeds;

    /// Fills the `slots` of the drafts, before the model runs. The first of a tail's `tokens` is the sequence's
    /// newest, and the others become its drafts.
    fn guess(&mut self, tails: StepRows, tokens: Tokens, slots: &mut DraftSlots) -> Result<()>;

    /// Sees the model's residual stream for all rows, after each number of `layers` from 0 to its
    /// [`last_tap`](DrafterNeeds::last_tap). The next layer writes over it.
    fn tap(&mut self, _layers: usize, _residual: &DeviceBuffer<bf16>) -> Result<()> {
        Ok(())
    }

    /// Takes in all `rows` once the model has run, with drafts that may yet be rejected. Later steps bring those
    /// positions again.
    fn learn(&mut self, _rows: StepRows, _tokens: Tokens) -> Result<()> {
        Ok(())
    }

    /// Keeps what stands of those `rows`. For each sequence that had drafts, so many were `accepted`.
    fn settle(&mut self, _rows: StepRows, _accepted: &DeviceBuffer<u32>) -> Result<()> {
        Ok(())
    }
}
