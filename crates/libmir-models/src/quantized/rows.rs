//! Quantized rows in memory, and their values.

use std::{mem, ops::Range};

use super::{AffineOffset, Encoding, Layout, bits};
use crate::numbers::{from_e8m0, from_fp4, from_fp8};

/// Consecutive rows of a quantized matrix. Every list is row-major, and empty if the matrix's
/// [`Encoding`] has no use for it.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct QuantizedRows {
    /// Each row is a little-endian bit stream of its codes, padded with zeros to whole words.
    pub codes: Vec<u32>,
    /// One for each group: `Affine`, and `Fp8` with groups. `Nested` has one for each run. A scale may be
    /// negative.
    pub scales: Vec<f32>,
    /// One for each group: E4M3 for `NvFp4`, E8M0 for `MxFp4` and `MxFp8`. For `Nested` it is the `i8` that
    /// multiplies the run's scale, followed by one for any bias.
    pub scale_codes: Vec<u8>,
    /// One for each group: the zero points or the biases of `Affine`. `Nested` has any bias for each run.
    pub offsets: Vec<f32>,
    /// One for each row, multiplying all of it: `NvFp4`, and `Fp8` without groups.
    pub row_scales: Vec<f32>,
}

impl QuantizedRows {
    pub(super) fn zeroed(layout: Layout, rows: usize) -> Self {
        let [scales, scale_codes, offsets, row_scales] = layout.list_lengths();
        Self {
            codes: vec![0; rows * layout.words],
            scales: vec![0.0; rows * scales],
            scale_codes: vec![0; rows * scale_codes],
            offsets: vec![0.0; rows * offsets],
            row_scales: vec![0.0; rows * row_scales],
        }
    }

    pub(super) fn lists(&mut self) -> QuantizedRowsMut<'_> {
        let Self { codes, scales, scale_codes, offsets, row_scales } = self;
        QuantizedRowsMut { codes, scales, scale_codes, offsets, row_scales }
    }
}

/// Memory of the caller's for the lists of [`QuantizedRows`], each of exactly its list's length.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct QuantizedRowsMut<'a> {
    /// For [`QuantizedRows::codes`].
    pub codes: &'a mut [u32],
    /// For [`QuantizedRows::scales`].
    pub scales: &'a mut [f32],
    /// For [`QuantizedRows::scale_codes`].
    pub scale_codes: &'a mut [u8],
    /// For [`QuantizedRows::offsets`].
    pub offsets: &'a mut [f32],
    /// For [`QuantizedRows::row_scales`].
    pub row_scales: &'a mut [f32],
}

impl<'a> QuantizedRowsMut<'a> {
    /// The expected and the actual length of the first list that cannot hold `rows` rows exactly.
    pub(crate) fn misfit(&self, layout: Layout, rows: usize) -> Option<(usize, usize)> {
        let [scales, scale_codes, offsets, row_scales] = layout.list_lengths();
        let lists = [
            (rows * layout.words, self.codes.len()),
            (rows * scales, self.scales.len()),
            (rows * scale_codes, self.scale_codes.len()),
            (rows * offsets, self.offsets.len()),
            (rows * row_scales, self.row_scales.len()),
        ];
        lists.into_iter().find(|(expected, actual)| expected != actual)
    }

    pub(super) fn block(self, layout: Layout, rows: Range<usize>) -> Block<'a> {
        let Self { codes, scales, scale_codes, offsets, row_scales } = self;
        Block { layout, rows, codes, scales, scale_codes, offsets, row_scales }
    }
}

/// The part of a `QuantizedRows` that holds some rows of the matrix.
pub(super) struct Block<'a> {
    pub(super) layout: Layout,
    pub(super) rows: Range<usize>,
    pub(super) codes: &'a mut [u32],
    pub(super) scales: &'a mut [f32],
    pub(super) scale_codes: &'a mut [u8],
    pub(super) offsets: &'a mut [f32],
    pub(super) row_scales: &'a mut [f32],
}

