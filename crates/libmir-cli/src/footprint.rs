//! The device memory that a decoder holds and reads, with weights and KV pages in BF16.

use libmir_models::{AttentionSpec, DecoderSpec};
use libmir_runtime::kv::KvElement;

const WEIGHT_BYTES: u64 = size_of::<libmir_models::bf16>() as u64;

pub fn weight_bytes(spec: &DecoderSpec) -> u64 {
    spec.parameter_count() * WEIGHT_BYTES
}

/// The KV pages of one token. A sliding layer keeps its older pages too.
pub fn kv_bytes_per_token(spec: &DecoderSpec) -> u64 {
    spec.layers.iter().map(|layer| key_and_value_bytes(&layer.attention)).sum()
}

/// What a decode step must read for `batch` sequences of `context` tokens: each weight once, of the
/// embedding only a row a sequence, and the keys and values that attention sees.
pub fn decode_step_bytes(spec: &DecoderSpec, batch: usize, context: usize) -> u64 {
    let unread = if spec.has_tied_head() { 0 } else { spec.embedding.elements() * WEIGHT_BYTES };
    let embedding_row = spec.hidden_size as u64 * WEIGHT_BYTES;
    let seen = |attention: &AttentionSpec| {
        context.min(attention.window.unwrap_or(context)) as u64 * key_and_value_bytes(attention)
    };
    let kv: u64 = spec.layers.iter().map(|layer| seen(&layer.attention)).sum();
    weight_bytes(spec) - unread + batch as u64 * (embedding_row + kv)
}

fn key_and_value_bytes(attention: &AttentionSpec) -> u64 {
    (2 * attention.kv_heads * attention.head_size * KvElement::Bf16.bytes()) as u64
}
