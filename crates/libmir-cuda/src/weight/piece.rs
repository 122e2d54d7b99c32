//! Cuts matrices into pieces that threads read side by side.

use std::ops::Range;

use libmir_models::{Matrix, QuantizedRowsMut};
use mircuda::{DeviceBuffer, bf16};
use mircuda_ops::{Encoding, RowPacket, WeightBuilder, WeightLayout};

use crate::Result;

/// 2 MiB of codes: rows enough for the kernel that places them to fill the GPU.
const PIECE_BITS: usize = 16 << 20;
/// Pieces start at multiples of 256 bytes, so that kernels load whole vectors and no two threads
/// share a cache line.
const ALIGNMENT_WORDS: usize = 64;

/// A checkpoint's matrix, and its place in a weight.
#[derive(Clone, Copy)]
pub(crate) struct Source<'a> {
    pub matrix: Matrix<'a>,
    /// Which of the weight's matrices it is part of.
    pub index: usize,
    pub first_row: usize,
}

/// Some rows of a source.
pub(super) struct Piece<'a> {
    source: Source<'a>,
    rows: Range<usize>,
    /// BF16 values need none.
    packet: Option<RowPacket>,
}

impl<'a> Source<'a> {
    /// Reads it as loading would, if it is quantized. Dense values are never refused.
    pub fn check(self, layout: WeightLayout) -> Result<()> {
        let mut words = Vec::new();
        for piece in self.pieces(layout).filter(|_| layout.encoding() != Encoding::Dense) {
            let piece = piece?;
            words.resize(piece.words(), 0);
            piece.read(&mut words)?;
        }
        Ok(())
    }

    pub(super) fn pieces(self, layout: WeightLayout) -> impl Iterator<Item = Result<Piece<'a>>> {
        let (encoding, total) = (layout.encoding(), self.matrix.rows());
        let step = (PIECE_BITS / (self.matrix.columns() * encoding.device_bits())).max(1);
        (0..total).step_by(step).map(move |start| {
            let rows = start..total.min(start + step);
            let packet = (encoding != Encoding::Dense).then(|| RowPacket::new(layout, rows.len()));
            Ok(Piece { source: self, rows, packet: packet.transpose()? })
        })
    }
}

impl Piece<'_> {
    pub fn parameters(&self) -> usize {
        self.rows.len() * self.source.matrix.columns()
    }

    /// The words that it takes in a staging buffer.
    pub fn words(&self) -> usize {
        let used = self.packet.map_or(self.parameters().div_ceil(2), RowPacket::words);
        used.next_multiple_of(ALIGNMENT_WORDS)
    }

    pub fn read(&self, words: &mut [u32]) -> Result<()> {
        let (matrix, rows) = (self.source.matrix, self.rows.clone());
        let Some(packet) = self.packet else {
            let values = &mut bytemuck::cast_slice_mut(words)[..self.parameters()];
            return Ok(matrix.read_bf16(rows, 0..matrix.columns(), values)?);
        };
        let filled: Result<()> = packet.fill(&mut words[..packet.words()], |lists| {
            let mut out = QuantizedRowsMut::default();
            (out.codes, out.scales, out.offsets) = (lists.codes, lists.scales, lists.offsets);
            (out.scale_codes, out.row_scales) = (lists.scale_codes, lists.row_scales);
            Ok(matrix.read_quantized_into(rows, out)?)
        });
        filled.map_err(|error| error.in_tensor(matrix.name()))
    }

    /// Enqueues its way into the weight, from the start of `staged`.
    pub fn place(&self, staged: &DeviceBuffer<u32>, builder: &mut WeightBuilder) -> Result<()> {
        let first_row = self.source.first_row + self.rows.start;
        builder.select_matrix(self.source.index)?;
        Ok(match self.packet {
            Some(packet) => {
                builder.write_packet(first_row, packet, &staged.view(..packet.words())?)
            }
            None => {
                builder.write_rows(first_row, &staged.cast::<bf16>()?.view(..self.parameters())?)
            }
        }?)
    }
}

#[cfg(test)]
mod tests {
    use libmir_models::Checkpoint;

    use super::*;

    /// The checkpoint and the packet each work out the lengths of the lists.
    #[test]
    fn every_fixtures_matrices_fit_their_pieces() {
        for folder in std::fs::read_dir("../../fixtures/models").unwrap() {
            let checkpoint = Checkpoint::open(folder.unwrap().path()).unwrap();
            for spec in checkpoint.spec().matrices() {
                let matrix = checkpoint.matrix(spec).unwrap();
                let source = Source { matrix, index: 0, first_row: 0 };
                let pieces = source.pieces(crate::weight::layout(&matrix).unwrap());
                let read = pieces.map(Result::unwrap).map(|piece| {
                    piece.read(&mut vec![u32::MAX; piece.words()]).unwrap();
                    piece.parameters() as u64
                });
                assert_eq!(read.sum::<u64>(), spec.elements());
            }
        }
    }
}
