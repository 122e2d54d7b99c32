use std::collections::HashMap;
use std::collections::hash_map::Entry;

use libmir_runtime::backend::Limits;
use mircuda_ops::Attention;

use crate::{CudaModel, PagedKvCache, Result};

/// Every layer's attention. Layers of one shape share an operation, and so its scratch.
#[derive(Debug)]
pub(super) struct LayerAttention {
    operations: Vec<Attention>,
    /// Each layer's place among them.
    places: Vec<usize>,
}

impl LayerAttention {
    pub fn new(model: &CudaModel, caches: &[PagedKvCache], limits: &Limits) -> Result<Self> {
        let backend = model.backend();
        let (compiler, pool, stream) = (backend.compiler(), backend.pool(), backend.stream());
        let (mut operations, mut places, mut shapes) = (Vec::new(), Vec::new(), HashMap::new());
        for (cache, layer) in caches.iter().zip(&model.spec().layers) {
            let shape @ (layout, heads) = (cache.pages().layout(), layer.attention.query_heads);
            if let Entry::Vacant(entry) = shapes.entry(shape) {
                entry.insert(operations.len());
                let operation = Attention::prepare(compiler, pool, stream, layout, heads)?;
                let operation = operation.with_spread_keys(true);
                operations.push(operation.with_deterministic(limits.deterministic));
            }
            places.push(shapes[&shape]);
        }
        Ok(Self { operations, places })
    }

    pub fn of_layer(&mut self, layer: usize) -> &mut Attention {
        &mut self.operations[self.places[layer]]
    }
}
