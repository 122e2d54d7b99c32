//! What a family says of its layers that follow the gated delta rule.

/// The settings and tensor names of those layers.
pub(super) struct Delta {
    /// Without `layer_types`, the setting n by which every nth layer has attention.
    pub(super) attention_every: &'static str,
    pub(super) inputs: DeltaInputs,
    pub(super) convolution: &'static str,
    pub(super) log_rates: &'static str,
    pub(super) step_biases: &'static str,
    /// The module of the heads' norm, to whose weights nothing is added.
    pub(super) norm: &'static str,
    pub(super) output: &'static str,
}

/// The modules that project a layer's input.
#[derive(Clone, Copy)]
pub(super) enum DeltaInputs {
    /// The first has all queries, then all keys, then all values.
    ByKind { vectors: &'static str, gate: &'static str, strength: &'static str, step: &'static str },
    /// For each key head in turn, the first has its query, key, values and gates, and the second its
    /// strengths and steps.
    ByKeyHead { vectors: &'static str, scalars: &'static str },
}
