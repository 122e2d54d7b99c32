use crate::{Result, check, params};

/// How a weight's values are stored. A group is a run of columns in one row that share a scale.
///
/// On the device a scale is BF16 unless it is a one-byte code, and a row's scale is `f32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Encoding {
    /// The values themselves.
    Bf16,
    /// Unsigned integer codes, with a scale for each group.
    Affine {
        /// 2, 3, 4, 5, 6 or 8.
        bits: usize,
        /// A power of two from 32 up, or a whole row. A row's last group may be short.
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
    /// FP8 (E4M3) codes, times a scale for each group, or else for each row.
    Fp8 {
        /// As for `Affine`.
        group_size: Option<usize>,
    },
}

/// How an affine code `q` becomes a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum AffineOffset {
    /// `(q - 2^(bits - 1)) * scale`.
    Symmetric,
    /// `(q - zero_point) * scale`, with a zero point that is a code.
    ZeroPoint,
    /// `q * scale + bias`.
    Bias,
}

impl Encoding {
    /// The width of one code or value.
    pub fn bits(self) -> usize {
        match self {
            Self::Bf16 => 16,
            Self::Affine { bits, .. } => bits,
            Self::NvFp4 | Self::MxFp4 => 4,
            Self::MxFp8 | Self::Fp8 { .. } => 8,
        }
    }

    /// The columns that share a scale, if it has groups.
    pub fn group_size(self) -> Option<usize> {
        match self {
            Self::Bf16 => None,
            Self::Affine { group_size, .. } => Some(group_size),
            Self::NvFp4 => Some(16),
            Self::MxFp4 | Self::MxFp8 => Some(32),
            Self::Fp8 { group_size } => group_size,
        }
    }

    pub(super) fn check(self, columns: usize) -> Result<()> {
        if let Self::Affine { bits, .. } = self {
            check::require(matches!(bits, 2..=6 | 8), "the width of a code", bits, "2 to 6, or 8")?;
        }
        if let Self::Affine { group_size, .. } | Self::Fp8 { group_size: Some(group_size) } = self {
            let is_valid =
                group_size == columns || (group_size >= 32 && group_size.is_power_of_two());
            check::require(
                is_valid,
                "the group size",
                group_size,
                "a power of two from 32 up, or a whole row",
            )?;
        }
        Ok(())
    }

    /// Whether a checkpoint gives each row a scale.
    pub(super) fn has_row_scales(self) -> bool {
        matches!(self, Self::NvFp4 | Self::Fp8 { group_size: None })
    }

    pub(super) fn format(self) -> params::Format {
        match self {
            Self::Bf16 => params::FORMAT_BF16,
            Self::Affine { .. } => params::FORMAT_AFFINE,
            Self::NvFp4 => params::FORMAT_NVFP4,
            Self::MxFp4 => params::FORMAT_MXFP4,
            Self::MxFp8 => params::FORMAT_MXFP8,
            Self::Fp8 { .. } => params::FORMAT_FP8,
        }
    }

    pub(super) fn record(self) -> params::Record {
        match self {
            Self::Bf16 | Self::Fp8 { group_size: None } => params::RECORD_NONE,
            Self::NvFp4 | Self::MxFp4 | Self::MxFp8 => params::RECORD_CODES,
            Self::Affine { offset: AffineOffset::Symmetric, .. } | Self::Fp8 { .. } => {
                params::RECORD_SCALES
            }
            Self::Affine { offset: AffineOffset::ZeroPoint, .. } => params::RECORD_ZERO_POINTS,
            Self::Affine { offset: AffineOffset::Bias, .. } => params::RECORD_BIASES,
        }
    }
}
