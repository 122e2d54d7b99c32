//! Runs what lies between the two projections of each layer's first branch.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use libmir_models::{DeltaShape, LatentShape, Mixer, SessionPlan};
use mircuda::{DeviceBuffer, Stream, bf16};
use mircuda_ops::{
    Attention, Batch, DeltaOperands, DeltaRule, FusedAttentionOperands, KvLayout,
    LatentAppendOperands, LatentAttention, LatentOperands,
};

use super::activations::first_rows;
use super::branches::Branches;
use super::launches::{Launches, Operation};
use super::pool::{KvPool, LayerPages};
use crate::error::Result;
use crate::model::{CudaModel, Layer, Mixing};
use crate::plan::sizes::activation_rows;

#[derive(Debug)]
pub(super) struct Mixers {
    stream: Stream,
    /// Layers of one kind share a mixer, and so its scratch.
    kernels: Vec<Kernels>,
    layers: Vec<Place>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Kind {
    Attention(KvLayout, usize),
    Latent(KvLayout, LatentShape),
    Delta(DeltaShape),
}

#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "a session has one or two")]
enum Kernels {
    Attention(Attention),
    Latent(LatentAttention, LatentShape),
    Delta(DeltaRule),
}

#[derive(Clone, Copy, Debug)]
struct Place {
    kernels: usize,
    group: usize,
    /// The layer whose pages it reads.
    owner: usize,
}

/// What a mixer works in.
pub(super) struct Room<'a> {
    pub kv: &'a mut KvPool,
    /// One for each group.
    pub batches: &'a [Batch],
    pub branches: &'a mut Branches,
    pub launches: &'a mut Launches,
}

impl Kind {
    fn prepare(self, model: &CudaModel, plan: &SessionPlan) -> Result<Kernels> {
        let (backend, is_deterministic) = (model.backend(), plan.limits().deterministic);
        let (compiler, pool, stream) = (backend.compiler(), backend.pool(), backend.stream());
        Ok(match self {
            Self::Attention(layout, heads) => {
                let attention = Attention::prepare(compiler, pool, stream, layout, heads)?;
                Kernels::Attention(attention.with_deterministic(is_deterministic))
            }
            Self::Latent(layout, shape) => {
                let rows = activation_rows(plan.limits());
                let attention =
                    LatentAttention::prepare(compiler, pool, stream, (shape, layout), rows)?;
                Kernels::Latent(attention.with_deterministic(is_deterministic), shape)
            }
            Self::Delta(shape) => Kernels::Delta(
                DeltaRule::prepare(compiler, pool, stream, shape)?
                    .with_deterministic(is_deterministic),
            ),
        })
    }
}

impl Mixers {
    pub fn new(model: &CudaModel, plan: &SessionPlan, kv: &KvPool) -> Result<Self> {
        let (mut kernels, mut layers, mut known) = (Vec::new(), Vec::new(), HashMap::new());
        for (index, (layer, place)) in model.spec().layers.iter().zip(plan.places()).enumerate() {
            let kind = match (&layer.mixer, &kv.layers[index]) {
                (Mixer::Attention(spec), LayerPages::Tokens(it)) => {
                    Kind::Attention(it.layout(), spec.query_heads)
                }
                (Mixer::Latent(spec), LayerPages::Tokens(it)) => {
                    Kind::Latent(it.layout(), spec.shape)
                }
                (Mixer::Delta(spec), _) => Kind::Delta(spec.shape),
                _ => unreachable!("the pages follow the mixer"),
            };
            if let Entry::Vacant(entry) = known.entry(kind) {
                entry.insert(kernels.len());
                kernels.push(kind.prepare(model, plan)?);
            }
            let owner = layer.mixer.kv().and_then(|shape| shape.shares).unwrap_or(index);
            layers.push(Place { kernels: known[&kind], group: place.group, owner });
        }
        Ok(Self { stream: model.backend().stream().clone(), kernels, layers })
    }

    /// Enqueues that of `layer`, which is number `index`, and returns its output.
    pub fn execute(
        &mut self,
        (index, layer): (usize, &Layer),
        Room { kv, batches, branches, launches }: Room,
        projections: &mut DeviceBuffer<bf16>,
    ) -> Result<DeviceBuffer<bf16>> {
        let (stream, Place { kernels, group, owner }) = (&self.stream, self.layers[index]);
        let (batch, rows) = (&batches[group], batches[group].rows());
        let mut attended = branches.attended(&layer.attention, rows)?;
        let output = &mut attended;
        match (&mut self.kernels[kernels], &layer.mixing, &mut kv.layers[owner]) {
            (
                Kernels::Attention(attention),
                Mixing::Attention(transform, settings),
                LayerPages::Tokens(cache),
            ) => {
                let execute = if owner == index {
                    Attention::execute_fused
                } else {
                    Attention::execute_shared
                };
                execute(
                    attention,
                    stream,
                    &mut FusedAttentionOperands {
                        projections,
                        transform,
                        cache,
                        batch,
                        settings,
                        output,
                    },
                )?;
            }
            (
                Kernels::Latent(attention, shape),
                Mixing::Latent(weights, expansion),
                LayerPages::Tokens(cache),
            ) => {
                let width = layer.attention.input.output_features - shape.kept_size();
                let queries = &mut first_rows(&branches.activations.attended, rows, width)?;
                attention.append(
                    stream,
                    &mut LatentAppendOperands { projections, weights, cache, batch, queries },
                )?;
                // That frees the buffer of the projections for the next result.
                let free = branches.activations.projected.view(..)?;
                if let Some(expansion) = expansion {
                    let mut expanded = first_rows(&free, rows, expansion.output_features)?;
                    branches.project((queries, None), expansion, &mut expanded)?;
                    *queries = expanded;
                } else {
                    *output = free.view(..output.len())?;
                }
                launches.end(Operation::Queries(index));
                attention.execute(
                    stream,
                    &mut LatentOperands { queries, weights, cache, batch, output },
                )?;
            }
            (Kernels::Delta(rule), Mixing::Delta(weights), LayerPages::States(states)) => {
                rule.execute(
                    stream,
                    &mut DeltaOperands { projections, weights, states, batch, output },
                )?;
            }
            _ => unreachable!("all three follow the layer's one mixer"),
        }
        launches.end(Operation::Attention(index));
        Ok(attended)
    }
}
