//! One layer's paged KV cache, and attention over it.

use std::collections::HashMap;

use libmir_models::AttentionSpec;
use libmir_runtime::kv::BlockTable;
use rayon::prelude::*;

use crate::math::{add_scaled, dot, softmax};

/// Where a new token sits in its sequence.
#[derive(Clone, Copy)]
pub(crate) struct Place<'a> {
    pub(crate) table: &'a BlockTable,
    pub(crate) position: usize,
}

/// Keys and values in f32. A slot takes memory once it is written, and reads as zeros until then.
pub(crate) struct KvCache {
    page_size: usize,
    /// By page and offset: a token's keys, and then its values.
    slots: HashMap<(u32, usize), Vec<f32>>,
}

impl KvCache {
    pub(crate) fn new(page_size: usize) -> Self {
        Self { page_size, slots: HashMap::new() }
    }

    /// Stores one row of `keys` and of `values` at each place.
    pub(crate) fn write(&mut self, places: &[Place], keys: &[f32], values: &[f32]) {
        let width = keys.len() / places.len();
        for (place, (key, value)) in places.iter().zip(keys.chunks(width).zip(values.chunks(width)))
        {
            self.slots.insert(self.slot(place.table, place.position), [key, value].concat());
        }
    }

    pub(crate) fn copy_page(&mut self, from: u32, to: u32) {
        for offset in 0..self.page_size {
            match self.slots.get(&(from, offset)).cloned() {
                Some(slot) => self.slots.insert((to, offset), slot),
                None => self.slots.remove(&(to, offset)),
            };
        }
    }

    /// Attends from one row of `queries` at each place to what that place may see.
    pub(crate) fn attend(
        &self,
        spec: &AttentionSpec,
        places: &[Place],
        queries: &[f32],
        sinks: Option<&[f32]>,
    ) -> Vec<f32> {
        let (size, kv_width) = (spec.head_size, spec.kv_heads * spec.head_size);
        let unwritten = vec![0.0; 2 * kv_width];
        let attend_row = |(place, queries): (&Place, &[f32])| {
            let end = place.position + 1;
            let seen: Vec<_> = (end.saturating_sub(spec.window.unwrap_or(end))..end)
                .map(|position| {
                    self.slots.get(&self.slot(place.table, position)).unwrap_or(&unwritten)
                })
                .collect();
            queries
                .par_chunks(size)
                .enumerate()
                .flat_map_iter(move |(head, query)| {
                    let start = head / (spec.query_heads / spec.kv_heads) * size;
                    let scores =
                        seen.iter().map(|slot| spec.scale * dot(query, &slot[start..][..size]));
                    let weights = softmax(scores.collect(), sinks.map(|sinks| sinks[head]));
                    let values = seen.iter().map(|slot| &slot[kv_width + start..][..size]);
                    weighted_sum(&weights, values, size)
                })
                .collect::<Vec<_>>()
        };
        let rows = places.par_iter().zip(queries.par_chunks(spec.query_heads * size));
        rows.map(attend_row).collect::<Vec<_>>().concat()
    }

    fn slot(&self, table: &BlockTable, position: usize) -> (u32, usize) {
        (table.pages()[position / self.page_size], position % self.page_size)
    }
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
