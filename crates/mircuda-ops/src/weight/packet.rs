use std::array;
use std::ops::Range;

use super::quantized::EachList;
use super::{Encoding, QuantizedRows, WeightLayout};
use crate::{Error, Result, check};

/// Consecutive rows of a quantized matrix as one run of words, which one copy takes to the device.
///
/// A loader [fills](Self::fill) packets in pinned memory, on any thread, copies them, and hands them
/// to [`WeightBuilder::write_packet`](crate::WeightBuilder::write_packet).
#[derive(Clone, Copy, Debug)]
pub struct RowPacket {
    pub(super) layout: WeightLayout,
    pub(super) rows: usize,
}

/// The lists of a [`RowPacket`], to be filled as [`QuantizedRows`] describes them.
#[derive(Debug)]
#[non_exhaustive]
pub struct PacketLists<'a> {
    /// The codes.
    pub codes: &'a mut [u32],
    /// The groups' scales.
    pub scales: &'a mut [f32],
    /// The groups' one-byte scales.
    pub scale_codes: &'a mut [u8],
    /// The groups' zero points or biases.
    pub offsets: &'a mut [f32],
    /// The rows' scales.
    pub row_scales: &'a mut [f32],
}

const ELEMENT_BYTES: EachList<usize> = [4, 4, 1, 4, 4];

impl RowPacket {
    /// Describes `rows` rows of a quantized weight.
    pub fn new(layout: WeightLayout, rows: usize) -> Result<Self> {
        check::require(layout.encoding() != Encoding::Dense, "the weight", layout, "quantized")?;
        check::at_most("the end of the written rows", rows, layout.matrix_rows() as usize)?;
        Ok(Self { layout, rows })
    }

    /// Its length.
    pub fn words(self) -> usize {
        self.ranges()[4].end
    }

    /// Has `write` fill the lists that `words` holds, and refuses values that kernels would misread.
    pub fn fill<E: From<Error>>(
        self,
        words: &mut [u32],
        write: impl FnOnce(PacketLists) -> Result<(), E>,
    ) -> Result<(), E> {
        self.check_length(words.len())?;
        let mut rest = words;
        let [codes, scales, scale_codes, offsets, row_scales] =
            self.ranges().map(|range| rest.split_off_mut(..range.len()).unwrap_or_default());
        let [_, _, scale_code_count, ..] = self.lengths();
        let scale_codes = &mut bytemuck::cast_slice_mut(scale_codes)[..scale_code_count];
        let [scales, offsets, row_scales] =
            [scales, offsets, row_scales].map(bytemuck::cast_slice_mut);
        write(PacketLists { codes, scales, scale_codes, offsets, row_scales })?;
        let written = QuantizedRows { codes, scales, scale_codes, offsets, row_scales };
        Ok(written.check_values(self.layout.encoding())?)
    }

    pub(super) fn check_length(self, actual: usize) -> Result<()> {
        let expected = self.words();
        if actual != expected {
            return Err(Error::Length { operand: "packet", expected, actual });
        }
        Ok(())
    }

    /// The byte at which each list's part for `row` starts.
    pub(super) fn offsets(self, row: usize) -> EachList<usize> {
        let (ranges, widths) = (self.ranges(), self.layout.list_widths());
        array::from_fn(|list| {
            ranges[list].start * size_of::<u32>() + row * widths[list] * ELEMENT_BYTES[list]
        })
    }

    /// The elements of each list.
    fn lengths(self) -> EachList<usize> {
        self.layout.list_widths().map(|width| self.rows * width)
    }

    /// The words of each list.
    fn ranges(self) -> EachList<Range<usize>> {
        let (lengths, mut end) = (self.lengths(), 0);
        array::from_fn(|list| {
            let start = end;
            end += (lengths[list] * ELEMENT_BYTES[list]).div_ceil(size_of::<u32>());
            start..end
        })
    }
}

impl QuantizedRows<'_> {
    /// Checks every list against `layout`, and joins them.
    pub(super) fn pack(&self, layout: WeightLayout) -> Result<(RowPacket, Vec<u32>)> {
        let Self { codes, scales, scale_codes, offsets, row_scales } = *self;
        let [row, ..] = layout.list_widths();
        let packet = RowPacket::new(layout, codes.len() / row)?;
        if codes.is_empty() || !codes.len().is_multiple_of(row) {
            return Err(Error::Rows { operand: "codes", row, actual: codes.len() });
        }
        let mut words = vec![0; packet.words()];
        packet.fill(&mut words, |lists| {
            copy("codes", codes, lists.codes)?;
            copy("scales", scales, lists.scales)?;
            copy("scale_codes", scale_codes, lists.scale_codes)?;
            copy("offsets", offsets, lists.offsets)?;
            copy("row_scales", row_scales, lists.row_scales)
        })?;
        Ok((packet, words))
    }
}

fn copy<T: Copy>(operand: &'static str, from: &[T], to: &mut [T]) -> Result<()> {
    if from.len() != to.len() {
        return Err(Error::Length { operand, expected: to.len(), actual: from.len() });
    }
    to.copy_from_slice(from);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn nvfp4_packet() -> RowPacket {
        let layout = WeightLayout::new(5, 48).unwrap().with_encoding(Encoding::NvFp4).unwrap();
        RowPacket::new(layout, 3).unwrap()
    }

    #[test]
    fn lists_follow_each_other_in_whole_words() {
        let mut words = vec![0; nvfp4_packet().words()];
        let write = |lists: PacketLists| {
            assert!(lists.scales.is_empty() && lists.offsets.is_empty());
            lists.codes.fill(7);
            lists.scale_codes.fill(1);
            lists.row_scales.fill(2.0);
            Ok::<_, Error>(())
        };
        nvfp4_packet().fill(&mut words, write).unwrap();
        let expected = [&[7; 18][..], &[0x0101_0101, 0x0101_0101, 1], &[2_f32.to_bits(); 3]];
        assert_eq!(words, expected.concat());
        assert_eq!(nvfp4_packet().offsets(2), [48, 72, 78, 84, 92]);
    }

    #[test]
    fn a_wrong_length_and_a_nan_scale_are_refused() {
        let refusal = |words: &mut [u32]| {
            nvfp4_packet().fill(words, |_| Ok::<_, Error>(())).unwrap_err().to_string()
        };
        assert!(refusal(&mut [0; 23]).contains("24"));
        assert!(refusal(&mut [0x7f; 24]).contains("NaN"));
    }
}
