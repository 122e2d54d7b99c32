//! The sizes of a session's buffers. It allocates by them, and a plan adds them up.

use libmir_models::{AttentionSpec, VisionSpec};
use libmir_runtime::backend::{Limits, MAX_BIAS_PREFIX_TOKENS, MAX_BIASES};
use libmir_runtime::kv::{KvStorageSpec, Retention};
use mircuda::bf16;
use mircuda_ops::{BatchReach, ExpertsSpec, KvLayout, LinearScratch, TokenBias};

use super::layers::{LayerPlan, RoutedPlan};
use crate::error::{Error, Result};

/// Steps take this many sets of inputs and results in turn.
pub(crate) const LANES: usize = 2;
/// Rows of logits computed at a time when those of a whole prompt are wanted.
const PROMPT_LOGIT_ROWS: usize = 128;
pub(crate) const IMAGE_PAGE_SIZE: usize = 128;

/// The widest rows between the kernels of some layers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Widths {
    pub hidden: usize,
    /// The output of a branch's first projection.
    pub projected: usize,
    /// The output of attention, or of an MLP beside experts.
    pub attended: usize,
    /// An input that is normed or put in order before its product.
    pub prepared: usize,
    pub routing: Option<RoutingWidths>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct RoutingWidths {
    pub experts: usize,
    pub selections: usize,
    features: usize,
}

impl Widths {
    pub fn new(layers: &[LayerPlan], hidden: usize) -> Self {
        let branches = || layers.iter().flat_map(LayerPlan::branches);
        let attended = layers.iter().map(|layer| layer.attention.output.input_features);
        let most = |size: fn(&RoutedPlan) -> usize| {
            layers.iter().flat_map(|it| &it.routed).map(size).max()
        };
        let routing = || {
            Some(RoutingWidths {
                experts: most(|routed| routed.down.layout.matrices())?,
                selections: most(|routed| routed.spec.router.selected)?,
                features: most(|routed| routed.down.layout.input_features())?.max(hidden),
            })
        };
        Self {
            hidden,
            projected: branches().map(|branch| branch.input.output_features).fold(0, usize::max),
            attended: attended.fold(hidden, usize::max),
            prepared: branches().map(|it| it.output.scratch_features()).fold(hidden, usize::max),
            routing: routing(),
        }
    }

    /// The residual stream, its normed copy, a branch on its way to a norm, and the two named above.
    pub fn buffers(&self) -> [usize; 5] {
        [self.hidden, self.hidden, self.hidden, self.projected, self.attended]
    }

    /// All that steps of `rows` need between their kernels.
    pub fn bytes(&self, rows: usize) -> Result<usize> {
        let experts = self.routing.map(|routing| routing.spec(rows)).transpose()?;
        Ok(total([
            rows.saturating_mul(self.buffers().iter().sum::<usize>() * size_of::<bf16>()),
            LinearScratch::bytes(rows, self.prepared),
            experts.map_or(0, |spec| spec.scratch_bytes()),
        ]))
    }
}

impl RoutingWidths {
    pub fn spec(&self, rows: usize) -> Result<ExpertsSpec> {
        Ok(ExpertsSpec::new(rows, self.selections, self.experts, self.features)?)
    }
}

/// The buffers that encode one image.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TowerSizes {
    pub widths: Widths,
    /// The most patches, the most pixel values, and the most pooled values.
    pub rows: usize,
    pub pixels: usize,
    pub pooled: usize,
    pub cache: KvLayout,
    pub query_heads: usize,
}

impl TowerSizes {
    pub fn new(spec: &VisionSpec, layers: &[LayerPlan]) -> Result<Self> {
        let first =
            spec.attention().next().ok_or_else(|| Error::unsupported("a tower without attention"));
        let &AttentionSpec { query_heads, kv_heads, head_size, .. } = first?;
        let rows = spec.max_tokens * spec.pool_size.pow(2);
        let pages = rows.div_ceil(IMAGE_PAGE_SIZE);
        Ok(Self {
            widths: Widths::new(layers, spec.hidden_size),
            rows,
            pixels: rows * spec.patch_projection.weight.columns,
            pooled: spec.max_tokens * spec.hidden_size,
            cache: KvLayout::new(IMAGE_PAGE_SIZE, pages, kv_heads, head_size, head_size)?,
            query_heads,
        })
    }

    pub fn bytes(&self) -> Result<usize> {
        Ok(total([
            self.widths.bytes(self.rows)?,
            self.cache.page_bytes() * self.rows.div_ceil(IMAGE_PAGE_SIZE),
            self.pixels * (1 + size_of::<bf16>()),
            self.pooled * size_of::<bf16>(),
        ]))
    }
}

/// The geometry of `count` of a layer's pages.
pub(crate) fn kv_storage(
    limits: &Limits,
    layer: &AttentionSpec,
    count: usize,
) -> Result<KvStorageSpec> {
    let (heads, size) = (layer.kv_heads, layer.head_size);
    Ok(KvStorageSpec::new(limits.page_size, count, limits.kv_element, heads, size, size)?)
}

/// The most rows of a step. A decode step may be padded past `max_rows`.
pub(crate) fn activation_rows(limits: &Limits) -> usize {
    limits.max_rows.max(limits.max_sequences)
}

/// The rows of logits beside the last step's: for adjusted logits, or those of a prompt.
pub(crate) fn spare_logit_rows(limits: &Limits) -> usize {
    PROMPT_LOGIT_ROWS.min(limits.max_rows).max(limits.max_sequences)
}

/// The page size, the most sequences and the most pages of each, for the batch of any group.
pub(crate) fn batch_sizes(limits: &Limits) -> [usize; 3] {
    let pages = limits.max_context.div_ceil(limits.page_size).min(limits.block_count());
    [limits.page_size, limits.max_sequences, pages]
}

/// What the batch of each group lists.
pub(crate) fn batch_reaches(limits: &Limits) -> impl Iterator<Item = BatchReach> {
    limits.groups.iter().map(|group| {
        let reach = BatchReach::default().with_columns(group.width);
        match group.retention {
            Retention::Window(window) => reach.with_window(window, limits.max_rows),
            Retention::State => BatchReach::of_states(group.width),
            _ => reach,
        }
    })
}

/// The logits of a session, and its steps' inputs. Only the page tables follow the context's length.
pub(super) fn step_bytes(limits: &Limits) -> usize {
    let [page_size, sequences, pages] = batch_sizes(limits);
    let tables = batch_reaches(limits).map(|reach| reach.bytes(page_size, sequences, pages));
    let words = limits.vocabulary.div_ceil(32) + MAX_BIAS_PREFIX_TOKENS;
    let adjustments = words * size_of::<u32>() + MAX_BIASES * size_of::<TokenBias>();
    let lane = total(tables.chain([sequences.saturating_mul(adjustments)]));
    let logit_rows = sequences.saturating_add(spare_logit_rows(limits));
    total([
        lane.saturating_mul(LANES),
        logit_rows.saturating_mul(limits.vocabulary * size_of::<bf16>()),
    ])
}

pub(super) fn total(parts: impl IntoIterator<Item = usize>) -> usize {
    parts.into_iter().fold(0, usize::saturating_add)
}
