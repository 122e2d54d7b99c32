use super::packet::EachList;
use super::{AffineOffset, Encoding, RowPacket, WeightLayout};
use crate::{Error, Result, check};

/// Kernels keep an affine scale times 2^101, in BF16.
const MAX_AFFINE_SCALE: f32 = (1 << 26) as f32;

/// Consecutive rows of a quantized matrix on the host, as checkpoints store them.
///
/// Every list is row-major, and empty if the [`Encoding`] has no use for it.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct QuantizedRows<'a> {
    /// Each row is a little-endian bit stream of its codes, padded to whole words.
    pub codes: &'a [u32],
    /// One for each group of `Affine`, or of `Fp8` with groups.
    pub scales: &'a [f32],
    /// One for each group: E4M3 for `NvFp4`, and E8M0 for `MxFp4` and `MxFp8`.
    pub scale_codes: &'a [u8],
    /// One for each group: the zero points or the biases of `Affine`.
    pub offsets: &'a [f32],
    /// One for each row of `NvFp4`, or of `Fp8` without groups.
    pub row_scales: &'a [f32],
}

impl WeightLayout {
    /// The groups of a row, as a checkpoint stores it.
    pub(super) fn source_groups(self) -> usize {
        self.encoding().group_size().map_or(0, |size| self.input_features().div_ceil(size))
    }

    /// The elements that a row has in each list.
    pub(super) fn list_widths(self) -> EachList<usize> {
        let (encoding, groups) = (self.encoding(), self.source_groups());
        let words = (self.input_features() * encoding.bits()).div_ceil(32);
        let [scales, scale_codes, offsets] = match encoding {
            Encoding::Bf16 | Encoding::NvFp4 | Encoding::MxFp4 | Encoding::MxFp8 => [0, groups, 0],
            Encoding::Affine { offset: AffineOffset::Symmetric, .. } | Encoding::Fp8 { .. } => {
                [groups, 0, 0]
            }
            Encoding::Affine { .. } => [groups, 0, groups],
        };
        [words, scales, scale_codes, offsets, encoding.has_row_scales().into()]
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

    /// Kernels would read these as other numbers.
    pub(super) fn check_values(&self, encoding: Encoding) -> Result<()> {
        let e4m3 = match encoding {
            Encoding::NvFp4 => self.scale_codes,
            Encoding::MxFp8 | Encoding::Fp8 { .. } => bytemuck::cast_slice(self.codes),
            _ => &[],
        };
        // A maximum has no early exit, so it compiles to vector instructions.
        let largest = e4m3.iter().fold(0, |largest, code| (code & 0x7f).max(largest));
        check::require(largest != 0x7f, "an E4M3 code", "NaN", "a number")?;

        if let Encoding::Affine { .. } = encoding {
            let largest = self.scales.iter().fold(0.0, |largest, scale| scale.abs().max(largest));
            check::require(
                largest <= MAX_AFFINE_SCALE,
                "an affine scale",
                largest,
                "at most 2^26",
            )?;
        }
        if let Encoding::Affine { bits, offset: AffineOffset::ZeroPoint, .. } = encoding {
            let is_code = |zero: f32| f32::from(zero as u8) == zero && zero < (1 << bits) as f32;
            if let Some(zero) = self.offsets.iter().find(|&&zero| !is_code(zero)) {
                check::require(false, "a zero point", zero, format_args!("a code of {bits} bits"))?;
            }
        }
        Ok(())
    }
}

fn copy<T: Copy>(operand: &'static str, from: &[T], to: &mut [T]) -> Result<()> {
    if from.len() != to.len() {
        return Err(Error::Length { operand, expected: to.len(), actual: from.len() });
    }
    to.copy_from_slice(from);
    Ok(())
}
