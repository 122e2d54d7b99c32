//! Says what each kernel of a step was for, and what it read.

use std::collections::BTreeSet;
use std::time::Duration;

use libmir_models::{LatentShape, Mixer};
use libmir_runtime::backend::Step;
use mircuda::{KernelSpan, bf16, trace_kernels};
use mircuda_ops::LatentAttention;

use super::launches::Operation;
use super::state::CudaModelSession;
use crate::error::Result;
use crate::model::{Mixing, Projection, Routed};

/// The kernels that read weights or KV pages begin with one of these. Others move activations.
const READERS: [&str; 11] = [
    "vector",
    "streaming",
    "warpgroup",
    "tiled",
    "project",
    "reduce",
    "decode",
    "prefill",
    "delta",
    "head_product",
    "latent",
];

/// One kernel of a step. Times count from the start of the step's first kernel.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct KernelProfile {
    /// The part of the model that it belongs to.
    pub operation: &'static str,
    /// Its symbol.
    pub kernel: String,
    /// When it started, which may be before the previous kernel ended.
    pub start: Duration,
    /// When it ended.
    pub end: Duration,
    /// The weights, or the keys and values, that it had to read. Activations are not counted.
    pub bytes: usize,
}

impl CudaModelSession {
    /// Runs a step, waits for it, and lists its kernels. Its results stay on the device.
    ///
    /// It needs CUPTI: see [`trace_kernels`].
    pub fn profile(&mut self, step: &Step) -> Result<Vec<KernelProfile>> {
        let step = &step.with_late_masks(false);
        self.lanes.forget_next_graph(self.check(step)?.1);
        let mut spans = trace_kernels(&self.stream.clone(), || self.run(step, None))?.into_iter();
        let mut routing = self.read_routing()?.into_iter();
        let mut kernels = Vec::new();
        for &(operation, end) in &self.runner.decoder.launches.ends {
            let mut reads = self.reads(operation, step, &mut routing).into_iter();
            for KernelSpan { name, start, end, .. } in spans.by_ref().take(end - kernels.len()) {
                let is_reader = READERS.iter().any(|prefix| name.starts_with(prefix));
                let bytes = is_reader.then(|| reads.next()).flatten().unwrap_or(0);
                let operation = operation.name();
                kernels.push(KernelProfile { operation, kernel: name, start, end, bytes });
            }
        }
        Ok(kernels)
    }

    /// The bytes that each reading kernel of an operation needs. `routing` has the choices of the
    /// routed layers from this one on.
    fn reads(
        &self,
        operation: Operation,
        step: &Step,
        routing: &mut impl Iterator<Item = Vec<u32>>,
    ) -> Vec<usize> {
        let weights = self.model.weights();
        let mlp = |layer: usize| weights.layers[layer].mlp.as_ref();
        let routed = |layer: usize| weights.layers[layer].routed.as_ref();
        let rows = step.sequences.iter().map(|it| it.rows()).sum();
        let product_bytes = |projection: &Projection| {
            Vec::from_iter(projection.in_order(rows).map(|it| it.weight.layout().bytes()))
        };
        let projection = match operation {
            Operation::Drafting
            | Operation::Embedding
            | Operation::DrafterMemory
            | Operation::Sampling => None,
            Operation::Heads(layer) => Some(&weights.layers[layer].attention.input),
            Operation::LayerInputs => weights.layer_inputs.as_ref().map(|it| &it.projection),
            Operation::Queries(layer) => match &weights.layers[layer].mixing {
                Mixing::Latent(_, queries) => queries.as_ref(),
                _ => None,
            },
            Operation::Attention(layer) => return self.mixer_bytes(layer, step),
            Operation::InputBranch(layer) => {
                let both = weights.layers[layer]
                    .input_branch
                    .iter()
                    .flat_map(|it| [&it.input, &it.output]);
                return both.flat_map(product_bytes).collect();
            }
            Operation::AttentionOutput(layer) => Some(&weights.layers[layer].attention.output),
            Operation::GateUp(layer) => mlp(layer).map(|mlp| &mlp.input),
            Operation::Down(layer) => mlp(layer).map(|mlp| &mlp.output),
            Operation::Router(layer) => routed(layer).map(|routed| &routed.router),
            Operation::SharedGate(layer) => routed(layer).and_then(|it| it.shared_gate.as_ref()),
            Operation::Experts(layer) => {
                let choices = routed(layer).zip(routing.next());
                return choices.map_or(Vec::new(), |(routed, chosen)| expert_bytes(routed, chosen));
            }
            Operation::Logits => Some(&weights.head),
        };
        projection.into_iter().flat_map(product_bytes).collect()
    }

    /// The keys and values that a layer sees, with any matrices that make them, or its states, which it
    /// also writes.
    fn mixer_bytes(&self, layer: usize, step: &Step) -> Vec<usize> {
        let seen = |window: Option<usize>, width: usize| {
            let tokens = step.sequences.iter().map(|sequence| {
                sequence
                    .table
                    .token_count()
                    .min(window.unwrap_or(usize::MAX).saturating_add(sequence.rows() - 1))
            });
            tokens.sum::<usize>() * width * self.limits.kv_element.bytes()
        };
        match &self.model.spec().layers[layer].mixer {
            Mixer::Attention(spec) => vec![seen(spec.window, 2 * spec.kv_heads * spec.head_size)],
            Mixer::Latent(spec) => {
                let LatentShape { heads, latent_size, plain_size, value_size, .. } = spec.shape;
                let [keys, values] = [plain_size, value_size]
                    .map(|size| heads * size * latent_size * size_of::<bf16>());
                let latents = seen(None, spec.shape.kept_size());
                match step.sequences.iter().any(|it| it.rows() >= LatentAttention::EXPANDING_ROWS) {
                    true => vec![keys, values, latents],
                    false => vec![keys, latents, values],
                }
            }
            Mixer::Delta(spec) => vec![step.sequences.len() * spec.shape.step_bytes()],
        }
    }
}

/// Those of the distinct experts that were `chosen`.
fn expert_bytes(routed: &Routed, chosen: Vec<u32>) -> Vec<usize> {
    let experts = BTreeSet::from_iter(chosen).len() + usize::from(routed.settings.shared.is_some());
    let banks = [&routed.gate_up, &routed.down].map(|bank| bank.layout());
    banks.map(|bank| bank.bytes() / bank.matrices() * experts).into()
}
