//! Runs what lies between the two projections of each layer's first branch.

use std::collections::HashMap;

use libmir_models::SessionPlan;
use mircuda::{DeviceBuffer, Stream, bf16};
use mircuda_ops::{Attention, Batch, DeltaOperands, DeltaRule, FusedAttentionOperands};

use super::pool::{KvPool, LayerPages};
use crate::error::Result;
use crate::model::{CudaModel, Layer, Mixing};

#[derive(Debug)]
pub(super) struct Mixers {
    stream: Stream,
    /// Layers of one shape share an attention, and so its scratch.
    attention: Vec<Attention>,
    layers: Vec<(usize, Operation)>,
}

#[derive(Debug)]
enum Operation {
    /// Its index, and the layer whose keys and values it reads if it has none.
    Attention(usize, Option<usize>),
    Delta(DeltaRule),
}

impl Mixers {
    pub fn new(model: &CudaModel, plan: &SessionPlan, kv: &KvPool) -> Result<Self> {
        let (backend, is_deterministic) = (model.backend(), plan.limits().deterministic);
        let (compiler, pool, stream) = (backend.compiler(), backend.pool(), backend.stream());
        let (mut attention, mut layers, mut shapes) = (Vec::new(), Vec::new(), HashMap::new());
        for ((pages, place), layer) in kv.layers.iter().zip(plan.places()).zip(&model.spec().layers)
        {
            if let Some(delta) = layer.delta() {
                let rule = DeltaRule::compile(compiler, delta.shape)?;
                layers.push((
                    place.group,
                    Operation::Delta(rule.with_deterministic(is_deterministic)),
                ));
            } else if let (Some(spec), LayerPages::Tokens(pages)) = (layer.attention(), pages) {
                let (layout, heads) = (pages.layout(), spec.query_heads);
                let index = *shapes.entry((layout, heads)).or_insert(attention.len());
                if index == attention.len() {
                    let operation = Attention::prepare(compiler, pool, stream, layout, heads)?;
                    attention.push(operation.with_deterministic(is_deterministic));
                }
                layers.push((place.group, Operation::Attention(index, spec.shares)));
            }
        }
        Ok(Self { stream: stream.clone(), attention, layers })
    }

    /// Enqueues that of `layer`, which is number `index`. `batches` has one for each group.
    pub fn execute(
        &mut self,
        (index, layer): (usize, &Layer),
        (kv, batches): (&mut KvPool, &[Batch]),
        projections: &mut DeviceBuffer<bf16>,
        output: &mut DeviceBuffer<bf16>,
    ) -> Result<()> {
        let (stream, (group, operation)) = (&self.stream, &self.layers[index]);
        let owner =
            if let Operation::Attention(_, Some(owner)) = operation { *owner } else { index };
        let batch = &batches[*group];
        Ok(match (operation, &layer.mixing, &mut kv.layers[owner]) {
            (
                Operation::Attention(shape, _),
                Mixing::Attention(transform, settings),
                LayerPages::Tokens(cache),
            ) => {
                let execute = if owner == index {
                    Attention::execute_fused
                } else {
                    Attention::execute_shared
                };
                let mut operands = FusedAttentionOperands {
                    projections,
                    transform,
                    cache,
                    batch,
                    settings,
                    output,
                };
                execute(&mut self.attention[*shape], stream, &mut operands)
            }
            (Operation::Delta(rule), Mixing::Delta(weights), LayerPages::States(states)) => rule
                .execute(
                    stream,
                    &mut DeltaOperands { projections, weights, states, batch, output },
                ),
            _ => unreachable!("all three follow the layer's one mixer"),
        }?)
    }
}
