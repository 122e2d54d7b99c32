//! GGML's blocks. Each tensor has its own type, so there are no settings.

use super::QuantizedMatrices;
use crate::{DecoderSpec, MatrixSpec, quantized::Quantized, weights::Tensors};

/// The matrices whose blocks an encoding holds. The others are widened as they are read.
pub(crate) fn block_matrices(spec: &DecoderSpec, tensors: &Tensors) -> QuantizedMatrices {
    let packed = |matrix: &MatrixSpec| {
        let quantized = Quantized::blocks(matrix, tensors.get(&matrix.name)?)?;
        Some((matrix.name.clone(), quantized))
    };
    let mut matrices: QuantizedMatrices = spec.matrices().filter_map(packed).collect();
    // An expert's gate and up lie in one bank, which has one encoding.
    let routed = spec.layers.iter().filter_map(|layer| layer.feed_forward.routed());
    for expert in routed.flat_map(|routed| &routed.experts) {
        let names = [&expert.gate.weight.name, &expert.up.weight.name];
        let [gate, up] = names.map(|name| Some(matrices.get(name)?.layout.encoding));
        if gate != up {
            names.into_iter().for_each(|name| drop(matrices.remove(name)));
        }
    }
    matrices
}
