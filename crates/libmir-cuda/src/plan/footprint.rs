//! How much device memory a model and its sessions take.

use libmir_models::{DecoderSpec, SessionPlan};
use libmir_runtime::SessionOptions;
use libmir_runtime::backend::Limits;
use libmir_runtime::kv::KvStorageSpec;

use super::sizes::{TowerSizes, Widths, activation_rows, step_bytes, total};
use crate::error::Result;
use crate::prepared::kv_layout;

/// Left free for graphs, kernel code, small buffers and the driver's rounding of allocations.
const RESERVE_BYTES: usize = 512 << 20;

/// The kernels number the tokens times the heads of a shelf in 30 bits.
const MAX_HEAD_SLOTS: usize = 1 << 30;

/// What a model keeps of its plan, to size its sessions.
#[derive(Clone, Debug)]
pub(crate) struct Footprint {
    pub spec: DecoderSpec,
    /// That of its tokenizer.
    pub vocabulary: Option<usize>,
    pub weight_bytes: usize,
    pub widths: Widths,
    pub tower: Option<TowerSizes>,
}

impl Footprint {
    /// Refuses options that the kernels cannot follow.
    pub fn session(&self, options: &SessionOptions) -> Result<SessionPlan> {
        let plan = SessionPlan::new(&self.spec, self.vocabulary, options)?;
        for layer in 0..self.spec.layers.len() {
            kv_layout(self.storage(plan.limits(), layer, plan.limits().block_count())?)?;
        }
        Ok(plan)
    }

    /// The geometry of `count` of a layer's pages.
    pub fn storage(&self, limits: &Limits, layer: usize, count: usize) -> Result<KvStorageSpec> {
        let attention = &self.spec.layers[layer].attention;
        let (heads, size) = (attention.kv_heads, attention.head_size);
        Ok(KvStorageSpec::new(limits.page_size, count, limits.kv_element, heads, size, size)?)
    }

    pub fn scratch_bytes(&self, limits: &Limits) -> Result<usize> {
        let tower = self.tower.as_ref().map_or(Ok(0), TowerSizes::bytes)?;
        Ok(total([self.widths.bytes(activation_rows(limits))?, tower, step_bytes(limits)]))
    }

    /// The most pages that fit in `free` bytes beside the scratch and the reserve.
    pub fn fitting_pages(&self, options: &SessionOptions, free: usize) -> Result<usize> {
        let one = self.session(&options.with_page_count(1))?;
        let Limits { page_size, groups, .. } = *one.limits();
        let narrowest = self.spec.layers.iter().map(|layer| layer.attention.head_size).min();
        let page_slots =
            page_size * groups.page_blocks() * (one.shelf_width() / narrowest.unwrap_or(1));
        let most = (free / one.page_bytes()).min(MAX_HEAD_SLOTS / page_slots).max(1);

        let largest = self.session(&options.with_page_count(most))?;
        let others = total([self.scratch_bytes(largest.limits())?, RESERVE_BYTES]);
        match free.saturating_sub(others) / one.page_bytes() {
            0 => {
                Err(mircuda::Error::OutOfMemory { needed: total([others, one.page_bytes()]), free }
                    .into())
            }
            pages => Ok(pages.min(most)),
        }
    }
}
