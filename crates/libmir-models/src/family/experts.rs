//! What a family says of its routed layers.

use super::{Factor, Switch};

/// The usual names of an MLP's gate, up and down projections.
pub(super) const PROJECTIONS: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];

/// The settings and tensor names of routed layers.
pub(super) struct Experts {
    pub(super) enabled: Switch,
    /// Two spellings of the number of experts. The first wins, so a default goes in the second.
    pub(super) count: [&'static str; 2],
    /// The setting of how many experts each token selects.
    pub(super) selected: &'static str,
    /// The setting of an expert's width.
    pub(super) width: &'static str,
    /// Whether the selected experts' weights sum to 1.
    pub(super) renormalized: Switch,
    pub(super) sigmoid: Option<Sigmoid>,
    /// Multiplies the weights.
    pub(super) weight_scale: Factor,
    pub(super) dense_layers: DenseLayers,
    /// Whether the router and the experts have biases.
    pub(super) bias: Switch,
    /// The router's module, under each name that tools give it. The published one comes first.
    pub(super) routers: &'static [&'static str],
    /// Each way in which tools store the experts. The published one comes first.
    pub(super) layouts: &'static [ExpertLayout],
    /// The weights of the router's own norm, whose output is divided by the root of its length.
    pub(super) router_norm: Option<&'static str>,
    /// The tensor of factors on the experts' weights.
    pub(super) expert_scales: Option<&'static str>,
    pub(super) beside: Option<Beside>,
    pub(super) shared: Option<SharedExpert>,
}

/// A router that weighs by sigmoids.
pub(super) struct Sigmoid {
    /// The tensor of its biases, under each name that tools give it.
    pub(super) biases: &'static [&'static str],
    /// The settings of how many groups there are, and how many are kept.
    pub(super) groups: Option<[&'static str; 2]>,
}

/// Which layers have no experts.
#[derive(Clone, Copy)]
pub(super) enum DenseLayers {
    None,
    /// All but every nth, with n in the first setting, and those that the second lists.
    Listed(&'static str, &'static str),
    /// The first ones, with their number in this setting.
    First(&'static str),
    /// Those that this setting calls `dense`, or without it the first.
    Typed(&'static str),
}

/// The setting of a shared expert's width.
#[derive(Clone, Copy)]
pub(super) enum SharedWidth {
    Features(&'static str),
    /// In widths of an expert. With 0 there is none.
    Experts(&'static str),
}

/// An expert that every token takes.
pub(super) struct SharedExpert {
    pub(super) module: &'static str,
    pub(super) width: SharedWidth,
    /// The module that gives its weight.
    pub(super) gate: Option<&'static str>,
}

/// The module names of the norms of a layer that keeps its MLP beside the experts.
pub(super) struct Beside {
    pub(super) mlp_output: &'static str,
    pub(super) experts: &'static str,
    pub(super) experts_output: &'static str,
}

/// How the experts are stored under a module, which each variant names first.
#[derive(Clone, Copy)]
pub(super) enum ExpertLayout {
    /// Numbered modules, each with gate, up and down under these names.
    Separate(&'static str, [&'static str; 3]),
    /// A tensor for each of the usual projections, which stacks all experts.
    Stacked(&'static str),
    /// Two such tensors under these names: gate and up together, and down.
    Fused(&'static str, [&'static str; 2], Fusion),
}

/// How gate and up share a tensor.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fusion {
    /// The gate's rows come first.
    Halves,
    /// Even outputs are the gate's. Unquantized tensors, also that of down, are transposed.
    InterleavedColumns,
}

impl ExpertLayout {
    /// Experts as transformers 5 holds them in memory.
    pub(super) const fn gate_up_proj(module: &'static str, fusion: Fusion) -> Self {
        Self::Fused(module, ["gate_up_proj", "down_proj"], fusion)
    }
}
