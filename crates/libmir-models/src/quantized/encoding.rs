//! The encodings into which every dialect is read.

use std::fmt;

/// The widths of affine codes.
pub(crate) const SUPPORTED_BITS: [usize; 6] = [2, 3, 4, 5, 6, 8];

/// How a matrix's values follow from its [`QuantizedRows`](crate::QuantizedRows).
///
/// A group is a run of columns in one row that share a scale. A row's last group may be short in
/// `Affine` and `Fp8`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Encoding {
    /// BF16, F16 or F32 values.
    Dense,
    /// Unsigned integer codes, with a scale for each group.
    Affine {
        /// 2, 3, 4, 5, 6 or 8.
        bits: usize,
        /// A power of two from 32 up, or else the matrix's columns. It never exceeds them.
        group_size: usize,
        /// Where zero lies among the codes.
        offset: AffineOffset,
    },
    /// FP4 (E2M1) codes, times an E4M3 scale for each group of 16, times the row's scale.
    NvFp4,
    /// FP4 (E2M1) codes, times an E8M0 scale for each group of 32.
    MxFp4,
    /// FP8 (E4M3) codes, times an E8M0 scale for each group of 32.
    MxFp8,
    /// FP8 (E4M3) codes, times a scale for each group or else for each row.
    Fp8 {
        /// A power of two from 32 up. A block's scale is repeated for each of its rows.
        group_size: Option<usize>,
    },
}

/// How an affine code `q` becomes a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum AffineOffset {
    /// `(q - 2^(bits - 1)) * scale`.
    Symmetric,
    /// `(q - zero_point) * scale`, with a whole zero point in the range of the codes.
    ZeroPoint,
    /// `q * scale + bias`.
    Bias,
}

impl Encoding {
    /// The width of one code. Dense weights have no codes.
    pub fn bits(self) -> Option<usize> {
        match self {
            Self::Dense => None,
            Self::Affine { bits, .. } => Some(bits),
            Self::NvFp4 | Self::MxFp4 => Some(4),
            Self::MxFp8 | Self::Fp8 { .. } => Some(8),
        }
    }

    /// The columns that share a scale, where the encoding has groups.
    pub fn group_size(self) -> Option<usize> {
        match self {
            Self::Dense => None,
            Self::Affine { group_size, .. } => Some(group_size),
            Self::NvFp4 => Some(16),
            Self::MxFp4 | Self::MxFp8 => Some(32),
            Self::Fp8 { group_size } => group_size,
        }
    }

    /// Whether the groups' scales are one-byte codes.
    pub(crate) fn has_scale_codes(self) -> bool {
        matches!(self, Self::NvFp4 | Self::MxFp4 | Self::MxFp8)
    }

    /// Whether a row of `columns` has no short group.
    pub(crate) fn divides(self, columns: usize) -> bool {
        self.group_size().is_none_or(|size| columns.is_multiple_of(size))
    }
}

impl fmt::Display for Encoding {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&match *self {
            Self::Dense => "dense".into(),
            Self::Affine { bits, group_size, offset } => {
                let offset = match offset {
                    AffineOffset::Symmetric => " (symmetric)",
                    AffineOffset::ZeroPoint => " (zero points)",
                    AffineOffset::Bias => "",
                };
                format!("affine{bits}-g{group_size}{offset}")
            }
            Self::NvFp4 => "nvfp4".into(),
            Self::MxFp4 => "mxfp4".into(),
            Self::MxFp8 => "mxfp8".into(),
            Self::Fp8 { group_size: None } => "fp8".into(),
            Self::Fp8 { group_size: Some(size) } => format!("fp8-g{size}"),
        })
    }
}

/// The sizes of one quantized row.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    pub(crate) encoding: Encoding,
    pub(crate) columns: usize,
    pub(crate) bits: usize,
    /// The whole row, where the encoding has no groups.
    pub(crate) group_size: usize,
    pub(crate) groups: usize,
    pub(crate) words: usize,
}

impl Layout {
    pub(crate) fn new(encoding: Encoding, columns: usize) -> Self {
        let bits = encoding.bits().unwrap_or(0);
        let group_size = encoding.group_size().unwrap_or(columns);
        let (groups, words) = (columns.div_ceil(group_size), (columns * bits).div_ceil(32));
        Self { encoding, columns, bits, group_size, groups, words }
    }

    /// A row's share of `scales`, `scale_codes`, `offsets` and `row_scales`.
    pub(super) fn list_lengths(self) -> [usize; 4] {
        match self.encoding {
            Encoding::Dense => [0; 4],
            Encoding::Affine { offset: AffineOffset::Symmetric, .. }
            | Encoding::Fp8 { group_size: Some(_) } => [self.groups, 0, 0, 0],
            Encoding::Affine { .. } => [self.groups, 0, self.groups, 0],
            Encoding::NvFp4 => [0, self.groups, 0, 1],
            Encoding::MxFp4 | Encoding::MxFp8 => [0, self.groups, 0, 0],
            Encoding::Fp8 { group_size: None } => [0, 0, 0, 1],
        }
    }

    /// What a file would take for `rows` rows: BF16 scales and biases, and packed zero points.
    pub(super) fn bytes(self, rows: usize) -> u64 {
        let [scales, scale_codes, offsets, row_scales] = self.list_lengths();
        let (scale_rows, offset_bits) = match self.encoding {
            Encoding::Affine { offset: AffineOffset::ZeroPoint, .. } => (rows, self.bits),
            Encoding::Fp8 { .. } => (rows.div_ceil(self.group_size), 0),
            _ => (rows, 16),
        };
        let row_bits = 32 * (self.words + row_scales) + 8 * scale_codes + offset_bits * offsets;
        (rows * row_bits + scale_rows * scales * 16).div_ceil(8) as u64
    }
}
