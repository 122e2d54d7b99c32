//! Turns stored codes into one bit stream for each row.

use std::array;

use super::awq_nibble;
use crate::{
    quantized::{Layout, bits, rows::Block},
    weights::Tensor,
};

#[derive(Clone)]
pub(crate) enum Codes {
    /// Each row is a bit stream already.
    ByRow(Tensor),
    /// `[rows, columns]` bytes in two's complement.
    SignedBytes(Tensor),
    /// `[words, rows]`: the rows' streams, transposed word by word.
    ByWord(Tensor),
    /// `[columns, rows / 8]`: a word holds one 4-bit code of each of eight rows.
    Awq(Tensor),
}

impl Codes {
    pub(super) fn tensor(&self) -> &Tensor {
        let (Self::ByRow(tensor)
        | Self::SignedBytes(tensor)
        | Self::ByWord(tensor)
        | Self::Awq(tensor)) = self;
        tensor
    }

    pub(super) fn fill(&self, block: &mut Block) {
        match self {
            Self::ByRow(tensor) => copy_rows(tensor, block),
            Self::SignedBytes(tensor) => {
                copy_rows(tensor, block);
                block.codes.iter_mut().for_each(|word| *word ^= 0x8080_8080);
            }
            Self::ByWord(tensor) => transpose_words(tensor, block),
            Self::Awq(tensor) => transpose_awq(tensor, block),
        }
        let Layout { columns, bits, words, .. } = block.layout;
        block.codes.chunks_mut(words).for_each(|row| bits::clear_padding(row, columns * bits));
    }
}

fn copy_rows(tensor: &Tensor, block: &mut Block) {
    let row_bytes = tensor.bytes().len() / tensor.shape[0];
    let stored = tensor.bytes()[block.rows.start * row_bytes..].chunks(row_bytes);
    for (row, stored) in block.codes.chunks_mut(block.layout.words).zip(stored) {
        let stored = &stored[4 * block.layout.first_word()..];
        let len = stored.len().min(size_of_val(row));
        bytemuck::cast_slice_mut(row)[..len].copy_from_slice(&stored[..len]);
    }
}

fn transpose_words(tensor: &Tensor, block: &mut Block) {
    /// The words of a cache line, which are written together.
    const LINE: usize = 16;
    let (stored, stride, words) = (tensor.words(), tensor.shape[1], block.layout.words);
    let stored = &stored[block.layout.first_word() * stride..];
    for first in (0..words).step_by(LINE) {
        for (row, out) in block.rows.clone().zip(block.codes.chunks_mut(words)) {
            for (word, out) in (first..first + LINE).zip(&mut out[first..]) {
                *out = u32::from_le_bytes(stored[word * stride + row]);
            }
        }
    }
}

fn transpose_awq(tensor: &Tensor, block: &mut Block) {
    let (stored, stride, words) = (tensor.words(), tensor.shape[1], block.layout.words);
    let (stored, rows) = (&stored[block.layout.origin.column * stride..], block.rows.clone());
    for word in 0..words {
        for eight in rows.start / 8..rows.end.div_ceil(8) {
            let tile = transpose_nibbles(array::from_fn(|column| {
                let index = (word * 8 + column) * stride + eight;
                stored.get(index).copied().map_or(0, u32::from_le_bytes)
            }));
            for row in (eight * 8).max(rows.start)..(eight * 8 + 8).min(rows.end) {
                block.codes[(row - rows.start) * words + word] = tile[awq_nibble(row)];
            }
        }
    }
}

/// Transposes 8 x 8 nibbles, by swapping ever smaller corners.
#[inline(always)]
fn transpose_nibbles(mut tile: [u32; 8]) -> [u32; 8] {
    for (step, mask) in [(4, 0x0000_ffff), (2, 0x00ff_00ff), (1, 0x0f0f_0f0f)] {
        for upper in 0..8 {
            if upper & step == 0 {
                let difference = (tile[upper] >> (4 * step) ^ tile[upper | step]) & mask;
                tile[upper] ^= difference << (4 * step);
                tile[upper | step] ^= difference;
            }
        }
    }
    tile
}
