//! One layer's part of the KV pool, and attention over it.

use libmir_models::{AttentionSpec, LayerPlace};
use rayon::prelude::*;

use crate::{
    math::{add_scaled, dot, round_to_fp8, softmax, walsh_hadamard},
    pool::{Place, Pool},
};

/// Keys and values in f32. They are rounded only for FP8, and read as zeros until they are written.
#[derive(Clone, Copy)]
pub(crate) struct KvCache {
    pub(crate) place: LayerPlace,
    /// Those of its keys and of its values, if they are FP8.
    pub(crate) scales: Option<[f32; 2]>,
}

impl KvCache {
    /// Stores one row of `keys` and of `values` at each place.
    pub(crate) fn write(
        &self,
        spec: &AttentionSpec,
        pool: &mut Pool,
        places: &[Place],
        [mut keys, mut values]: [Vec<f32>; 2],
    ) {
        let size = spec.head_size;
        if let Some([key_scale, value_scale]) = self.scales {
            // As on the GPU, keys are rounded while their large elements are spread out.
            let spread = |keys: &mut [f32]| {
                if size >= 64
                    && size.is_power_of_two()
                    && !spec.rope.is_interleaved
                    && spec.rope.frequencies().len().is_multiple_of(8)
                {
                    keys.chunks_mut(size).for_each(walsh_hadamard);
                }
            };
            spread(&mut keys);
            round_to_fp8(&mut keys, key_scale);
            spread(&mut keys);
            round_to_fp8(&mut values, value_scale);
        }
        let rows = keys.chunks(spec.kv_heads * size).zip(values.chunks(spec.kv_heads * size));
        for (&place, (key, value)) in places.iter().zip(rows) {
            pool.set_slot(self.place, place, [key, value].concat());
        }
    }

    /// Attends from one row of `queries` at each place to what that place may see.
    pub(crate) fn attend(
        &self,
        spec: &AttentionSpec,
        pool: &Pool,
        places: &[Place],
        queries: &[f32],
        sinks: Option<&[f32]>,
    ) -> Vec<f32> {
        let unwritten = vec![0.0; 2 * spec.kv_heads * spec.head_size];
        let attend_place = |(&place, queries): (&Place, &[f32])| {
            let (next, slot) = (place.position + 1, pool.slots(self.place, place));
            let end = if spec.two_way_spans { place.end } else { next.min(place.end) };
            let start = next.saturating_sub(spec.window.unwrap_or(next)).max(place.start);
            let seen: Vec<_> = (start..end)
                .map(|position| slot(position).filter(|slot| slot.len() == unwritten.len()))
                .map(|slot| slot.unwrap_or(&unwritten).split_at(unwritten.len() / 2))
                .collect();
            attend_row(spec, queries, &seen, sinks)
        };
        let queries = queries.par_chunks(spec.query_heads * spec.head_size);
        places.par_iter().zip(queries).map(attend_place).collect::<Vec<_>>().concat()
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

pub(crate) fn weighted_sum<'a>(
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
