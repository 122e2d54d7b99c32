//! The KV pool, whose blocks take memory only as they are written.

use std::collections::HashMap;
use std::sync::Arc;

use libmir_models::LayerPlace;
use libmir_runtime::backend::{Limits, NO_TOKEN, SequenceStep};
use libmir_runtime::kv::{BlockTable, PageCopy};

/// Where a token sits in its sequence.
#[derive(Clone, Copy)]
pub(crate) struct Place<'a> {
    /// The sequence's index in its step.
    pub(crate) sequence: usize,
    pub(crate) table: &'a BlockTable,
    pub(crate) position: usize,
    /// Where it lies for a RoPE with axes.
    pub(crate) coordinates: [usize; 3],
    /// The first position that has keys.
    pub(crate) start: usize,
    /// The end of its two-way span, or else its next position.
    pub(crate) end: usize,
    /// Whether states may have to go back to before it.
    pub(crate) is_draft: bool,
}

impl<'a> Place<'a> {
    /// Those of all rows of the sequence at `index` in a checked step.
    pub(crate) fn all(index: usize, sequence: &SequenceStep<'a>) -> Vec<Self> {
        let (table, first) = (sequence.table, sequence.first_position());
        let rows = (first..).zip(sequence.coordinates()).zip(sequence.ends());
        let places = rows.map(|((position, coordinates), end)| {
            let is_draft = position >= first + sequence.input.rows();
            Self { sequence: index, table, position, coordinates, start: 0, end, is_draft }
        });
        places.collect()
    }
}

pub(crate) struct Pool {
    limits: Limits,
    blocks: HashMap<u32, Block>,
    earlier_states: Vec<EarlierState>,
}

/// A state as it was before a draft.
struct EarlierState {
    sequence: usize,
    position: usize,
    block: u32,
    shelf: usize,
    state: Vec<f32>,
}

/// Layers of all groups use the same places, as on a GPU, so a block that is handed out twice shows.
#[derive(Clone, Default)]
struct Block {
    /// By offset.
    ids: HashMap<usize, u32>,
    /// A token's keys and then its values, by shelf, first head and offset.
    slots: HashMap<[usize; 3], Arc<[f32]>>,
    /// By shelf. A state lies whole in the first of its blocks.
    states: HashMap<usize, Vec<f32>>,
    /// What a drafter keeps of the block's latest token.
    feature: Vec<f32>,
}

impl Pool {
    pub(crate) fn new(limits: Limits) -> Self {
        Self { limits, blocks: HashMap::new(), earlier_states: Vec::new() }
    }

    pub(crate) fn set_id(&mut self, Place { table, position, .. }: Place, token: u32) {
        let size = self.limits.page_size;
        self.blocks
            .entry(table.pages()[position / size])
            .or_default()
            .ids
            .insert(position % size, token);
    }

    /// The first `length` tokens of a table.
    pub(crate) fn ids(&self, table: &BlockTable, length: usize) -> Vec<u32> {
        let size = self.limits.page_size;
        let id = |at: usize| self.blocks.get(&table.pages()[at / size])?.ids.get(&(at % size));
        (0..length).map(|position| id(position).copied().unwrap_or(NO_TOKEN)).collect()
    }

    pub(crate) fn set_slot(&mut self, layer: LayerPlace, place: Place, slot: Vec<f32>) {
        let (block, key) = self.locator(layer, place)(place.position);
        self.blocks.entry(block).or_default().slots.insert(key, slot.into());
    }

    /// Finds what a layer has stored at the positions that the row at `place` sees.
    pub(crate) fn slots<'a>(
        &'a self,
        layer: LayerPlace,
        place: Place<'a>,
    ) -> impl Fn(usize) -> Option<&'a [f32]> {
        let locate = self.locator(layer, place);
        move |position| {
            let (block, key) = locate(position);
            Some(self.blocks.get(&block)?.slots.get(&key)?)
        }
    }

    /// What a layer has made of the tokens before `place`, if there are any.
    pub(crate) fn state(&self, layer: LayerPlace, place: Place) -> Option<Vec<f32>> {
        let block =
            self.blocks.get(&self.state_block(layer, place)).filter(|_| place.position > 0)?;
        block.states.get(&layer.shelf).cloned()
    }

    pub(crate) fn set_state(&mut self, layer: LayerPlace, place: Place, state: Vec<f32>) {
        self.blocks
            .entry(self.state_block(layer, place))
            .or_default()
            .states
            .insert(layer.shelf, state);
    }

    /// Keeps the `state` that the draft at `place` is about to change.
    pub(crate) fn keep_state(&mut self, layer: LayerPlace, place: Place, state: Vec<f32>) {
        let (Place { sequence, position, .. }, block) = (place, self.state_block(layer, place));
        self.earlier_states.push(EarlierState {
            sequence,
            position,
            block,
            shelf: layer.shelf,
            state,
        });
    }

    /// Takes each sequence's states back to the `length` that it keeps.
    pub(crate) fn take_back(&mut self, length: impl Fn(usize) -> usize) {
        for EarlierState { sequence, position, block, shelf, state } in
            self.earlier_states.drain(..)
        {
            if position == length(sequence) {
                self.blocks.entry(block).or_default().states.insert(shelf, state);
            }
        }
    }

    /// The feature of the token before `place`. A fork from a source that has gone on within the page gets
    /// a later token's, which only makes for worse drafts.
    pub(crate) fn feature_before(&self, Place { table, position, .. }: Place) -> &[f32] {
        let page = position.checked_sub(1).map(|last| table.pages()[last / self.limits.page_size]);
        page.and_then(|page| self.blocks.get(&page)).map_or(&[], |block| &block.feature)
    }

    pub(crate) fn set_feature(&mut self, Place { table, position, .. }: Place, feature: &[f32]) {
        let page = table.pages()[position / self.limits.page_size];
        self.blocks.entry(page).or_default().feature = feature.into();
    }

    pub(crate) fn copy(&mut self, PageCopy { from, to }: PageCopy) {
        self.blocks.insert(to, self.blocks.get(&from).cloned().unwrap_or_default());
    }

    fn state_block(&self, layer: LayerPlace, place: Place) -> u32 {
        self.limits.blocks(place.table, layer.group, place.position)[layer.column]
    }

    fn locator<'a>(
        &self,
        LayerPlace { group, column, shelf, first_head, .. }: LayerPlace,
        place: Place<'a>,
    ) -> impl Fn(usize) -> (u32, [usize; 3]) + use<'a> {
        let (size, kept) = (self.limits.page_size, self.limits.groups[group]);
        let first = kept.retention.first_page(place.position, size);
        let blocks = self.limits.blocks(place.table, group, place.position);
        move |position| {
            (
                blocks[(position / size - first) * kept.width + column],
                [shelf, first_head, position % size],
            )
        }
    }
}
