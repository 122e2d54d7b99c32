use std::ptr;

use super::{Encoding, WeightLayout};
use crate::params;

/// Quantized weights lie in blocks of this many rows and columns: see `kernels/include/layout.h`.
pub(crate) const BLOCK_ROWS: u32 = 16;
pub(crate) const BLOCK_COLUMNS: u32 = 64;

/// What kernels and their plans need to know of an encoding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Packing {
    pub format: params::Format,
    pub bits: u32,
    pub record: params::Record,
    pub group_shift: u32,
}

impl Packing {
    /// MXFP8 codes and scales as a checkpoint has them.
    pub const ROW_MAJOR_MXFP8: Self = Self {
        format: params::FORMAT_ROW_MAJOR_MXFP8,
        bits: 8,
        record: params::RECORD_NONE,
        group_shift: 5,
    };

    pub fn new(encoding: Encoding, columns: u32) -> Self {
        // A whole row is one group whatever its length. One-byte scales keep their fixed groups.
        let is_split =
            |&size: &usize| size < columns as usize || encoding.record() == params::RECORD_CODES;
        let group_shift = encoding.group_size().filter(is_split).map_or(31, usize::ilog2);
        let record = match (encoding.record(), encoding.bits(), group_shift) {
            // A byte for each zero point would add 7% to this smallest of groups.
            (params::RECORD_ZERO_POINTS, 2, 5) => params::RECORD_SMALL_ZERO_POINTS,
            (record, ..) => record,
        };
        Self { format: encoding.format(), bits: encoding.bits() as u32, record, group_shift }
    }

    pub fn is_bf16(self) -> bool {
        self.format == params::FORMAT_BF16
    }

    pub fn is_repacked(self) -> bool {
        !self.is_bf16() && self != Self::ROW_MAJOR_MXFP8
    }

    /// The bytes of the codes of 16 rows and `columns` columns, a whole number of blocks.
    pub fn code_bytes(self, columns: u32) -> usize {
        columns as usize * (BLOCK_ROWS * self.bits / 8) as usize
    }

    /// The bytes of their records.
    pub fn record_bytes(self, columns: u32) -> usize {
        self.groups(columns) as usize * self.record as usize
    }

    fn groups(self, columns: u32) -> u32 {
        columns.div_ceil(1 << self.group_shift)
    }

    /// The columns that a row is stored with.
    pub fn padded(self, columns: u32) -> u32 {
        if self.is_repacked() { columns.next_multiple_of(BLOCK_COLUMNS) } else { columns }
    }

    /// Describes a weight, without its addresses.
    pub fn matrix(self, layout: WeightLayout) -> params::Matrix {
        let (features, columns) = (layout.rows(), layout.columns());
        let Self { format, bits, record, group_shift } = self;
        let groups = self.groups(self.padded(columns));
        params::Matrix {
            values: ptr::null(),
            records: ptr::null(),
            features,
            columns,
            matrix_rows: layout.matrix_rows(),
            rows: layout.total_rows(),
            format,
            bits,
            record,
            group_shift,
            groups,
        }
    }
}
