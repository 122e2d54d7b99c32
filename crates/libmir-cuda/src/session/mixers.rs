//! Runs what lies between the two projections of each layer's first branch.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use libmir_models::{DeltaShape, LatentShape, LayerPlace, Mixer, SessionPlan};
use mircuda::{DeviceBuffer, Stream, bf16};
use mircuda_ops::{
    Attention, Batch, DeltaAcceptOperands, DeltaOperands, DeltaRule, FusedAttentionOperands,
    KvLayout, LatentAppendOperands, LatentAttention, LatentOperands,
};

use super::activations::first_rows;
use super::branches::Branches;
use super::launches::{Launches, Operation};
use super::pool::{KvPool, LayerPages};
use crate::error::Result;
use crate::model::{CudaModel, Layer, Mixing};
use crate::plan::sizes::{activation_rows, kept_rows};

#[derive(Debug)]
pub(super) struct Mixers {
    stream: Stream,
    first_layer: usize,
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

#[derive(Debug)]
struct Place {
    kernels: usize,
    group: usize,
    /// The layer whose pages it reads.
    owner: usize,
    /// For a state, the rows with drafts that wait to enter it.
    kept: Option<DeviceBuffer<bf16>>,
}

/// What a pass through the layers is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    /// Their output, and what they remember.
    Step,
    /// The output alone. States stay as they are, and keys may be written that a later pass replaces.
    Trial,
    /// What they remember alone.
    Memory,
}

/// What a mixer works in.
pub(super) struct Room<'a> {
    pub kv: &'a mut KvPool,
    /// One for each group.
    pub batches: &'a [Batch],
    pub branches: &'a mut Branches,
    pub launches: &'a mut Launches,
    pub purpose: Purpose,
    /// Whether anything reads this layer's output.
    pub is_read: bool,
}

impl Kind {
    fn prepare(
        self,
        model: &CudaModel,
        plan: &SessionPlan,
        is_deterministic: bool,
    ) -> Result<Kernels> {
        let backend = model.backend();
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
    pub fn new(
        model: &CudaModel,
        plan: &SessionPlan,
        (kv, first_layer): (&KvPool, usize),
        is_deterministic: bool,
    ) -> Result<Self> {
        let (backend, kept_rows) = (model.backend(), kept_rows(plan.limits()));
        let (mut kernels, mut layers, mut known) = (Vec::new(), Vec::new(), HashMap::new());
        for (layer, &LayerPlace { group, owner, .. }) in
            model.spec().layers.iter().zip(&plan.places()[first_layer..])
        {
            let kind = match (&layer.mixer, &kv.layers[owner]) {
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
                kernels.push(kind.prepare(model, plan, is_deterministic)?);
            }
            let kept = layer
                .delta()
                .filter(|_| kept_rows > 0)
                .map(|it| kept_rows * DeltaRule::kept_width(it.shape));
            let kept =
                kept.map(|len| backend.pool().allocate(backend.stream(), len)).transpose()?;
            layers.push(Place { kernels: known[&kind], group, owner, kept });
        }
        Ok(Self { stream: backend.stream().clone(), first_layer, kernels, layers })
    }

    /// Enqueues the entry into all states of the drafts that the last pass kept, as far as they are `accepted`.
    pub fn accept(
        &self,
        layers: &[Layer],
        kv: &mut KvPool,
        batches: &[Batch],
        accepted: &DeviceBuffer<u32>,
    ) -> Result<()> {
        for (layer, Place { kernels, group, owner, kept }) in layers.iter().zip(&self.layers) {
            if let (
                Kernels::Delta(rule),
                Mixing::Delta(weights),
                LayerPages::States(states),
                Some(kept),
            ) = (&self.kernels[*kernels], &layer.mixing, &mut kv.layers[*owner], kept)
            {
                let batch = &batches[*group];
                rule.accept(
                    &self.stream,
                    &mut DeltaAcceptOperands { kept, accepted, weights, states, batch },
                )?;
            }
        }
        Ok(())
    }

    /// Enqueues that of `layer`, which is number `index`, and returns its output.
    pub fn execute(
        &mut self,
        (index, layer): (usize, &Layer),
        Room { kv, batches, branches, launches, purpose, is_read }: Room,
        projections: &mut DeviceBuffer<bf16>,
    ) -> Result<DeviceBuffer<bf16>> {
        let (stream, &mut Place { kernels, group, owner, ref mut kept }) =
            (&self.stream, &mut self.layers[index]);
        let (batch, rows) = (&batches[group], batches[group].rows());
        let mut attended = branches.attended(&layer.attention, rows)?;
        let output = &mut attended;
        match (&mut self.kernels[kernels], &layer.mixing, &mut kv.layers[owner]) {
            (
                Kernels::Attention(attention),
                Mixing::Attention(transform, settings),
                LayerPages::Tokens(cache),
            ) => {
                let operands = &mut FusedAttentionOperands {
                    projections,
                    transform,
                    cache,
                    batch,
                    settings,
                    output,
                };
                match owner == self.first_layer + index {
                    true if is_read => attention.execute_fused(stream, operands),
                    true => attention.append(stream, operands),
                    false => attention.execute_shared(stream, operands),
                }?;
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
                if !is_read {
                    return Ok(attended);
                }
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
                let operands = &mut DeltaOperands {
                    projections,
                    weights,
                    states,
                    batch,
                    output,
                    kept: kept.as_mut(),
                };
                if purpose == Purpose::Trial {
                    rule.try_out(stream, operands)
                } else {
                    rule.execute(stream, operands)
                }?;
            }
            _ => unreachable!("all three follow the layer's one mixer"),
        }
        launches.end(Operation::Attention(index));
        Ok(attended)
    }
}
