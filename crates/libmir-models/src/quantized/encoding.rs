//! The encodings into which every dialect is read.

pub(crate) use mircuda_types::AFFINE_BITS as SUPPORTED_BITS;
pub use mircuda_types::{AffineOffset, Encoding};

/// The smallest group of affine or FP8 codes, unless a whole row is shorter.
pub(crate) const MIN_GROUP_SIZE: usize = 32;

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
    pub(super) origin: Origin,
}

/// Where a row starts in the one that a file stores, which may be longer.
#[derive(Clone, Copy, Debug)]
pub(super) struct Origin {
    /// Its code starts a word.
    pub(super) column: usize,
    pub(super) group: usize,
    /// The groups of the stored row.
    pub(super) groups: usize,
}

impl Origin {
    /// That of a whole row.
    pub(super) fn start(groups: usize) -> Self {
        Self { column: 0, group: 0, groups }
    }

    /// The place of a row's first group among those of all stored rows.
    pub(super) fn first_group(self, row: usize) -> usize {
        row * self.groups + self.group
    }
}

impl Layout {
    pub(crate) fn new(encoding: Encoding, columns: usize) -> Self {
        let bits = encoding.bits().unwrap_or(0);
        let group_size = encoding.group_size().unwrap_or(columns);
        let (groups, [words, ..]) = (columns.div_ceil(group_size), encoding.list_lengths(columns));
        Self { encoding, columns, bits, group_size, groups, words, origin: Origin::start(groups) }
    }

    /// The words of the stored row that come before its own.
    pub(super) fn first_word(self) -> usize {
        self.origin.column * self.bits / 32
    }

    /// A row's share of `scales`, `scale_codes`, `offsets` and `row_scales`.
    pub(super) fn list_lengths(self) -> [usize; 4] {
        let [_, others @ ..] = self.encoding.list_lengths(self.columns);
        others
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
