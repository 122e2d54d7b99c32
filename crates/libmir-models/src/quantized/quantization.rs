//! The formats into which a dense checkpoint can be quantized.

use std::{collections::BTreeMap, fmt, str::FromStr};

use super::{AffineOffset, Encoding, SUPPORTED_BITS};
use crate::{Error, InputScale, MatrixSpec, Result};

const GROUP_SIZES: [usize; 3] = [128, 64, 32];

/// A format for [`Checkpoint::quantize`](crate::Checkpoint::quantize), parsed from its name:
/// `affine{bits}-g{32|64|128}` or `affine{bits}-row` with 2, 3, 4, 5, 6 or 8 bits, `nvfp4`, `mxfp4`,
/// `mxfp8` or `fp8`.
///
/// ```
/// let format: libmir_models::Quantization = "affine4-g128".parse()?;
/// assert_eq!(format.to_string(), "affine4-g128");
/// # Ok::<(), libmir_models::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Quantization(Format);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Format {
    /// Without a group size, a row is one group.
    Affine {
        bits: usize,
        group_size: Option<usize>,
    },
    Minifloat(Encoding),
}

impl Quantization {
    pub(crate) const DRAFT_HEAD: Self = Self(Format::Affine { bits: 4, group_size: Some(128) });

    /// Every format.
    pub fn all() -> impl Iterator<Item = Self> {
        let affine = SUPPORTED_BITS.into_iter().flat_map(|bits| {
            let sizes = GROUP_SIZES.map(Some).into_iter().chain([None]);
            sizes.map(move |group_size| Format::Affine { bits, group_size })
        });
        let minifloats =
            [Encoding::NvFp4, Encoding::MxFp4, Encoding::MxFp8, Encoding::Fp8 { group_size: None }];
        affine.chain(minifloats.map(Format::Minifloat)).map(Self)
    }

    /// The columns that share a scale, unless a whole row does.
    fn group_size(self) -> Option<usize> {
        match self.0 {
            Format::Affine { group_size, .. } => group_size,
            Format::Minifloat(encoding) => encoding.group_size(),
        }
    }

    /// The encoding for rows of `columns`: this format, or else the same with the largest smaller
    /// group that divides them, or else dense.
    pub(crate) fn encoding(self, columns: usize) -> Encoding {
        let affine =
            |bits, group_size| Encoding::Affine { bits, group_size, offset: AffineOffset::Bias };
        let fitting = match self.0 {
            Format::Affine { bits, group_size: None } => Some(affine(bits, columns)),
            Format::Affine { bits, group_size: Some(most) } => (GROUP_SIZES.into_iter())
                .find(|&size| size <= most && columns.is_multiple_of(size))
                .map(|size| affine(bits, size)),
            Format::Minifloat(encoding) => encoding.divides(columns).then_some(encoding),
        };
        fitting.unwrap_or(Encoding::Dense)
    }

    /// FP8 weights get FP8 inputs, with scales that need no calibration.
    pub(crate) fn input_scale(self) -> Option<InputScale> {
        matches!(self.0, Format::Minifloat(Encoding::Fp8 { .. })).then_some(InputScale::Token)
    }

    /// Says what becomes of the matrices whose columns the group does not divide.
    pub(crate) fn notes(self, matrices: &[&MatrixSpec]) -> Vec<String> {
        let Some(size) = self.group_size() else {
            return Vec::new();
        };
        let mut by_columns = BTreeMap::new();
        for matrix in matrices.iter().filter(|matrix| !matrix.columns.is_multiple_of(size)) {
            by_columns.entry(matrix.columns).or_insert((&matrix.name, 0)).1 += 1;
        }
        let note = |(columns, (name, count))| {
            let outcome = match self.encoding(columns) {
                Encoding::Dense => "left unquantized".into(),
                encoding => format!("quantized as {encoding}"),
            };
            let total = matrices.len();
            format!(
                "{self}: groups of {size} do not divide {columns} columns, so {count} of {total} \
                 matrices, such as `{name}`, are {outcome}"
            )
        };
        by_columns.into_iter().map(note).collect()
    }
}

impl FromStr for Quantization {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::all()
            .find(|format| format.to_string().eq_ignore_ascii_case(name))
            .ok_or_else(|| Error::UnknownQuantization { name: name.into() })
    }
}

impl fmt::Display for Quantization {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&match self.0 {
            Format::Affine { bits, group_size: Some(size) } => format!("affine{bits}-g{size}"),
            Format::Affine { bits, group_size: None } => format!("affine{bits}-row"),
            Format::Minifloat(encoding) => encoding.to_string(),
        })
    }
}
