//! A quantized matrix that is read as a dense one.

use half::{bf16, slice::HalfFloatSliceExt};
use safetensors::Dtype;

use super::Quantized;
use crate::weights::{Elements, Tensor};

struct Widened(Quantized);

impl Quantized {
    /// Its values, with the columns in the order of the input features.
    pub(crate) fn widened(&self) -> Tensor {
        Tensor::computed(vec![self.rows, self.layout.columns], Dtype::F32, Widened(self.clone()))
    }
}

impl Elements for Widened {
    fn copy_f32(&self, first: usize, out: &mut [f32]) {
        let (width, mut values) = (self.0.layout.columns, Vec::new());
        let rows = first / width..(first + out.len()).div_ceil(width);
        self.0.dequantize(rows, |_, row| values.extend_from_slice(row));
        out.copy_from_slice(&values[first % width..][..out.len()]);
    }

    fn copy_bf16(&self, first: usize, out: &mut [bf16]) {
        let mut values = vec![0.0; out.len()];
        self.copy_f32(first, &mut values);
        out.convert_from_f32_slice(&values);
    }
}
