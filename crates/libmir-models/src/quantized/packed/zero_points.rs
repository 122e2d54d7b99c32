//! Zero points, which every dialect packs along the rows: one bit stream for each group.

use rayon::prelude::*;

use super::awq_nibble;
use crate::{
    quantized::{Layout, rows::Block},
    weights::Tensor,
};

#[derive(Clone)]
pub(crate) enum ZeroPoints {
    /// `[words, groups]`.
    ByWord(Tensor),
    /// `[groups, words]`. Each is stored less `added`, wrapping around.
    ByGroup { tensor: Tensor, added: u64 },
    /// `[groups, words]`, with each word's nibbles in AWQ's order.
    Awq(Tensor),
}

impl ZeroPoints {
    pub(super) fn tensor(&self) -> &Tensor {
        let (Self::ByWord(tensor) | Self::ByGroup { tensor, .. } | Self::Awq(tensor)) = self;
        tensor
    }

    /// Whether all are `2^(bits - 1)`.
    pub(super) fn are_central(&self, rows: usize, layout: Layout) -> bool {
        let (point, centre) = (self.reader(layout.bits), 1 << (layout.bits - 1));
        (0..layout.groups)
            .into_par_iter()
            .all(|group| (0..rows).all(|row| point(row, group) == centre))
    }

    /// A symmetric matrix has no offsets, and so gets none.
    pub(super) fn fill(&self, block: &mut Block) {
        let point = self.reader(block.layout.bits);
        for (row, out) in block.rows.clone().zip(block.offsets.chunks_mut(block.layout.groups)) {
            for (group, out) in out.iter_mut().enumerate() {
                *out = point(row, block.layout.origin.group + group).into();
            }
        }
    }

    /// Gives the zero point of a row and a group.
    fn reader(&self, bits: usize) -> impl Fn(usize, usize) -> u8 + Sync {
        let (stored, width) = (self.tensor().words(), self.tensor().shape[1]);
        move |row, group| {
            let (position, start, stride, added) = match *self {
                Self::ByWord(_) => (row, group, width, 0),
                Self::ByGroup { added, .. } => (row, group * width, 1, added),
                Self::Awq(_) => (row / 8 * 8 + awq_nibble(row), group * width, 1, 0),
            };
            let word =
                |bit: usize| u64::from(u32::from_le_bytes(stored[start + bit / 32 * stride]));
            let first = position * bits;
            let code = (word(first) | word(first + bits - 1) << 32) >> (first % 32);
            (code.wrapping_add(added) & ((1 << bits) - 1)) as u8
        }
    }
}
