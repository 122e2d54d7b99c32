//! Corrects a step that was described before the verdict on the last one's drafts.
//!
//! The host works out whatever depends on a position for each possible verdict, and the device picks.

use bytemuck::Pod;
use libmir_runtime::backend::{Limits, MAX_DRAFTS};
use mircuda::{DeviceBuffer, Stream};
use mircuda_ops::{Batch, Correction, StagedBuffer, Verdict};

use super::entry::Entry;
use crate::backend::CudaBackend;
use crate::error::Result;

/// The most lists of a step that depend on positions, and the words that they have for a row.
const LISTS: usize = 5;
const ROW_WORDS: usize = 24;

#[derive(Debug)]
pub(super) struct Rewind {
    verdict: Verdict,
    corrections: Vec<Correction>,
    alternatives: Vec<u32>,
    staged_corrections: StagedBuffer<Correction>,
    /// Each sequence's index in the last step, and then the alternatives.
    staged_words: StagedBuffer<u32>,
    sequences: usize,
}

impl Rewind {
    pub fn new(backend: &CudaBackend, limits: &Limits) -> Result<Self> {
        let (pool, stream, slack) =
            (backend.pool(), backend.stream(), limits.max_step_drafts.max(1));
        let words = limits.max_sequences + slack * (1 + MAX_DRAFTS) * ROW_WORDS;
        Ok(Self {
            verdict: Verdict::compile(backend.compiler())?,
            corrections: Vec::new(),
            alternatives: Vec::new(),
            staged_corrections: StagedBuffer::new(pool, stream, slack * LISTS)?,
            staged_words: StagedBuffer::new(pool, stream, words)?,
            sequences: 0,
        })
    }

    pub fn clear(&mut self) {
        self.corrections.clear();
        self.alternatives.clear();
    }

    /// Writes `value(row, 0)` for so many of an entry's `rows` to `words`, from word number `start` on. Keeps
    /// `value(row, rejected)` for each other verdict.
    pub fn write<T: Pod>(
        &mut self,
        (words, start): (&mut [u32], usize),
        (entry, rows): (&Entry, usize),
        value: impl Fn(usize, usize) -> Result<T>,
    ) -> Result<()> {
        let len = rows * size_of::<T>() / size_of::<u32>();
        for (row, target) in
            bytemuck::cast_slice_mut(&mut words[start..][..len]).iter_mut().enumerate()
        {
            *target = value(row, 0)?;
        }
        let Some(last) = entry.continuation.filter(|it| it.slack > 0) else { return Ok(()) };
        let [source, start, first, len] =
            [last.index, start, self.alternatives.len(), len].map(|it| it as u32);
        self.corrections.push(Correction::new(source, start, first, len));
        for (rejected, row) in
            (1..=last.slack).flat_map(|rejected| (0..rows).map(move |row| (rejected, row)))
        {
            self.alternatives.extend(bytemuck::cast_slice(&[value(row, rejected)?]));
        }
        Ok(())
    }

    /// Enqueues the upload of what has been written, for a step of so many `sequences` with its padding.
    pub fn upload(&mut self, stream: &Stream, entries: &[Entry], sequences: usize) -> Result<()> {
        if self.corrections.is_empty() {
            return Ok(());
        }
        let sources =
            entries.iter().map(|it| it.continuation.map_or(u32::MAX, |it| it.index as u32));
        let mut words = Vec::from_iter(sources);
        words.resize(sequences, u32::MAX);
        words.extend(&self.alternatives);
        self.staged_words.write(stream, &words)?;
        self.staged_corrections.write(stream, &self.corrections)?;
        self.sequences = sequences;
        Ok(())
    }

    /// Enqueues the correction of the step's `words` and `batches`, if it needs any.
    pub fn apply<'a>(
        &self,
        stream: &Stream,
        rejected: &DeviceBuffer<u32>,
        words: &mut DeviceBuffer<u32>,
        mut batches: impl Iterator<Item = &'a mut Batch>,
    ) -> Result<()> {
        if self.corrections.is_empty() {
            return Ok(());
        }
        let corrections = self.staged_corrections.device().view(..self.corrections.len())?;
        let staged = self.staged_words.device();
        let (sources, alternatives) =
            (staged.view(..self.sequences)?, staged.view(self.sequences..)?);
        self.verdict.correct(stream, (&corrections, &alternatives), rejected, words)?;
        Ok(batches.try_for_each(|batch| self.verdict.rewind(stream, &sources, rejected, batch))?)
    }
}
