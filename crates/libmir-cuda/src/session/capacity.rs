//! How much device memory a session takes.

use libmir_runtime::SessionOptions;
use libmir_runtime::backend::Limits;
use libmir_runtime::kv::KvStorageSpec;

use super::CudaImageEncoder;
use super::activations::Activations;
use super::lane::LANES;
use super::routing::Dispatcher;
use crate::{CudaModel, Result};

/// Rows of logits computed at a time when those of a whole prompt are read back.
const PROMPT_LOGIT_ROWS: usize = 128;

/// Left free for graphs, kernel code, small buffers and the driver's rounding of allocations.
const RESERVE_BYTES: usize = 512 << 20;

/// The kernels number a layer's tokens times its heads in 30 bits.
const MAX_HEAD_SLOTS: usize = 1 << 30;

impl CudaModel {
    /// The device memory of one KV page, over all layers and with its token ids. The page count of
    /// `options` plays no part.
    pub fn page_bytes(&self, options: &SessionOptions) -> Result<usize> {
        self.pool_bytes(&self.limits(&options.with_page_count(1))?)
    }

    /// The most pages that a session with these options could have now: those that fit in free
    /// memory beside its scratch and a reserve of 512 MiB. Fails if not even one does.
    pub fn fitting_pages(&self, options: &SessionOptions) -> Result<usize> {
        let page_bytes = self.page_bytes(options)?;
        let total_memory = self.backend().context().device().total_memory;
        let most = (total_memory / page_bytes).clamp(1, MAX_HEAD_SLOTS);
        let limits = self.limits(&options.with_page_count(most))?;
        let other_bytes = self.scratch_bytes(&limits)?.saturating_add(RESERVE_BYTES);
        self.backend().check_room(other_bytes.saturating_add(page_bytes))?;

        let fitting = self.backend().free_bytes()?.saturating_sub(other_bytes) / page_bytes;
        let heads = self.spec().layers.iter().map(|layer| layer.attention.kv_heads);
        Ok(fitting.min(MAX_HEAD_SLOTS / limits.page_size / heads.fold(1, usize::max)))
    }

    pub(super) fn limits(&self, options: &SessionOptions) -> Result<Limits> {
        let spec = self.spec();
        Ok(Limits::new(options, spec.vocabulary, spec.hidden_size, spec.max_context)?)
    }

    /// Each layer's KV pages.
    pub(super) fn storage(&self, limits: &Limits) -> Result<Vec<KvStorageSpec>> {
        let &Limits { page_size, page_count, kv_element, .. } = limits;
        let layers = self.spec().layers.iter().map(|layer| {
            let (heads, size) = (layer.attention.kv_heads, layer.attention.head_size);
            KvStorageSpec::new(page_size, page_count, kv_element, heads, size, size)
        });
        Ok(layers.collect::<Result<_, _>>()?)
    }

    /// Refuses a session that cannot fit, before any of it is allocated.
    pub(super) fn check_room(&self, limits: &Limits) -> Result<()> {
        let needed = self.pool_bytes(limits)?.saturating_add(self.scratch_bytes(limits)?);
        self.backend().check_room(needed)
    }

    pub(super) fn pool_bytes(&self, limits: &Limits) -> Result<usize> {
        let token_ids = limits.page_count * limits.page_size * size_of::<u32>();
        let storage = self.storage(limits)?;
        Ok(storage.iter().map(KvStorageSpec::bytes).fold(token_ids, usize::saturating_add))
    }

    /// Of all this, only the page tables depend on the context's length.
    fn scratch_bytes(&self, limits: &Limits) -> Result<usize> {
        let rows = activation_rows(limits);
        let experts = Dispatcher::spec(self.weights(), rows)?;
        let logit_rows = limits.max_sequences.saturating_add(spare_logit_rows(limits));
        let input_words = longest_table(limits).saturating_add(limits.vocabulary.div_ceil(32));
        let parts = [
            Activations::bytes(&self.weights().layers, limits.hidden_size, rows),
            self.tower().map_or(Ok(0), |tower| CudaImageEncoder::bytes(tower))?,
            experts.map_or(0, |spec| spec.scratch_bytes()),
            logit_rows.saturating_mul(limits.vocabulary * 2),
            limits.max_sequences.saturating_mul(input_words).saturating_mul(LANES * 4),
        ];
        Ok(parts.into_iter().fold(0, usize::saturating_add))
    }
}

/// The most rows of a step. A decode step may be padded past `max_rows`.
pub(super) fn activation_rows(limits: &Limits) -> usize {
    limits.max_rows.max(limits.max_sequences)
}

/// The most pages of one sequence.
pub(super) fn longest_table(limits: &Limits) -> usize {
    limits.max_context.div_ceil(limits.page_size).min(limits.page_count)
}

/// The rows of logits beside the last step's: for adjusted logits, or those of a prompt.
pub(super) fn spare_logit_rows(limits: &Limits) -> usize {
    PROMPT_LOGIT_ROWS.min(limits.max_rows).max(limits.max_sequences)
}
