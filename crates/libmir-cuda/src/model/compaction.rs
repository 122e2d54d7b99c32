//! Decides which BF16 weights are packed into 12 bits, and keeps count of them.

use std::collections::HashMap;

use mircuda::KernelPath;
use mircuda_ops::Weight;

use crate::backend::CudaBackend;
use crate::error::Result;
use crate::plan::WeightPlan;

/// A smaller weight's product is all latency, which unpacking only adds to.
const MIN_BYTES: usize = 4 << 20;

/// By default it packs nothing.
#[derive(Debug, Default)]
pub(super) struct Compaction {
    /// The planned memory of the weights still to come. A weight is packed only if its second form fits in that
    /// and in what has been saved, so loading never takes more than the plan.
    room: usize,
    pub saved_bytes: usize,
    has_tried: bool,
    /// The gaps that freed forms leave between the weights. The pool cannot give them back, and they are too
    /// small for KV pages.
    pub stranded_bytes: usize,
    /// The bytes for each value of the matrices that were packed, by their names.
    pub shares: HashMap<String, f64>,
}

impl Compaction {
    /// For weights that were planned to take so many `bytes`. On the portable path it would slow prefill by a
    /// twentieth, so that packs nothing.
    pub fn new(backend: &CudaBackend, bytes: usize) -> Self {
        let is_on = backend.context().kernel_path() == KernelPath::Tuned;
        Self { room: if is_on { bytes } else { 0 }, ..Self::default() }
    }

    /// Notes that a weight has been loaded.
    pub fn count(&mut self, plan: &WeightPlan) {
        self.room = self.room.saturating_sub(plan.layout.bytes());
    }

    pub fn apply(
        &mut self,
        backend: &CudaBackend,
        plan: &WeightPlan,
        weight: Weight,
    ) -> Result<Weight> {
        let plain_bytes = plan.layout.bytes();
        let fits =
            plan.layout.compacted().is_some_and(|it| it.bytes() <= self.room + self.saved_bytes);
        if !fits || plain_bytes < MIN_BYTES {
            return Ok(weight);
        }
        self.has_tried = true;
        let weight = weight.compacted(backend.compiler(), backend.pool(), backend.stream())?;
        if weight.layout().is_compact() {
            let bytes = weight.layout().bytes();
            let share = 2.0 * bytes as f64 / plain_bytes as f64;
            self.shares.extend(plan.parts.iter().map(|it| (it.source.matrix.name().into(), share)));
            self.saved_bytes += plain_bytes.saturating_sub(bytes);
        }
        Ok(weight)
    }

    /// Gives the memory of the freed forms back to the device, as far as that can be done.
    pub fn finish(mut self, backend: &CudaBackend) -> Result<Self> {
        if self.has_tried {
            let pool = backend.pool();
            pool.trim_to(0)?;
            self.stranded_bytes = pool.reserved_bytes()?.saturating_sub(pool.used_bytes());
        }
        Ok(self)
    }
}
