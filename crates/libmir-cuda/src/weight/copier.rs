//! Moves a checkpoint to the device through rings of pinned memory, so that the host reads while
//! the device copies.

use bytemuck::Pod;
use mircuda::DeviceBuffer;
use mircuda_ops::{StagedBuffer, WeightBuilder};
use rayon::prelude::*;

use super::piece::{Piece, Source};
use crate::{CudaBackend, Error, Result};

/// 16 MiB: long enough to keep all threads busy and hide a copy's launch, and quick to pin.
const BATCH_WORDS: usize = 4 << 20;

/// It never waits for the stream, only for a pinned buffer's turn.
pub(crate) struct WeightCopier {
    backend: CudaBackend,
    matrices: Ring<u32>,
    /// In the ring of matrices, a layer's few vectors would use up the host's lead.
    vectors: Ring<u8>,
}

impl WeightCopier {
    pub fn new(backend: &CudaBackend) -> Self {
        Self { backend: backend.clone(), matrices: Ring(None), vectors: Ring(None) }
    }

    /// Writes `sources` into a builder of their encoding. `progress` is told the parameters of each
    /// batch.
    ///
    /// A batch spans matrices, since an expert alone is too small to share among threads.
    pub fn write(
        &mut self,
        sources: &[Source],
        builder: &mut WeightBuilder,
        mut progress: impl FnMut(usize),
    ) -> Result<()> {
        for source in sources {
            if let Some(order) = source.matrix.column_order() {
                builder.select_matrix(source.index)?;
                builder.set_column_order(order)?;
            }
        }
        let layout = builder.layout();
        let pieces = sources.iter().flat_map(|source| source.pieces(layout));
        let mut pieces = &pieces.collect::<Result<Vec<_>>>()?[..];
        while !pieces.is_empty() {
            let batch;
            (batch, pieces) = pieces.split_at(batch_length(pieces.iter().map(Piece::words)));
            self.copy(batch, builder)?;
            progress(batch.iter().map(Piece::parameters).sum());
        }
        Ok(())
    }

    /// Allocates a vector, and enqueues its copy.
    pub fn vector<T: Pod>(&mut self, values: &[T]) -> Result<DeviceBuffer<T>> {
        let (stream, bytes) = (self.backend.stream(), bytemuck::cast_slice(values));
        let staged = self.vectors.holding(&self.backend, bytes.len())?.write(stream, bytes)?;
        let mut vector = self.backend.pool().allocate(stream, values.len())?;
        stream.copy(&staged.cast()?, &mut vector)?;
        Ok(vector)
    }

    fn copy(&mut self, batch: &[Piece], builder: &mut WeightBuilder) -> Result<()> {
        let words = batch.iter().map(Piece::words).sum();
        let staging = self.matrices.holding(&self.backend, words)?;
        staging.upload(self.backend.stream(), words, |pinned| read(batch, pinned))?;
        let mut start = 0;
        for piece in batch {
            piece.place(&staging.device().view(start..words)?, builder)?;
            start += piece.words();
        }
        Ok(())
    }
}

/// How many of the pieces with these lengths make the next batch: at least one.
fn batch_length(words: impl Iterator<Item = usize>) -> usize {
    let ends = words.scan(0, |end, words| {
        *end += words;
        Some(*end)
    });
    ends.take_while(|&end| end <= BATCH_WORDS).count().max(1)
}

/// Many threads read, since each one stalls on the page faults of the file's mapping.
fn read(batch: &[Piece], mut pinned: &mut [u32]) -> Result<(), Error> {
    let parts = batch.iter().map(|piece| pinned.split_off_mut(..piece.words()).unwrap_or_default());
    Vec::from_iter(parts).into_par_iter().zip(batch).try_for_each(|(part, piece)| piece.read(part))
}

/// A staging buffer that grows on demand, so that a small model pins little.
struct Ring<T: Pod>(Option<StagedBuffer<T>>);

impl<T: Pod> Ring<T> {
    fn holding(&mut self, backend: &CudaBackend, len: usize) -> Result<&mut StagedBuffer<T>> {
        let buffer = match self.0.take().filter(|buffer| buffer.device().len() >= len) {
            Some(buffer) => buffer,
            None => StagedBuffer::new(backend.pool(), backend.stream(), len.next_power_of_two())?,
        };
        Ok(self.0.insert(buffer))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_batch_takes_what_fits_or_else_one_piece() {
        assert_eq!(batch_length([BATCH_WORDS / 2; 3].into_iter()), 2);
        assert_eq!(batch_length([1, BATCH_WORDS, 1].into_iter()), 1);
        assert_eq!(batch_length([BATCH_WORDS + 1, 1].into_iter()), 1);
    }
}
