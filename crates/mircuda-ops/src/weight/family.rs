//! Which formats share their product kernels: see `kernels/include/formats.cuh` and `nested.cuh`.

use super::Packing;
use crate::params;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Family {
    Bf16,
    Compact,
    RowMajorMxFp8,
    Fp8,
    EightBit,
    Fp4,
    ZeroPoint4,
    Biased4,
    /// Affine codes of the other widths.
    Other,
    Nested4,
    Nested5,
    Nested6,
    /// The other nested formats, and codes on a curve.
    Rare,
}

impl Family {
    pub fn of(Packing { format, bits, record, .. }: Packing) -> Self {
        match (format, bits) {
            (params::FORMAT_BF16, _) => Self::Bf16,
            (params::FORMAT_COMPACT_BF16, _) => Self::Compact,
            (params::FORMAT_ROW_MAJOR_MXFP8, _) => Self::RowMajorMxFp8,
            (params::FORMAT_FP8, _) => Self::Fp8,
            (_, 8) => Self::EightBit,
            (params::FORMAT_NVFP4 | params::FORMAT_MXFP4, _) => Self::Fp4,
            (params::FORMAT_AFFINE, 4) if record == params::RECORD_ZERO_POINTS => Self::ZeroPoint4,
            (params::FORMAT_AFFINE, 4) => Self::Biased4,
            (params::FORMAT_AFFINE, _) => Self::Other,
            (params::FORMAT_NESTED, 4) => Self::Nested4,
            (params::FORMAT_NESTED, 5) => Self::Nested5,
            (params::FORMAT_NESTED, 6) => Self::Nested6,
            _ => Self::Rare,
        }
    }

    /// What the symbols of its kernels contain.
    pub fn name(self) -> &'static str {
        match self {
            Self::Bf16 => "bf16",
            Self::Compact => "compact",
            Self::RowMajorMxFp8 => "row_major_mxfp8",
            Self::Fp8 => "fp8",
            Self::EightBit => "8bit",
            Self::Fp4 => "fp4",
            Self::ZeroPoint4 => "zero_point4",
            Self::Biased4 => "biased4",
            Self::Other => "other",
            Self::Nested4 => "nested4",
            Self::Nested5 => "nested5",
            Self::Nested6 => "nested6",
            Self::Rare => "rare",
        }
    }

    /// Both formats of such a family have a widest tile of their own, whose symbol goes on with this.
    pub fn widest_suffix(self, packing: Packing) -> &'static str {
        match self {
            Self::Fp4 if packing.format == params::FORMAT_NVFP4 => "_g16",
            Self::Biased4 | Self::ZeroPoint4 if packing.group_shift >= 7 => "_g128",
            Self::Fp4 | Self::Biased4 | Self::ZeroPoint4 => "_g32",
            _ => "",
        }
    }

    /// Whether its kernels lie in the images whose names end in `nested`.
    pub fn is_nested(self) -> bool {
        matches!(self, Self::Nested4 | Self::Nested5 | Self::Nested6 | Self::Rare)
    }

    /// Whether its kernels are built for 4 bits alone, and so with fewer registers.
    pub fn is_four_bit(self) -> bool {
        matches!(self, Self::Fp4 | Self::ZeroPoint4 | Self::Biased4 | Self::Nested4)
    }

    /// Whether its widest tile is faster when it is not full. Kernels for several widths of codes lack the registers.
    pub fn skips_missing_tokens(self) -> bool {
        !matches!(self, Self::Other | Self::Rare)
    }

    /// Whether they are built for 5 or for 6 bits alone. Their slices and steps are as long as those of 4.
    pub fn is_five_or_six_bit(self) -> bool {
        matches!(self, Self::Nested5 | Self::Nested6)
    }
}
