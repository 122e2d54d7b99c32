//! How much device memory a model and its sessions take.

use std::collections::HashSet;
use std::sync::Arc;

use libmir_models::{DecoderSpec, DrafterNeeds, KvShape, LayerSpec, SessionPlan};
use libmir_runtime::SessionOptions;
use libmir_runtime::backend::Limits;
use mircuda::bf16;
use mircuda_ops::{DeltaRule, LatentAttention};

use super::sizes::{
    DraftingWidths, Widths, activation_rows, choice_rows, kept_rows, kv_storage, step_bytes, total,
};
use super::split::{Split, exchange_elements};
use super::tower::TowerSizes;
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
    /// Present if it is a rank's part, or the drafter of one.
    pub split: Option<Split>,
    /// That of its tokenizer.
    pub vocabulary: Option<usize>,
    pub weight_bytes: usize,
    pub adapters: usize,
    pub widths: Widths,
    pub tower: Option<TowerSizes>,
    pub drafter: Option<Arc<Self>>,
    /// Those of that drafter, or of one from elsewhere. Without any, its sessions look up.
    pub needs: Option<DrafterNeeds>,
}

impl Footprint {
    /// Refuses options that the kernels cannot follow.
    pub fn session(&self, options: &SessionOptions) -> Result<SessionPlan> {
        let plan =
            SessionPlan::new((&self.spec, self.drafter()), self.needs, self.vocabulary, options)?;
        for shape in self.kv() {
            kv_layout(kv_storage(plan.limits(), shape, plan.limits().block_count())?)?;
        }
        Ok(plan.with_adapters(self.adapters))
    }

    pub fn drafter(&self) -> Option<&DecoderSpec> {
        self.drafter.as_ref().map(|drafter| &drafter.spec)
    }

    /// The length of a row of its logits, over all ranks.
    pub fn logit_width(&self) -> usize {
        self.split.as_ref().filter(|it| it.has_head).map_or(self.spec.head.rows, |it| it.vocabulary)
    }

    /// Its own, and then any drafter's.
    pub fn cached_layers(&self) -> impl Iterator<Item = &LayerSpec> {
        self.spec.layers.iter().chain(self.drafter().into_iter().flat_map(|it| &it.layers))
    }

    fn kv(&self) -> impl Iterator<Item = KvShape> {
        self.cached_layers().filter_map(|layer| layer.mixer.kv())
    }

    /// The last layer that remembers anything of its own. After its mixer, a prompt needs only its last row.
    pub fn last_writer(&self) -> usize {
        let writes = |layer: &LayerSpec| layer.mixer.kv().is_none_or(|kv| kv.shares.is_none());
        self.spec.layers.iter().rposition(writes).unwrap_or(0)
    }

    /// Whether layers attend after that, and so need batches of the tails alone.
    pub fn attends_narrowed(&self) -> bool {
        self.last_writer() + 1 < self.spec.layers.len()
    }

    /// Whether any step needs such batches.
    pub fn has_tail_batches(&self) -> bool {
        self.attends_narrowed() || self.needs.is_some()
    }

    /// Whether a drafter needs all rows after that too.
    pub fn is_tapped_late(&self) -> bool {
        self.needs.and_then(|it| it.last_tap).is_some_and(|last| last > self.last_writer())
    }

    /// If its drafter guesses in one pass, what stands for a draft.
    pub fn mask_token(&self) -> Option<u32> {
        self.needs.unwrap_or(DrafterNeeds::LOOKUP).mask_token
    }

    /// Whether its rows turn by their coordinates.
    pub fn has_axes(&self) -> bool {
        self.spec
            .layers
            .iter()
            .filter_map(|layer| layer.mixer.rope())
            .any(|rope| rope.sections.is_some())
    }

    pub fn scratch_bytes(&self, limits: &Limits) -> Result<usize> {
        let drafter = self.drafter.as_ref().map(|drafter| {
            let widths = DraftingWidths::new(&drafter.spec, limits.hidden_size);
            Result::<_>::Ok(total([drafter.decoder_bytes(limits)?, widths.bytes(limits)]))
        });
        let exchanged = self.spec.part().map(|part| exchange_elements(limits, part.ranks));
        Ok(total([
            total(exchanged.into_iter().flatten()).saturating_mul(size_of::<bf16>()),
            self.decoder_bytes(limits)?,
            drafter.unwrap_or(Ok(0))?,
            self.tower.as_ref().map_or(Ok(0), TowerSizes::bytes)?,
            step_bytes(limits, 1 + usize::from(self.has_tail_batches())),
        ]))
    }

    fn decoder_bytes(&self, limits: &Limits) -> Result<usize> {
        let rows = activation_rows(limits);
        let latents: HashSet<_> =
            self.spec.layers.iter().filter_map(|it| Some(it.latent()?.shape)).collect();
        let own_inputs = self.spec.layer_inputs.as_ref().map_or(0, |inputs| inputs.table.columns);
        let deltas = self.spec.layers.iter().filter_map(LayerSpec::delta);
        let elements = [
            rows.saturating_mul(2 * own_inputs),
            choice_rows(limits).saturating_mul(self.logit_width()),
            kept_rows(limits)
                .saturating_mul(deltas.map(|it| DeltaRule::kept_width(it.shape)).sum()),
        ];
        Ok(total([
            self.widths.bytes(rows)?,
            total(latents.into_iter().map(|shape| LatentAttention::scratch_bytes(shape, rows))),
            total(elements).saturating_mul(size_of::<bf16>()),
        ]))
    }

    /// The most pages that fit in `free` bytes beside the scratch and the reserve.
    pub fn fitting_pages(&self, options: &SessionOptions, free: usize) -> Result<usize> {
        let one = self.session(&options.with_page_count(1))?;
        let Limits { page_size, groups, .. } = *one.limits();
        let narrowest = self.kv().map(|shape| shape.head_size).min();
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
