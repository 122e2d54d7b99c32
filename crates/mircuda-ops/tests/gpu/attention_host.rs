//! Attention as its definition, for one sequence.

use mircuda_ops::{KvElement, Sight};
use rayon::prelude::*;

use crate::support::{HostNorm, frequencies, random, rotate, rounded};

pub const AMPLITUDE: f32 = 1.1;
pub const VALUE_EPSILON: f32 = 0.5;

/// The value of an E4M3 code that is not NaN.
pub fn fp8_value(code: &u8) -> f32 {
    let (exponent, fraction) = (i32::from(code >> 3 & 15), f32::from(code & 7) / 8.0);
    let magnitude = (f32::from(exponent > 0) + fraction) * 2f32.powi(exponent.max(1) - 7);
    if *code < 128 { magnitude } else { -magnitude }
}

#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub kv_heads: usize,
    pub group: usize,
    pub key_size: usize,
    pub value_size: usize,
    pub page_size: usize,
    pub window: Option<usize>,
    pub has_sinks: bool,
    /// The last elements of a head, which do not turn.
    pub unturned: usize,
    pub element: KvElement,
    pub skipped: usize,
    pub sight: Sight,
}

/// Every token's key and value, and the queries of the last `rows`.
#[derive(Clone)]
pub struct Sequence {
    pub rows: usize,
    pub length: usize,
    pub queries: Vec<f32>,
    pub keys: Vec<f32>,
    pub values: Vec<f32>,
}

impl Shape {
    pub fn new(kv_heads: usize, group: usize, size: usize) -> Self {
        Self {
            kv_heads,
            group,
            key_size: size,
            value_size: size,
            page_size: 16,
            window: None,
            has_sinks: false,
            unturned: 0,
            element: KvElement::Bf16,
            skipped: 0,
            sight: Sight::Causal,
        }
    }

    pub fn query_heads(&self) -> usize {
        self.kv_heads * self.group
    }

    /// Sharp enough that a few keys carry most of the weight, so that a wrong one shows.
    pub fn scale(&self) -> f32 {
        1.5 / (self.key_size as f32).sqrt()
    }

    pub fn sinks(&self) -> Option<Vec<f32>> {
        self.has_sinks.then(|| random(9, self.query_heads(), 3.0))
    }

    pub fn norms(&self) -> [HostNorm; 2] {
        [7, 8].map(|seed| HostNorm::new(seed, self.key_size))
    }

    pub fn frequencies(&self) -> Vec<f32> {
        frequencies((self.key_size - self.unturned) / 2)
    }

    pub fn sequence(&self, seed: u64, rows: usize, length: usize) -> Sequence {
        Sequence {
            rows,
            length,
            queries: random(seed * 3, rows * self.query_heads() * self.key_size, 1.0),
            keys: random(seed * 3 + 1, length * self.kv_heads * self.key_size, 1.0),
            values: random(seed * 3 + 2, length * self.kv_heads * self.value_size, 1.0),
        }
    }

    /// Norms and rotates the queries and the new keys, and norms the new values.
    pub fn transform(&self, sequence: &Sequence) -> Sequence {
        let (mut result, first, frequencies) =
            (sequence.clone(), sequence.length - sequence.rows, self.frequencies());
        let new_keys = &mut result.keys[first * self.kv_heads * self.key_size..];
        let parts = [(&mut result.queries[..], self.query_heads()), (new_keys, self.kv_heads)];
        for ((heads, per_row), norm) in parts.into_iter().zip(self.norms()) {
            for (index, head) in heads.chunks_mut(self.key_size).enumerate() {
                head.copy_from_slice(&norm.apply(head));
                rotate(head, first + index / per_row, &frequencies, AMPLITUDE);
                head.iter_mut().for_each(|value| *value = rounded(*value));
            }
        }
        for head in
            result.values[first * self.kv_heads * self.value_size..].chunks_mut(self.value_size)
        {
            let mean = head.iter().map(|value| value * value).sum::<f32>() / head.len() as f32;
            head.iter_mut()
                .for_each(|value| *value = rounded(*value / (mean + VALUE_EPSILON).sqrt()));
        }
        result
    }

    pub fn attend(&self, sequence: &Sequence) -> Vec<f32> {
        let sinks = self.sinks();
        let attend_head = |(index, query): (usize, &[f32])| {
            let (head, end) = (
                index % self.query_heads(),
                sequence.length - sequence.rows + index / self.query_heads() + 1,
            );
            let mut output = vec![0.0; self.value_size];
            let mut total = sinks.as_ref().map_or(0.0, |sinks| sinks[head].exp());
            let first = self
                .window
                .map_or(0, |window| end.saturating_sub(window))
                .max(self.skipped.min(end - 1));
            for position in first..if self.sight == Sight::Whole { sequence.length } else { end } {
                let slot = position * self.kv_heads + head / self.group;
                let score: f32 = query
                    .iter()
                    .zip(&sequence.keys[slot * self.key_size..])
                    .map(|(q, k)| q * k)
                    .sum();
                let weight = (score * self.scale()).exp();
                total += weight;
                let value = &sequence.values[slot * self.value_size..];
                output.iter_mut().zip(value).for_each(|(sum, value)| *sum += weight * value);
            }
            output.into_iter().map(move |sum| sum / total)
        };
        sequence.queries.par_chunks(self.key_size).enumerate().flat_map_iter(attend_head).collect()
    }
}
