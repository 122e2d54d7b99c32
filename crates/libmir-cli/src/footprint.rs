//! The device memory that a decoder holds and reads. Quantized weights count at their packed size,
//! and all else as BF16.

use anyhow::Result;
use libmir_models::{AttentionSpec, Checkpoint, DecoderSpec, Encoding, MatrixSpec};
use libmir_runtime::kv::KvElement;

const DENSE_BYTES: u64 = size_of::<libmir_models::bf16>() as u64;

pub struct Footprint<'a> {
    spec: &'a DecoderSpec,
    pub weight_bytes: u64,
    embedding_bytes: u64,
}

impl<'a> Footprint<'a> {
    pub fn new(checkpoint: &'a Checkpoint) -> Result<Self> {
        let spec = checkpoint.spec();
        let bytes = |spec: &MatrixSpec| {
            let matrix = checkpoint.matrix(spec)?;
            Ok(match matrix.encoding() {
                Encoding::Dense => spec.elements() * DENSE_BYTES,
                _ => matrix.packed_bytes(),
            })
        };
        let matrices = spec.matrices().map(bytes).sum::<Result<u64>>()?;
        let vectors: u64 = spec.vectors().map(|vector| vector.len as u64 * DENSE_BYTES).sum();
        Ok(Self {
            spec,
            weight_bytes: matrices + vectors,
            embedding_bytes: bytes(&spec.embedding)?,
        })
    }

    /// The KV pages of one token. A sliding layer keeps its older pages too.
    pub fn kv_bytes_per_token(&self) -> u64 {
        self.spec.layers.iter().map(|layer| key_and_value_bytes(&layer.attention)).sum()
    }

    /// What a decode step must read for `batch` sequences of `context` tokens: each weight once, of
    /// the embedding only a row a sequence, and the keys and values that attention sees.
    pub fn decode_step_bytes(&self, batch: usize, context: usize) -> u64 {
        let unread = if self.spec.has_tied_head() { 0 } else { self.embedding_bytes };
        let embedding_row = self.embedding_bytes / self.spec.vocabulary as u64;
        let seen = |attention: &AttentionSpec| {
            context.min(attention.window.unwrap_or(context)) as u64 * key_and_value_bytes(attention)
        };
        let kv: u64 = self.spec.layers.iter().map(|layer| seen(&layer.attention)).sum();
        self.weight_bytes - unread + batch as u64 * (embedding_row + kv)
    }
}

fn key_and_value_bytes(attention: &AttentionSpec) -> u64 {
    (2 * attention.kv_heads * attention.head_size * KvElement::Bf16.bytes()) as u64
}
