//! What a session of a model takes, on any back end.

mod bounds;
mod groups;
mod needs;
mod shelves;

use std::borrow::Cow;

use libmir_runtime::backend::{Limits, MAX_DRAFTS};
use libmir_runtime::kv::{CacheGroups, KvStorageSpec, Retention};
use libmir_runtime::{Error, SessionOptions};

pub use self::bounds::KvBounds;
use self::groups::frugal_groups;
pub use self::needs::DrafterNeeds;
pub use self::shelves::LayerPlace;
use self::shelves::Shelves;
use crate::checkpoint::Checkpoint;
use crate::spec::{DecoderSpec, Mixer};

/// A session's limits, and where its layers keep their keys and values. Making one needs no device.
///
/// The pool is a row of equal *shelves*, and a block is one place on every shelf. The layers of a
/// column of a [group](CacheGroups) divide a block's shelves among them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SessionPlan {
    limits: Limits,
    shelves: Shelves,
    places: Vec<LayerPlace>,
    carried_width: Option<usize>,
    block_bytes: usize,
}

impl Checkpoint {
    /// The plan of a session with these options. The layers of any drafter follow the model's.
    pub fn plan(&self, options: &SessionOptions) -> Result<SessionPlan, Error> {
        let drafter = self.drafter().map(Self::spec);
        let needs = drafter.map(|it| DrafterNeeds::of(it, self.spec()));
        let vocabulary = self.tokenizer_vocabulary();
        let plan = SessionPlan::new((self.spec(), drafter), needs, vocabulary, options)?;
        Ok(plan.with_adapters(self.adapters().len()))
    }
}

/// The decoder with any drafter's layers after its own.
fn with_drafter<'a>(spec: &'a DecoderSpec, drafter: Option<&DecoderSpec>) -> Cow<'a, DecoderSpec> {
    let reads_target = drafter.and_then(DecoderSpec::chain).is_some_and(|it| it.reads_target);
    let (first, mut all) = (if reads_target { 0 } else { spec.layers.len() }, Cow::Borrowed(spec));
    for mut layer in drafter.into_iter().flat_map(|it| it.layers.iter().cloned()) {
        if let Mixer::Attention(attention) = &mut layer.mixer {
            attention.shares = attention.shares.map(|lender| first + lender);
        }
        all.to_mut().layers.push(layer);
    }
    all
}

impl SessionPlan {
    /// Checks `options` against a decoder and the layers of any drafter. Without a drafter's `needs`, the session
    /// looks up. Its tokenizer may have a smaller `vocabulary`.
    pub fn new(
        (spec, drafter): (&DecoderSpec, Option<&DecoderSpec>),
        needs: Option<DrafterNeeds>,
        vocabulary: Option<usize>,
        options: &SessionOptions,
    ) -> Result<Self, Error> {
        let spec = &*with_drafter(spec, drafter);
        if spec.drafting().is_some() {
            let (value, expected) = ("a drafter".into(), "one that runs alone");
            return Err(Error::InvalidSetting { name: "the model", value, expected });
        }
        let mut options = *options;
        options.sampled_vocabulary = options.sampled_vocabulary.or(vocabulary);
        let mut limits =
            Limits::new(&options, spec.vocabulary, spec.hidden_size, spec.max_context)?;
        limits.has_head = !spec.lacks_head;
        limits = limits.with_max_drafts(MAX_DRAFTS);
        limits = needs.map_or(limits.with_lookup(), |it| limits.with_max_own_drafts(it.max_drafts));

        let members = frugal_groups(spec);
        let shelves = Shelves::new(spec, &members[0].1);
        let (mut groups, mut places) =
            (CacheGroups::new(), vec![LayerPlace::default(); spec.layers.len()]);
        for (group, (retention, layers)) in members.iter().enumerate() {
            let columns = shelves.place(spec, group, layers, &mut places);
            if group > 0 {
                groups = groups.with(*retention, columns)?;
            }
        }
        for (index, layer) in spec.layers.iter().enumerate() {
            places[index] = places[layer.mixer.kv().and_then(|it| it.shares).unwrap_or(index)];
        }
        let states = spec.layers.iter().enumerate();
        let states = states.filter_map(|(index, layer)| Some((index, layer.delta()?.shape)));
        let half_bytes = limits.page_size * shelves.width * limits.kv_element.bytes();
        if let columns @ 1.. = shelves.place_states(states, (groups.len(), half_bytes), &mut places)
        {
            groups = groups.with(Retention::State, columns)?;
            // Each sequence that the pool is meant for has its states, and a snapshot of them.
            let pages = (2 * columns).div_ceil(groups.page_blocks());
            let added =
                options.capacity().map_or(0, |(sequences, _)| sequences.saturating_mul(pages));
            limits.page_count = limits.page_count.saturating_add(added);
        }

        let Limits { page_size, page_count, kv_element, .. } = limits;
        let Shelves { count, width } = shelves;
        let block = KvStorageSpec::new(page_size, 1, kv_element, count, width, width)?;
        let carried_width = needs.and_then(|it| it.carried_width);
        let carried_bytes = carried_width.unwrap_or(0) * size_of::<u16>();
        let block_bytes = block.bytes() + page_size * size_of::<u32>() + carried_bytes;
        let limits = limits.with_groups(groups)?;
        block_bytes
            .checked_mul(limits.block_count())
            .ok_or(Error::StorageTooLarge { page_size, page_count })?;
        Ok(Self { limits, shelves, places, carried_width, block_bytes })
    }

    /// The same for a model with so many adapters.
    #[must_use]
    pub fn with_adapters(mut self, adapters: usize) -> Self {
        self.limits.adapters = adapters;
        self
    }

    /// What the session can run.
    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    /// Where each layer's keys and values lie. A layer that shares another's has that one's place.
    pub fn places(&self) -> &[LayerPlace] {
        &self.places
    }

    /// The number of shelves.
    pub fn shelves(&self) -> usize {
        self.shelves.count
    }

    /// The elements that a shelf holds of a token's keys, and again of its values.
    pub fn shelf_width(&self) -> usize {
        self.shelves.width
    }

    /// The elements that its drafter [keeps with each block](DrafterNeeds::carried_width), if any.
    pub fn carried_width(&self) -> Option<usize> {
        self.carried_width
    }

    /// The memory of a block, with its tokens' ids and those elements.
    pub fn block_bytes(&self) -> usize {
        self.block_bytes
    }

    /// The memory of a whole page.
    pub fn page_bytes(&self) -> usize {
        self.block_bytes * self.limits.groups.page_blocks()
    }

    /// The memory of the KV pool.
    pub fn pool_bytes(&self) -> usize {
        self.block_bytes * self.limits.block_count()
    }

    /// The pages that one sequence's states take, and so a snapshot of them. Most models have none.
    pub fn state_pages(&self) -> usize {
        let groups = &self.limits.groups;
        let states = groups.iter().filter(|group| group.retention == Retention::State);
        states.map(|group| group.width).sum::<usize>().div_ceil(groups.page_blocks())
    }

    /// The memory that the engine holds for a sequence of `tokens` while it decodes. It can run the
    /// sequence in no more than that.
    pub fn sequence_bytes(&self, tokens: usize) -> usize {
        let blocks = self.limits.groups.peak_blocks(tokens, 1, self.limits.page_size);
        blocks.saturating_mul(self.block_bytes)
    }
}
