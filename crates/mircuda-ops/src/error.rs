/// The result of this crate's functions.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation could not be prepared or enqueued.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The device or its driver failed.
    #[error(transparent)]
    Cuda(#[from] mircuda::Error),

    /// A size or setting is outside what the kernels support.
    #[error("{name} is {value}, but must be {expected}")]
    Invalid {
        /// The size or setting.
        name: &'static str,
        /// What it was given.
        value: String,
        /// What it accepts.
        expected: String,
    },

    /// An operand has the wrong number of elements.
    #[error("`{operand}` has {actual} elements, but needs {expected}")]
    Length {
        /// The operand.
        operand: &'static str,
        /// The elements that it needs.
        expected: usize,
        /// The elements that it has.
        actual: usize,
    },

    /// An operand is empty, or ends in the middle of a row.
    #[error("`{operand}` has {actual} elements, but needs one or more whole rows of {row}")]
    Rows {
        /// The operand.
        operand: &'static str,
        /// The elements of one row.
        row: usize,
        /// The elements that it has.
        actual: usize,
    },

    /// A view starts where the kernel cannot read it.
    #[error("`{operand}` must start at a multiple of 16 bytes")]
    Misaligned {
        /// The operand.
        operand: &'static str,
    },

    /// An output is a view of the same memory as an input.
    #[error("`{output}` overlaps `{input}`")]
    Overlap {
        /// The operand that is written.
        output: &'static str,
        /// The operand that is read.
        input: &'static str,
    },
}
