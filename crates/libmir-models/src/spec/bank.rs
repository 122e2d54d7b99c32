//! Where an expert's matrix or bias lies in a tensor that stacks all experts.

/// Part of a tensor of `[experts, outputs, inputs]`, or of `[experts, outputs]` for a bias.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct BankSlice {
    /// The name of the stored tensor.
    pub(crate) bank: String,
    pub(crate) experts: usize,
    pub(crate) expert: usize,
    pub(crate) outputs: Outputs,
    /// Whether unquantized values are stored as `[experts, inputs, outputs]`.
    pub(crate) transposed: bool,
}

/// Which of an expert's stored outputs belong to one projection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Outputs {
    pub(crate) stored: usize,
    pub(crate) first: usize,
    pub(crate) step: usize,
}

impl Outputs {
    pub(crate) fn all(stored: usize) -> Self {
        Self { stored, first: 0, step: 1 }
    }
}
