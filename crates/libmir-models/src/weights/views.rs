//! Turns unquantized tensors of three axes into the matrices and vectors that a spec names.

use super::{FLOAT_TYPES, Tensor, Tensors};
use crate::{
    DecoderSpec, DraftingSpec, Error, LayerSpec, MatrixSpec, PixelLayout, PositionTables, Result,
    VisionSpec,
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

/// A flat view of each convolution. A layer's taps are the last axis, or for MLX the middle one.
pub(crate) fn convolution_views(spec: &DecoderSpec, tensors: &Tensors) -> Result<Tensors> {
    let views = spec.layers.iter().filter_map(LayerSpec::delta).map(|delta| {
        let (name, len) = (&delta.convolution.name, delta.convolution.len);
        let (channels, taps) = (delta.shape.channels(), delta.taps());
        let stored = stack(tensors, name, &[channels, taps, 1])
            .or_else(|_| stack(tensors, name, &[len]))
            .or_else(|_| stack(tensors, name, &[channels, 1, taps]))?;
        Ok((name.clone(), stored.view(vec![len], 0, [len, 1])))
    });
    let blocks = spec.drafting().into_iter().flat_map(DraftingSpec::convolutions).map(|it| {
        let (name, len) = (&it.base.name, it.base.len);
        let stored = stack(tensors, name, &[2, it.taps, spec.hidden_size])?;
        Ok((name.clone(), stored.view(vec![len], 0, [len, 1])))
    });
    views.chain(blocks).collect()
}

/// A view of each axis of a tower's table of positions, and of a patch projection that is stored as a
/// convolution.
pub(crate) fn tower_views(spec: &VisionSpec, tensors: &Tensors) -> Result<Tensors> {
    let mut views = Tensors::new();
    if let PositionTables::Axes(tables) = &spec.positions {
        for (axis, table) in tables.iter().enumerate() {
            let stored = stack(tensors, table.stored_name(), &[2, table.rows, table.columns])?;
            views.insert(table.name.clone(), stored.entry(axis));
        }
    }
    let MatrixSpec { name, rows, columns, .. } = &spec.patch_projection.weight;
    if tensors.get(name).is_some_and(|tensor| tensor.shape.len() > 2) {
        let (size, PixelLayout { frames, is_planar, .. }) = (spec.patch_size, spec.pixels);
        let shape =
            if is_planar { [*rows, 3, frames, size, size] } else { [*rows, frames, size, size, 3] };
        let flat = stack(tensors, name, &shape)?.view(vec![*rows, *columns], 0, [*columns, 1]);
        views.insert(name.clone(), flat);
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
    Ok(stack(tensors, name, &[&[slice.experts], shape].concat())?.entry(slice.expert))
}

fn stack<'a>(tensors: &'a Tensors, name: &str, shape: &[usize]) -> Result<&'a Tensor> {
    let stack = tensors.get(name).ok_or_else(|| Error::MissingTensor { name: name.into() })?;
    stack.check_type(name, &FLOAT_TYPES)?;
    if stack.shape != shape {
        let (expected, actual) = (shape.to_vec(), stack.shape.clone());
        return Err(Error::TensorShape { name: name.into(), expected, actual });
    }
    Ok(stack)
}
