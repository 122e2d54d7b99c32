//! What a layer does differently in a drafter.

use libmir_models::{AttentionSpec, DecoderSpec, DraftMethod};
use mircuda_ops::Sight;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// A layer of a model that also runs alone, or of its tower.
    Model,
    /// One of a chain with keys of its own. It has no row for a sequence's first token.
    Chain,
    /// One of a chain that reads its target's keys.
    Guest,
    /// One of a block. With convolutions, those add its branches to the residual stream.
    Block { convolves: bool },
}

impl Role {
    pub fn of(spec: &DecoderSpec) -> Self {
        match spec.drafting().map(|it| &it.method) {
            Some(DraftMethod::Chain(chain)) if chain.reads_target => Self::Guest,
            Some(DraftMethod::Chain(_)) => Self::Chain,
            Some(DraftMethod::Block(block)) => {
                Self::Block { convolves: !block.convolutions.is_empty() }
            }
            None => Self::Model,
        }
    }

    /// The first keys that no later query sees.
    pub fn skipped(self) -> usize {
        (self == Self::Chain).into()
    }

    pub fn sight(self, attention: &AttentionSpec) -> Sight {
        match self {
            Self::Guest => Sight::Earlier,
            Self::Block { .. } if attention.two_way_spans => Sight::Whole,
            _ => Sight::Causal,
        }
    }

    pub fn adds_to_residual(self) -> bool {
        self != Self::Block { convolves: true }
    }
}
