use super::{AffineOffset, Encoding, WeightLayout};
use crate::{Error, Result, check, params};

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

/// The lengths of one row's codes and of its list of groups.
#[derive(Clone, Copy)]
pub(super) struct RowSizes {
    pub words: usize,
    pub groups: usize,
}

impl RowSizes {
    pub fn of(layout: WeightLayout) -> Self {
        let (encoding, columns) = (layout.encoding(), layout.input_features());
        let groups = encoding.group_size().map_or(0, |size| columns.div_ceil(size));
        Self { words: (columns * encoding.bits()).div_ceil(32), groups }
    }
}

impl QuantizedRows<'_> {
    /// Checks every list against `layout`, and returns the number of rows.
    pub(super) fn check(&self, layout: WeightLayout) -> Result<usize> {
        let (encoding, RowSizes { words, groups }) = (layout.encoding(), RowSizes::of(layout));
        check::require(encoding != Encoding::Bf16, "the weight", layout, "quantized")?;
        let rows = self.codes.len() / words;
        if rows == 0 || rows * words != self.codes.len() {
            return Err(Error::Rows { operand: "codes", row: words, actual: self.codes.len() });
        }
        let record = encoding.record();
        let lists = [
            ("scales", self.scales.len(), record >= params::RECORD_SCALES, groups),
            ("scale_codes", self.scale_codes.len(), record == params::RECORD_CODES, groups),
            ("offsets", self.offsets.len(), record > params::RECORD_SCALES, groups),
            ("row_scales", self.row_scales.len(), encoding.has_row_scales(), 1),
        ];
        for (operand, actual, is_used, row) in lists {
            let expected = if is_used { rows * row } else { 0 };
            if actual != expected {
                return Err(Error::Length { operand, expected, actual });
            }
        }
        self.check_values(encoding)?;
        Ok(rows)
    }

    /// Kernels would read these as other numbers.
    fn check_values(&self, encoding: Encoding) -> Result<()> {
        let e4m3 = match encoding {
            Encoding::NvFp4 => self.scale_codes,
            Encoding::MxFp8 | Encoding::Fp8 { .. } => bytemuck::cast_slice(self.codes),
            _ => &[],
        };
        // A maximum has no early exit, so it compiles to vector instructions.
        let largest = e4m3.iter().fold(0, |largest, code| (code & 0x7f).max(largest));
        check::require(largest != 0x7f, "an E4M3 code", "NaN", "a number")?;

        if let Encoding::Affine { bits, offset: AffineOffset::ZeroPoint, .. } = encoding {
            let is_code = |zero: f32| f32::from(zero as u8) == zero && zero < (1 << bits) as f32;
            if let Some(zero) = self.offsets.iter().find(|&&zero| !is_code(zero)) {
                check::require(false, "a zero point", zero, format_args!("a code of {bits} bits"))?;
            }
        }
        Ok(())
    }
}
