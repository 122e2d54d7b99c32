//! One layer's paged KV cache, and attention over it.

use libmir_models::AttentionSpec;
use libmir_runtime::{backend::Limits, kv::KvElement};
use rayon::prelude::*;

use crate::{
    math::{add_scaled, dot, round_to_e4m3, softmax, walsh_hadamard},
    slots::{Place, Slots},
};

/// Keys and values in f32. They are rounded only for FP8, and read as zeros until they are written.
pub(crate) struct KvCache {
    element: KvElement,
    /// A token's keys, and then its values.
    slots: Slots<Vec<f32>>,
}

impl KvCache {
    pub(crate) fn new(limits: &Limits) -> Self {
        Self { element: limits.kv_element, slots: Slots::new(limits.page_size) }
    }

    /// Stores one row of `keys` and of `values` at each place. Their heads have `size` elements.
    pub(crate) fn write(&mut self, places: &[Place], keys: &[f32], values: &[f32], size: usize) {
        let width = keys.len() / places.len();
        let rows = keys.chunks(width).zip(values.chunks(width));
        for (&place, (key, value)) in places.iter().zip(rows) {
            let mut slot = [key, value].concat();
            if self.element == KvElement::Fp8 {
                // As on the GPU, keys are rounded while their large elements are spread out.
                let spread_keys = |slot: &mut [f32]| {
                    if size >= 64 && size.is_power_of_two() {
                        slot[..width].chunks_mut(size).for_each(walsh_hadamard);
                    }
                };
                spread_keys(&mut slot);
                slot.iter_mut().for_each(|element| *element = round_to_e4m3(*element));
                spread_keys(&mut slot);
            }
            self.slots.set(place, slot);
        }
    }

    pub(crate) fn copy_page(&mut self, from: u32, to: u32) {
        self.slots.copy_page(from, to);
    }

    /// Attends from one row of `queries` at each place to what that place may see. Where the layer
    /// has two-way spans, that reaches up to the place's entry of `ends`.
    pub(crate) fn attend(
        &self,
        spec: &AttentionSpec,
        places: &[Place],
        ends: &[usize],
        queries: &[f32],
        sinks: Option<&[f32]>,
    ) -> Vec<f32> {
        let unwritten = vec![0.0; 2 * spec.kv_heads * spec.head_size];
        let attend_place = |((place, &span_end), queries): ((&Place, &usize), &[f32])| {
            let next = place.position + 1;
            let end = if spec.two_way_spans { span_end } else { next };
            let seen: Vec<_> = (next.saturating_sub(spec.window.unwrap_or(next))..end)
                .map(|position| self.slots.get(Place { position, ..*place }).unwrap_or(&unwritten))
                .map(|slot| slot.split_at(slot.len() / 2))
                .collect();
            attend_row(spec, queries, &seen, sinks)
        };
        let queries = queries.par_chunks(spec.query_heads * spec.head_size);
        places.par_iter().zip(ends).zip(queries).map(attend_place).collect::<Vec<_>>().concat()
    }
}

/// Attends from one token's `queries` to the keys and the values of the tokens that it has `seen`.
pub(crate) fn attend_row(
    spec: &AttentionSpec,
    queries: &[f32],
    seen: &[(&[f32], &[f32])],
    sinks: Option<&[f32]>,
) -> Vec<f32> {
    let size = spec.head_size;
    let attend_head = |(head, query): (usize, &[f32])| {
        let start = head / (spec.query_heads / spec.kv_heads) * size;
        let scores = seen.iter().map(|(keys, _)| spec.scale * dot(query, &keys[start..][..size]));
        let weights = softmax(scores.collect(), sinks.map(|sinks| sinks[head]));
        weighted_sum(&weights, seen.iter().map(|(_, values)| &values[start..][..size]), size)
    };
    queries.par_chunks(size).enumerate().flat_map_iter(attend_head).collect()
}

fn weighted_sum<'a>(
    weights: &[f32],
    values: impl Iterator<Item = &'a [f32]>,
    size: usize,
) -> Vec<f32> {
    let mut sums = vec![0.0; size];
    for (weight, value) in weights.iter().zip(values) {
        add_scaled(&mut sums, value, *weight);
    }
    sums
}
