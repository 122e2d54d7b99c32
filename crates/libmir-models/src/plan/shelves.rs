//! Packs layers of different sizes into blocks of one size.

use crate::spec::{DecoderSpec, DeltaShape, KvShape};

/// The width of the shelf of a model that has only states.
const STATE_WIDTH: usize = 1024;

/// Where one layer's keys and values lie, or its state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LayerPlace {
    /// Its group.
    pub group: usize,
    /// Which of the group's blocks of a page is its own. A state takes several, from this one on.
    pub column: usize,
    /// Its shelf in that block.
    pub shelf: usize,
    /// How many heads of its size come before its own on the shelf.
    pub first_head: usize,
    /// The layer that writes there.
    pub owner: usize,
}

/// Each shelf is memory of its own, so a layer's pages stay close together, which spares the device's
/// address translation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Shelves {
    pub count: usize,
    /// It holds the widest layer, in whole heads of every size.
    pub width: usize,
}

impl Shelves {
    /// As few as hold the `layers` of the first group in one block.
    pub fn new(spec: &DecoderSpec, layers: &[usize]) -> Self {
        let all = || spec.layers.iter().filter_map(|layer| layer.mixer.kv());
        let grain = all().map(|attention| attention.head_size).fold(1, least_common_multiple);
        let width = all().map(elements).max().unwrap_or(STATE_WIDTH).next_multiple_of(grain);
        Self { count: pack(spec, layers, width).last().map_or(1, |(shelf, _)| shelf + 1), width }
    }

    /// Sets the places of a group's `layers`, and returns the columns that they fill.
    pub fn place(
        &self,
        spec: &DecoderSpec,
        group: usize,
        layers: &[usize],
        places: &mut [LayerPlace],
    ) -> usize {
        let mut column = 0;
        for (&layer, (shelf, first_head)) in layers.iter().zip(pack(spec, layers, self.width)) {
            column = shelf / self.count;
            places[layer] =
                LayerPlace { group, column, shelf: shelf % self.count, first_head, owner: layer };
        }
        column + 1
    }

    /// The same for states, where a block has `half_bytes` of a shelf's keys, and as many of its values.
    pub fn place_states(
        &self,
        states: impl Iterator<Item = (usize, DeltaShape)>,
        (group, half_bytes): (usize, usize),
        places: &mut [LayerPlace],
    ) -> usize {
        let mut filled = vec![0; self.count];
        for ((layer, shape), shelf) in states.zip((0..self.count).cycle()) {
            places[layer] =
                LayerPlace { group, column: filled[shelf], shelf, first_head: 0, owner: layer };
            filled[shelf] += shape.state_pages(half_bytes);
        }
        filled.into_iter().fold(0, usize::max)
    }
}

/// Each layer's shelf and first head, if they fill shelves of `width` in their order.
fn pack(
    spec: &DecoderSpec,
    layers: &[usize],
    width: usize,
) -> impl Iterator<Item = (usize, usize)> {
    layers.iter().scan((0, 0_usize), move |(shelf, used), &layer| {
        let attention = spec.layers[layer].mixer.kv()?;
        let mut start = used.next_multiple_of(attention.head_size);
        if start + elements(attention) > width {
            (*shelf, start) = (*shelf + 1, 0);
        }
        *used = start + elements(attention);
        Some((*shelf, start / attention.head_size))
    })
}

fn elements(attention: KvShape) -> usize {
    attention.heads * attention.head_size
}

fn least_common_multiple(multiple: usize, size: usize) -> usize {
    (1..size)
        .map(|times| multiple * times)
        .find(|it| it.is_multiple_of(size))
        .unwrap_or(multiple * size)
}
