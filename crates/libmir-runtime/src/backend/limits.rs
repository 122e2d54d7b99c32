use super::options::SessionOptions;
use crate::error::{Result, check_positive};
use crate::kv::{CacheGroups, KvElement, check_pages};

/// The most drafts that any executor verifies for a sequence in a step.
pub const MAX_DRAFTS: usize = 15;

/// What a session can run: its options, narrowed by its model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// Token ids that the model has, and the length of a row of logits.
    pub vocabulary: usize,
    /// Ids from here on are never sampled. At most `vocabulary`.
    pub sampled_vocabulary: usize,
    /// Whether its logits mean anything. An embedding model may give hidden states alone.
    pub has_head: bool,
    /// The length of a row of hidden states.
    pub hidden_size: usize,
    /// The longest sequence.
    pub max_context: usize,
    /// Tokens in a KV page.
    pub page_size: usize,
    /// Whole pages in the KV pool.
    pub page_count: usize,
    /// What its layers remember.
    pub groups: CacheGroups,
    /// The most sequences in a step.
    pub max_sequences: usize,
    /// The most new tokens in a step.
    pub max_rows: usize,
    /// The most that an engine puts in one, unless a span needs more.
    pub chunk_rows: usize,
    /// The most [drafts](super::SequenceStep::drafts) of a sequence in a step.
    pub max_drafts: usize,
    /// The most that its [own drafter](super::SequenceStep::own_drafts) makes, if it has one.
    pub max_own_drafts: usize,
    /// Whether that drafter is [lookup](crate::Lookup::fill), and so worth asking only where the text repeats.
    pub looks_up: bool,
    /// The most of all sequences together.
    pub max_step_drafts: usize,
    /// Whether a step may have [late masks](super::Step::has_late_masks).
    pub takes_late_masks: bool,
    /// The number type of stored keys and values.
    pub kv_element: KvElement,
    /// Whether a sequence's logits are the same to the bit however it is batched and chunked.
    pub deterministic: bool,
    /// How many [adapters](super::SequenceStep::adapter) its model has.
    pub adapters: usize,
}

impl Limits {
    /// Checks `options`, and narrows them to a model of these sizes, whose layers keep all tokens. It
    /// takes no drafts and no late masks.
    pub fn new(
        options: &SessionOptions,
        vocabulary: usize,
        hidden_size: usize,
        model_context: usize,
    ) -> Result<Self> {
        options.check()?;
        check_positive("the vocabulary", vocabulary)?;
        check_positive("the hidden size", hidden_size)?;
        check_positive("the model's context", model_context)?;
        Ok(Self {
            vocabulary,
            sampled_vocabulary: options.sampled_vocabulary.unwrap_or(vocabulary).min(vocabulary),
            has_head: true,
            hidden_size,
            max_context: options.max_context.min(model_context),
            page_size: options.page_size,
            page_count: options.page_count,
            groups: CacheGroups::new(),
            max_drafts: 0,
            max_own_drafts: 0,
            looks_up: false,
            max_step_drafts: (options.max_step_drafts.min(options.max_rows - 1))
                .min(options.max_sequences.saturating_mul(MAX_DRAFTS)),
            takes_late_masks: false,
            max_sequences: options.max_sequences,
            max_rows: options.max_rows,
            chunk_rows: options.chunk_rows.unwrap_or(usize::MAX).min(options.max_rows),
            kv_element: options.kv_element,
            deterministic: options.deterministic,
            adapters: 0,
        })
    }

    /// Sets [`groups`](Self::groups). Refuses more blocks than can be numbered.
    pub fn with_groups(self, groups: CacheGroups) -> Result<Self> {
        check_pages(self.page_size, self.page_count.saturating_mul(groups.page_blocks()))?;
        Ok(Self { groups, ..self })
    }

    /// Sets [`max_drafts`](Self::max_drafts), to at most [`MAX_DRAFTS`] and its `max_step_drafts`.
    #[must_use]
    pub fn with_max_drafts(self, max_drafts: usize) -> Self {
        Self { max_drafts: max_drafts.min(MAX_DRAFTS).min(self.max_step_drafts), ..self }
    }

    /// Gives it a drafter: sets [`max_own_drafts`](Self::max_own_drafts), to at most its `max_drafts`.
    #[must_use]
    pub fn with_max_own_drafts(self, most: usize) -> Self {
        Self { max_own_drafts: most.min(self.max_drafts), looks_up: false, ..self }
    }

    /// The same for a drafter that [looks up](Self::looks_up).
    #[must_use]
    pub fn with_lookup(self) -> Self {
        Self { max_own_drafts: self.max_drafts, looks_up: true, ..self }
    }

    /// Sets [`takes_late_masks`](Self::takes_late_masks).
    #[must_use]
    pub fn with_late_masks(self) -> Self {
        Self { takes_late_masks: true, ..self }
    }
}
