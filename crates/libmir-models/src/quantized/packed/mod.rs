//! The ways in which files lay out a quantized matrix. A dialect picks among them, after it has
//! checked each tensor's type and shape.

mod codes;
mod zero_points;

use std::ops::Range;

pub(crate) use self::{codes::Codes, zero_points::ZeroPoints};
use super::{AffineOffset, Encoding, Layout, bits, encoding::Origin, rows::Block, rows::map};
use crate::{spec::Outputs, weights::Tensor};

/// The stored tensors of one quantized matrix.
#[derive(Clone)]
pub(crate) struct Packed {
    pub(crate) codes: Codes,
    pub(crate) scales: Scales,
    pub(crate) offsets: Offsets,
    /// The input features, sorted by group.
    pub(crate) column_order: Option<Vec<u32>>,
}

#[derive(Clone)]
pub(crate) enum Scales {
    Groups(Floats),
    Rows(Floats),
    /// A byte for each group, and a scale for the whole matrix where the encoding has one.
    Codes {
        tensor: Tensor,
        global: f32,
    },
}

#[derive(Clone)]
pub(crate) enum Offsets {
    None,
    Biases(Floats),
    ZeroPoints(ZeroPoints),
}

/// A floating-point number for each row and group.
#[derive(Clone)]
pub(crate) enum Floats {
    /// `[rows / block_rows, groups]`, rounded up.
    ByRow { tensor: Tensor, block_rows: usize },
    /// `[groups, rows]`.
    ByGroup(Tensor),
}

impl Packed {
    /// A matrix without offsets, with its columns in order.
    pub(crate) fn new(codes: Codes, scales: Scales) -> Self {
        Self { codes, scales, offsets: Offsets::None, column_order: None }
    }

    /// The encoding with the offset that is really stored, whatever the configuration announced.
    pub(super) fn stored_encoding(&self, rows: usize, layout: Layout) -> Encoding {
        let Encoding::Affine { bits, group_size, .. } = layout.encoding else {
            return layout.encoding;
        };
        let offset = match &self.offsets {
            Offsets::Biases(_) => AffineOffset::Bias,
            Offsets::ZeroPoints(points) if !points.are_central(rows, layout) => {
                AffineOffset::ZeroPoint
            }
            _ => AffineOffset::Symmetric,
        };
        Encoding::Affine { bits, group_size, offset }
    }

    pub(super) fn bytes(&self) -> u64 {
        let scales = match &self.scales {
            Scales::Groups(floats) | Scales::Rows(floats) => floats.tensor(),
            Scales::Codes { tensor, .. } => tensor,
        };
        let offsets = match &self.offsets {
            Offsets::None => None,
            Offsets::Biases(floats) => Some(floats.tensor()),
            Offsets::ZeroPoints(points) => Some(points.tensor()),
        };
        let tensors = [self.codes.tensor(), scales].into_iter().chain(offsets);
        let order = self.column_order.as_deref().map_or(0, size_of_val);
        (tensors.map(|tensor| tensor.bytes().len()).sum::<usize>() + order) as u64
    }

    /// Fills a block of the matrix that consists of `outputs` among the stored rows.
    pub(super) fn fill(&self, outputs: Outputs, block: Block) {
        let adjacent_rows = if outputs.step == 1 { block.rows.len() } else { 1 };
        for mut run in block.split(adjacent_rows) {
            let first = outputs.position(run.rows.start);
            run.rows = first..first + run.rows.len();
            self.fill_stored(run);
        }
    }

    fn fill_stored(&self, mut block: Block) {
        let (layout, rows) = (block.layout, block.rows.clone());
        self.codes.fill(&mut block);
        match &self.scales {
            Scales::Groups(floats) => floats.fill(&rows, layout.origin, block.scales),
            Scales::Rows(floats) => floats.fill(&rows, Origin::start(1), block.row_scales),
            Scales::Codes { tensor, global } => {
                for (row, out) in rows.clone().zip(block.scale_codes.chunks_mut(layout.groups)) {
                    let first = layout.origin.first_group(row);
                    out.copy_from_slice(&tensor.bytes()[first..][..layout.groups]);
                }
                block.row_scales.fill(*global);
            }
        }
        match &self.offsets {
            Offsets::None => {}
            Offsets::Biases(floats) => floats.fill(&rows, layout.origin, block.offsets),
            Offsets::ZeroPoints(points) => points.fill(&mut block),
        }
        if let Some(order) = &self.column_order {
            reorder(block.codes, layout, order);
        }
    }
}

impl Floats {
    fn tensor(&self) -> &Tensor {
        let (Self::ByRow { tensor, .. } | Self::ByGroup(tensor)) = self;
        tensor
    }

    fn fill(&self, rows: &Range<usize>, origin: Origin, out: &mut [f32]) {
        let groups = out.len() / rows.len();
        match self {
            Self::ByRow { tensor, block_rows } => {
                for (row, out) in rows.clone().zip(out.chunks_mut(groups)) {
                    tensor.copy_f32(origin.first_group(row / block_rows), out);
                }
            }
            Self::ByGroup(tensor) => {
                let mut column = vec![0.0; rows.len()];
                for group in 0..groups {
                    let first = (origin.group + group) * tensor.shape[1] + rows.start;
                    tensor.copy_f32(first, &mut column);
                    for (out, &value) in out[group..].iter_mut().step_by(groups).zip(&column) {
                        *out = value;
                    }
                }
            }
        }
    }
}

/// Moves the code of feature `order[j]` to column `j`, in every row.
fn reorder(codes: &mut [u32], layout: Layout, order: &[u32]) {
    let (mut stored, mut sorted) = (vec![0; layout.columns], vec![0; layout.columns]);
    for row in codes.chunks_mut(layout.words) {
        bits::unpack(row, layout.bits, &mut stored);
        map(order, &mut sorted, |feature| stored[feature as usize]);
        bits::pack(&sorted, layout.bits, row);
    }
}

/// Which nibble of an AWQ word holds an output feature: the even features come first.
fn awq_nibble(row: usize) -> usize {
    row % 2 * 4 + row % 8 / 2
}
