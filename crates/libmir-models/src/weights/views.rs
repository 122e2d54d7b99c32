//! Gives each expert's part of a stacked, unquantized tensor an entry of its own.

use super::{FLOAT_TYPES, Tensor, Tensors};
use crate::{
    DecoderSpec, Error, MatrixSpec, Result,
    spec::{BankSlice, without_index},
};

/// A view of every part that `spec` names, unless its codes are read some other way.
pub(crate) fn expert_views(
    spec: &DecoderSpec,
    tensors: &Tensors,
    is_quantized: impl Fn(&str) -> bool,
) -> Result<Tensors> {
    let mut views = Tensors::new();
    for matrix in spec.matrices().filter(|matrix| !is_quantized(&matrix.name)) {
        if let Some(slice) = matrix.slice {
            let view = matrix_view(tensors, matrix, slice)?;
            views.insert(matrix.name.clone(), view);
        }
    }
    for vector in spec.vectors() {
        if let Some(slice) = vector.slice {
            let outputs = slice.outputs;
            let stored = expert(tensors, without_index(&vector.name), slice, &[outputs.stored])?;
            let view = stored.view(vec![vector.len], outputs.first, [outputs.stored, outputs.step]);
            views.insert(vector.name.clone(), view);
        }
    }
    Ok(views)
}

fn matrix_view(tensors: &Tensors, matrix: &MatrixSpec, slice: BankSlice) -> Result<Tensor> {
    let (outputs, inputs) = (slice.outputs, matrix.columns);
    let (stored_shape, [output_stride, input_stride]) = if slice.transposed {
        ([inputs, outputs.stored], [1, outputs.stored])
    } else {
        ([outputs.stored, inputs], [inputs, 1])
    };
    let (first, strides) =
        (outputs.first * output_stride, [outputs.step * output_stride, input_stride]);
    let stored = expert(tensors, matrix.stored_name(), slice, &stored_shape)?;
    Ok(stored.view(vec![matrix.rows, inputs], first, strides))
}

/// All that a bank holds for one expert, which must have `shape`.
fn expert(tensors: &Tensors, name: &str, slice: BankSlice, shape: &[usize]) -> Result<Tensor> {
    let bank = tensors.get(name).ok_or_else(|| Error::MissingTensor { name: name.into() })?;
    bank.check_type(name, &FLOAT_TYPES)?;
    let expected = [&[slice.experts], shape].concat();
    if bank.shape != expected {
        return Err(Error::TensorShape { name: name.into(), expected, actual: bank.shape.clone() });
    }
    Ok(bank.entry(slice.expert))
}