impl Block<'_> {
    /// Cuts the block into blocks of at most `rows` rows.
    pub(super) fn split(mut self, rows: usize) -> impl Iterator<Item = Self> {
        self.rows.clone().step_by(rows).map(move |_| self.take_rows(rows.min(self.rows.len())))
    }

    /// Takes its first `count` rows away, as a block of their own.
    pub(super) fn take_rows(&mut self, count: usize) -> Self {
        let [scales, scale_codes, offsets, row_scales] = self.layout.list_lengths();
        self.rows.start += count;
        Self {
            layout: self.layout,
            rows: self.rows.start - count..self.rows.start,
            codes: take_front(&mut self.codes, count * self.layout.words),
            scales: take_front(&mut self.scales, count * scales),
            scale_codes: take_front(&mut self.scale_codes, count * scale_codes),
            offsets: take_front(&mut self.offsets, count * offsets),
            row_scales: take_front(&mut self.row_scales, count * row_scales),
        }
    }

    /// Writes the values of a block of one row, in packed order. `codes` is scratch.
    pub(super) fn dequantize(&self, codes: &mut [u8], values: &mut [f32]) {
        let Layout { encoding, bits, group_size, .. } = self.layout;
        bits::unpack(self.codes, bits, codes);
        let groups = codes.chunks(group_size).zip(values.chunks_mut(group_size));
        for (group, (codes, values)) in groups.enumerate() {
            let scale = self.scale(group);
            match encoding {
                Encoding::Affine { offset, .. } | Encoding::Nested { offset, .. } => {
                    let (zero, bias) = match offset {
                        AffineOffset::Symmetric => (f32::from(1_u8 << (bits - 1)), 0.0),
                        AffineOffset::ZeroPoint => (self.offset(group), 0.0),
                        AffineOffset::Bias => (0.0, self.offset(group)),
                        AffineOffset::Curve => {
                            let level = |code| AffineOffset::CURVE[usize::from(code & 15_u8)];
                            map(codes, values, |code| f32::from(level(code)) * scale);
                            continue;
                        }
                    };
                    map(codes, values, |code| (f32::from(code) - zero) * scale + bias);
                }
                Encoding::NvFp4 | Encoding::MxFp4 => map(codes, values, |q| from_fp4(q) * scale),
                _ => map(codes, values, |code| from_fp8(code) * scale),
            }
        }
    }

    /// All that multiplies a group's codes, in a block of one row.
    pub(super) fn scale(&self, group: usize) -> f32 {
        match self.layout.encoding {
            Encoding::NvFp4 => from_fp8(self.scale_codes[group]) * self.row_scales[0],
            Encoding::MxFp4 | Encoding::MxFp8 => from_e8m0(self.scale_codes[group]),
            Encoding::Fp8 { group_size: None } => self.row_scales[0],
            Encoding::Nested { .. } => self.nested(self.scales, group, 0),
            _ => self.scales[group],
        }
    }

    /// A group's zero point or bias, in a block of one row that has those.
    pub(super) fn offset(&self, group: usize) -> f32 {
        match self.layout.encoding {
            Encoding::Nested { .. } => self.nested(self.offsets, group, 1),
            _ => self.offsets[group],
        }
    }

    /// The number of a group's run, times the group's factor at `place`.
    fn nested(&self, runs: &[f32], group: usize, place: usize) -> f32 {
        let factors = if self.offsets.is_empty() { 1 } else { 2 };
        let factor = self.scale_codes[group * factors + place].cast_signed();
        runs[group * self.layout.group_size / Encoding::NESTED_RUN] * f32::from(factor)
    }
}

#[inline(always)]
pub(super) fn map<I: Copy, O>(input: &[I], output: &mut [O], convert: impl Fn(I) -> O) {
    for (output, &input) in output.iter_mut().zip(input) {
        *output = convert(input);
    }
}

fn take_front<'a, T>(list: &mut &'a mut [T], len: usize) -> &'a mut [T] {
    let front;
    (front, *list) = mem::take(list).split_at_mut(len);
    front
}
