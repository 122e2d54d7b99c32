//! The device memory that a decode step reads. Quantized weights count at their packed size,
//! and all else as BF16.

use anyhow::Result;
use libmir_models::{
    AttentionSpec, Checkpoint, DecoderSpec, Encoding, LayerSpec, MatrixSpec, MlpSpec, RoutedSpec,
    VectorSpec,
};
use libmir_runtime::kv::KvElement;

const DENSE_BYTES: u64 = size_of::<libmir_models::bf16>() as u64;

pub struct Footprint<'a> {
    spec: &'a DecoderSpec,
    weight_bytes: u64,
    embedding_bytes: u64,
    banks: Vec<Bank>,
    kv_element: KvElement,
}

/// The experts of one layer.
struct Bank {
    experts: f64,
    selected: f64,
    bytes: u64,
}

impl Bank {
    fn new(checkpoint: &Checkpoint, routed: &RoutedSpec) -> Result<Self> {
        let mut bytes = 0;
        for projection in routed.experts.iter().flat_map(MlpSpec::projections) {
            bytes += matrix_bytes(checkpoint, &projection.weight)?;
            bytes += projection.bias.as_ref().map_or(0, vector_bytes);
        }
        Ok(Self {
            experts: routed.experts.len() as f64,
            selected: routed.router.selected as f64,
            bytes,
        })
    }

    /// The bytes of the experts that no row of a step chooses.
    fn idle_bytes(&self, batch: usize, chosen: Option<f64>) -> u64 {
        let idle_share = match chosen {
            Some(chosen) => 1.0 - chosen / self.experts,
            None => (1.0 - self.selected / self.experts).powf(batch as f64),
        };
        (self.bytes as f64 * idle_share).round() as u64
    }
}

impl<'a> Footprint<'a> {
    pub fn new(checkpoint: &'a Checkpoint) -> Result<Self> {
        let spec = checkpoint.spec();
        let matrices = spec.matrices().map(|matrix| matrix_bytes(checkpoint, matrix));
        let vectors: u64 = spec.vectors().map(vector_bytes).sum();
        let routed = spec.layers.iter().filter_map(|layer| layer.feed_forward.routed());
        Ok(Self {
            spec,
            weight_bytes: matrices.sum::<Result<u64>>()? + vectors,
            embedding_bytes: matrix_bytes(checkpoint, &spec.embedding)?,
            banks: routed.map(|routed| Bank::new(checkpoint, routed)).collect::<Result<_>>()?,
            kv_element: KvElement::Bf16,
        })
    }

    pub fn with_kv_element(self, kv_element: KvElement) -> Self {
        Self { kv_element, ..self }
    }

    /// What a decode step must read for `batch` sequences of `context` tokens: each weight once, of
    /// the embedding only a row a sequence, and the keys and values that attention sees. A state
    /// counts twice, since it is also written.
    ///
    /// Only the `chosen` experts of each layer count. Without that figure, rows are taken to choose
    /// evenly and independently.
    pub fn decode_step_bytes(&self, batch: usize, context: usize, chosen: Option<f64>) -> u64 {
        let idle: u64 = self.banks.iter().map(|bank| bank.idle_bytes(batch, chosen)).sum();
        let unread = if self.spec.has_tied_head() { 0 } else { self.embedding_bytes };
        let embedding_row = self.embedding_bytes / self.spec.vocabulary as u64;
        let seen = |attention: &AttentionSpec| {
            context.min(attention.window.unwrap_or(context)) as u64
                * self.key_and_value_bytes(attention)
        };
        let kv: u64 = self.spec.layers.iter().filter_map(LayerSpec::attention).map(seen).sum();
        let deltas = self.spec.layers.iter().filter_map(LayerSpec::delta);
        let states: u64 = deltas.map(|delta| 2 * delta.shape.state_bytes() as u64).sum();
        self.weight_bytes - idle - unread + batch as u64 * (embedding_row + kv + states)
    }

    fn key_and_value_bytes(&self, attention: &AttentionSpec) -> u64 {
        (2 * attention.kv_heads * attention.head_size * self.kv_element.bytes()) as u64
    }
}

fn matrix_bytes(checkpoint: &Checkpoint, spec: &MatrixSpec) -> Result<u64> {
    let matrix = checkpoint.matrix(spec)?;
    Ok(match matrix.encoding() {
        Encoding::Dense => spec.elements() * DENSE_BYTES,
        _ => matrix.packed_bytes(),
    })
}

fn vector_bytes(spec: &VectorSpec) -> u64 {
    spec.len as u64 * DENSE_BYTES
}
