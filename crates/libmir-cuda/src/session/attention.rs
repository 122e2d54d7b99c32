use std::collections::HashMap;
use std::collections::hash_map::Entry;

use libmir_models::SessionPlan;
use mircuda::{DeviceBuffer, Stream, bf16};
use mircuda_ops::{Attention, Batch, FusedAttentionOperands};

use super::pool::KvPool;
use crate::error::Result;
use crate::model::{CudaModel, Layer};

/// Every layer's attention. Layers of one shape share an operation, and so its scratch.
#[derive(Debug)]
pub(super) struct LayerAttention {
    stream: Stream,
    operations: Vec<Attention>,
    layers: Vec<Wiring>,
}

#[derive(Clone, Copy, Debug)]
struct Wiring {
    operation: usize,
    group: usize,
    /// The layer whose keys and values it reads, if it has none.
    shares: Option<usize>,
}

impl LayerAttention {
    pub fn new(model: &CudaModel, plan: &SessionPlan, kv: &KvPool) -> Result<Self> {
        let backend = model.backend();
        let (compiler, pool, stream) = (backend.compiler(), backend.pool(), backend.stream());
        let (mut operations, mut layers, mut shapes) = (Vec::new(), Vec::new(), HashMap::new());
        for ((pages, place), layer) in kv.layers.iter().zip(plan.places()).zip(&model.spec().layers)
        {
            let shape @ (layout, heads) = (pages.layout(), layer.attention.query_heads);
            if let Entry::Vacant(entry) = shapes.entry(shape) {
                entry.insert(operations.len());
                let operation = Attention::prepare(compiler, pool, stream, layout, heads)?;
                operations.push(operation.with_deterministic(plan.limits().deterministic));
            }
            let (group, shares) = (place.group, layer.attention.shares);
            layers.push(Wiring { operation: shapes[&shape], group, shares });
        }
        Ok(Self { stream: stream.clone(), operations, layers })
    }

    /// Enqueues the attention of `layer`, which is number `index`. `batches` has one for each group.
    pub fn execute(
        &mut self,
        (index, layer): (usize, &Layer),
        (kv, batches): (&mut KvPool, &[Batch]),
        projections: &mut DeviceBuffer<bf16>,
        output: &mut DeviceBuffer<bf16>,
    ) -> Result<()> {
        let Wiring { operation, group, shares } = self.layers[index];
        let mut operands = FusedAttentionOperands {
            projections,
            transform: &layer.transform,
            cache: &mut kv.layers[shares.unwrap_or(index)],
            batch: &batches[group],
            settings: &layer.settings,
            output,
        };
        let execute =
            if shares.is_some() { Attention::execute_shared } else { Attention::execute_fused };
        Ok(execute(&mut self.operations[operation], &self.stream, &mut operands)?)
    }
}
