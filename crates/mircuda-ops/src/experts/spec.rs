//! The capacity of [`Experts`](super::Experts).

use crate::{Result, check, params};

pub(super) const MAX_SELECTIONS: usize = 32;
const MAX_EXPERTS: usize = 1024;
/// Keeps the tiles and the slices of a token's experts within what their kernels can divide.
pub(super) const MAX_WIDTH: usize = 1 << 24;

pub(super) fn check_routing(tokens: usize, selections: usize, experts: usize) -> Result<()> {
    check::at_most("the number of selections", selections, MAX_SELECTIONS)?;
    check::at_most("the number of experts", experts, MAX_EXPERTS)?;
    check::count("the number of experts", experts)?;
    check::count("tokens times selections", tokens.saturating_mul(selections)).map(drop)
}

/// The checked capacity of [`Experts`](super::Experts).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpertsSpec {
    pub(super) tokens: u32,
    pub(super) selections: u32,
    pub(super) experts: u32,
    pub(super) width: u32,
}

impl ExpertsSpec {
    /// Up to `tokens` tokens with up to 32 `selections` each, among up to 1,024 `experts`. No row of
    /// input or output is wider than `width`.
    pub fn new(tokens: usize, selections: usize, experts: usize, width: usize) -> Result<Self> {
        check_routing(tokens, selections, experts)?;
        check::at_most("the width of an expert", width, MAX_WIDTH)?;
        let width = check::count("the width of an expert", width)?;
        Ok(Self {
            tokens: tokens as u32,
            selections: selections as u32,
            experts: experts as u32,
            width,
        })
    }

    pub(super) fn assignments(&self) -> u32 {
        self.tokens * self.selections
    }
}

/// Assignments whose buffers have been checked.
#[derive(Clone, Copy)]
pub(super) struct Routed {
    pub assignments: params::Assignments,
    pub tokens: u32,
}

impl Routed {
    pub fn count(&self) -> u32 {
        self.tokens * self.assignments.selections
    }
}
