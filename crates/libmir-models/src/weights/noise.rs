//! Random weights, for measuring a model's speed without downloading it.

use safetensors::Dtype;

use super::{Data, Tensor, Tensors};
use crate::DecoderSpec;

/// How far biases and norm weights stray from their neutral value.
const VECTOR_SPREAD: f32 = 0.1;
const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;

/// Uniform BF16 values, each a pure function of its index, so any part can be read alone.
#[derive(Clone, Copy, Debug)]
pub(super) struct Noise {
    pub(super) key: u64,
    centre: f32,
    spread: f32,
}

impl Noise {
    /// Writes the elements from index `first` on.
    pub(super) fn fill(self, first: usize, out: &mut [f32]) {
        let step = self.spread / -(i32::MIN as f32);
        for (index, value) in (first as u64..).zip(out) {
            let draw = (split_mix(self.key, index) >> 32) as i32;
            let exact = self.centre + draw as f32 * step;
            // Cut to BF16, so that every back end sees the same weights.
            *value = f32::from_bits(exact.to_bits() & 0xffff_0000);
        }
    }
}

/// Makes up every tensor of `spec`. Each product keeps the variance of its input.
pub(crate) fn random_tensors(spec: &DecoderSpec, seed: u64) -> Tensors {
    let matrices = spec.matrices().map(|matrix| {
        let spread = (3.0 / matrix.columns as f32).sqrt();
        (&matrix.name, vec![matrix.rows, matrix.columns], 0.0, spread)
    });
    let vectors = spec.vectors().map(|vector| (&vector.name, vec![vector.len], 0.0, VECTOR_SPREAD));
    // These come last, to replace their entries among the vectors.
    let norms = spec
        .norms()
        .map(|norm| (&norm.weight.name, vec![norm.weight.len], 1.0 - norm.offset, VECTOR_SPREAD));
    (matrices.chain(vectors).chain(norms).zip(0..))
        .map(|((name, shape, centre, spread), index)| {
            let data = Data::Random(Noise { key: split_mix(seed, index), centre, spread });
            (name.clone(), Tensor { shape, dtype: Dtype::BF16, data })
        })
        .collect()
}

/// Output number `index` of the SplitMix64 generator that starts from `key`.
#[inline]
pub(crate) fn split_mix(key: u64, index: u64) -> u64 {
    let mut bits = key.wrapping_add(index.wrapping_add(1).wrapping_mul(GOLDEN_RATIO));
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}
