//! The device memory that a decode step reads. Quantized weights count at their packed size,
//! as do BF16 ones that a GPU has packed.

use anyhow::Result;
use libmir::Weights;
use libmir_models::{DecoderSpec, Encoding, MatrixSpec, Mixer, MlpSpec, RoutedSpec, VectorSpec};
use libmir_runtime::kv::KvElement;

const DENSE_BYTES: u64 = size_of::<libmir_models::bf16>() as u64;

pub struct Footprint<'a> {
    spec: &'a DecoderSpec,
    weight_bytes: u64,
    /// The bytes of the tables that are only looked up, and of a token's row of all tables.
    table_bytes: u64,
    row_bytes: u64,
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
    fn new(weights: &Weights, routed: &RoutedSpec) -> Result<Self> {
        let mut bytes = 0;
        for projection in routed.experts.iter().flat_map(MlpSpec::projections) {
            bytes += matrix_bytes(weights, &projection.weight)?;
            bytes += projection.bias.as_ref().map_or(0, vector_bytes);
        }
        Ok(Self {
            experts: routed.router.projection.output_features() as f64,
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
    pub fn new(weights: &'a Weights) -> Result<Self> {
        let spec = weights.checkpoint().spec();
        let matrices = spec.matrices().map(|matrix| matrix_bytes(weights, matrix));
        let vectors: u64 = spec.vectors().map(vector_bytes).sum();
        let routed = spec.layers.iter().filter_map(|layer| layer.feed_forward.routed());
        let (mut table_bytes, mut row_bytes) = (0, 0);
        for table in spec.layer_inputs.iter().map(|it| &it.table).chain([&spec.embedding]) {
            let bytes = matrix_bytes(weights, table)?;
            table_bytes += if *table == spec.head { 0 } else { bytes };
            row_bytes += bytes / table.rows as u64;
        }
        Ok(Self {
            spec,
            weight_bytes: matrices.sum::<Result<u64>>()? + vectors,
            table_bytes,
            row_bytes,
            banks: routed.map(|routed| Bank::new(weights, routed)).collect::<Result<_>>()?,
            kv_element: KvElement::Bf16,
        })
    }

    pub fn with_kv_element(self, kv_element: KvElement) -> Self {
        Self { kv_element, ..self }
    }

    /// What a decode step must read for `batch` sequences of `context` tokens: each weight once, of
    /// an embedding only a row a sequence, and the keys and values that attention sees. A state
    /// counts twice, since it is also written.
    ///
    /// Only the `chosen` experts of each layer count. Without that figure, rows are taken to choose
    /// evenly and independently.
    pub fn decode_step_bytes(&self, batch: usize, context: usize, chosen: Option<f64>) -> u64 {
        let idle: u64 = self.banks.iter().map(|bank| bank.idle_bytes(batch, chosen)).sum();
        let remembered =
            self.spec.layers.iter().map(|it| self.remembered_bytes(&it.mixer, context));
        let each = self.row_bytes + remembered.sum::<usize>() as u64;
        self.weight_bytes - idle - self.table_bytes + batch as u64 * each
    }

    fn remembered_bytes(&self, mixer: &Mixer, context: usize) -> usize {
        let token = self.kv_element.bytes();
        match mixer {
            Mixer::Attention(it) => {
                context.min(it.window.unwrap_or(context)) * 2 * it.kv_heads * it.head_size * token
            }
            Mixer::Latent(it) => context * it.shape.kept_size() * token,
            Mixer::Delta(it) => it.shape.step_bytes(),
        }
    }
}

fn matrix_bytes(weights: &Weights, spec: &MatrixSpec) -> Result<u64> {
    let matrix = weights.checkpoint().matrix(spec)?;
    let compact = weights.gpu().and_then(|model| model.compact_bytes(spec));
    Ok(match matrix.encoding() {
        Encoding::Dense => compact.unwrap_or(spec.elements() * DENSE_BYTES),
        _ => matrix.packed_bytes(),
    })
}

fn vector_bytes(spec: &VectorSpec) -> u64 {
    spec.len as u64 * DENSE_BYTES
}
