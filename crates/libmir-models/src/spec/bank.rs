//! Where an expert's matrix or bias lies in a tensor that stacks all experts.

/// Part of a tensor of `[experts, outputs, inputs]`, or of `[experts, outputs]` for a bias.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct BankSlice {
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

    /// Where an output of the projection is stored.
    pub(crate) fn position(self, output: usize) -> usize {
        self.first + output * self.step
    }
}

impl BankSlice {
    /// The index of the expert and of its `len` outputs, as Python would write it.
    pub(super) fn index(self, len: usize) -> String {
        let Self { expert, outputs: Outputs { stored, first, step }, .. } = self;
        match step {
            _ if len == stored => format!("[{expert}]"),
            1 => format!("[{expert}, {first}:{}]", first + len),
            _ => format!("[{expert}, {first}::{step}]"),
        }
    }
}

/// The name of a tensor, from that of a part of it.
pub(crate) fn without_index(name: &str) -> &str {
    name.split_once('[').map_or(name, |(tensor, _)| tensor)
}
