//! How much device memory a model and its sessions take.

use libmir_models::{AttentionSpec, DecoderSpec, LayerSpec, SessionPlan};
use libmir_runtime::SessionOptions;
use libmir_runtime::backend::Limits;

use super::sizes::{TowerSizes, Widths, activation_rows, kv_storage, step_bytes, total};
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
        for attention in self.attention() {
            kv_layout(kv_storage(plan.limits(), attention, plan.limits().block_count())?)?;
        }
        Ok(plan)
    }

    fn attention(&self) -> impl Iterator<Item = &AttentionSpec> {
        self.spec.layers.iter().filter_map(LayerSpec::attention)
    }

    pub fn scratch_bytes(&self, limits: &Limits) -> Result<usize> {
        let tower = self.tower.as_ref().map_or(Ok(0), TowerSizes::bytes)?;
        Ok(total([self.widths.bytes(activation_rows(limits))?, tower, step_bytes(limits)]))
    }

    /// The most pages that fit in `free` bytes beside the scratch and the reserve.
    pub fn fitting_pages(&self, options: &SessionOptions, free: usize) -> Result<usize> {
        let one = self.session(&options.with_page_count(1))?;
        let Limits { page_size, groups, .. } = *one.limits();
        let narrowest = self.attention().map(|attention| attention.head_size).min();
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
