//! Notes what each launch of a step is for.

use mircuda::kernel_launches;

/// A part of a step. Some have the number of their layer.
#[derive(Clone, Copy, Debug)]
pub(super) enum Operation {
    Drafting,
    Embedding,
    LayerInputs,
    Heads(usize),
    Queries(usize),
    Attention(usize),
    AttentionOutput(usize),
    GateUp(usize),
    Down(usize),
    Router(usize),
    SharedGate(usize),
    Experts(usize),
    InputBranch(usize),
    Logits,
    DrafterMemory,
    Sampling,
}

impl Operation {
    pub fn name(self) -> &'static str {
        match self {
            Self::Drafting => "drafting",
            Self::Embedding => "embedding",
            Self::LayerInputs => "layer inputs",
            Self::Heads(_) => "qkv",
            Self::Queries(_) => "queries",
            Self::Attention(_) => "attention",
            Self::AttentionOutput(_) => "output",
            Self::GateUp(_) => "gate/up",
            Self::Down(_) => "down",
            Self::Router(_) => "router",
            Self::SharedGate(_) => "shared gate",
            Self::Experts(_) => "experts",
            Self::InputBranch(_) => "own input",
            Self::Logits => "logits",
            Self::DrafterMemory => "drafter's KV",
            Self::Sampling => "sampling",
        }
    }
}

/// The operation of each launch of the last step that was captured, or run without a graph.
#[derive(Debug, Default)]
pub(super) struct Launches {
    first: usize,
    /// Each operation, with its number of launches and those of all before it.
    pub ends: Vec<(Operation, usize)>,
}

impl Launches {
    pub fn begin_step(&mut self) {
        self.first = kernel_launches();
        self.ends.clear();
    }

    /// A step that replays a graph has been noted to its end, and adds nothing.
    pub fn end(&mut self, operation: Operation) {
        if matches!(self.ends.last(), Some((Operation::Sampling, _))) {
            return;
        }
        self.ends.push((operation, kernel_launches() - self.first));
    }
}
