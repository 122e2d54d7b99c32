//! The rounding of products' inputs to FP8, where it concerns more than one matrix.

use std::mem::discriminant;

use crate::dialect::QuantizedMatrices;
use crate::spec::Fused;
use crate::{InputScale, LayerSpec, MatrixSpec};

/// Makes the matrices of each launch agree on how their inputs are rounded, so that this happens once.
pub(super) fn share_input_scales(layers: &[LayerSpec], matrices: &mut QuantizedMatrices) {
    for Fused { experts, others } in layers.iter().flat_map(LayerSpec::fused) {
        keep_one_kind(&experts, matrices);
        take_largest(&[experts, others].concat(), matrices);
    }
}

/// Experts that declare different kinds of scale do without.
fn keep_one_kind(experts: &[&MatrixSpec], matrices: &mut QuantizedMatrices) {
    let kind = |spec: &MatrixSpec| input_scale(spec, matrices).as_ref().map(discriminant);
    if experts.iter().any(|expert| kind(expert) != kind(experts[0])) {
        experts.iter().for_each(|expert| set(expert, None, matrices));
    }
}

/// Under the largest of the fixed scales, no input saturates that a calibration has met.
fn take_largest(specs: &[&MatrixSpec], matrices: &mut QuantizedMatrices) {
    let fixed = specs.iter().filter_map(|&spec| match input_scale(spec, matrices) {
        Some(InputScale::Fixed(scale)) => Some((spec, scale)),
        _ => None,
    });
    let (fixed, scales): (Vec<_>, Vec<_>) = fixed.unzip();
    let largest = scales.into_iter().reduce(f32::max).map(InputScale::Fixed);
    fixed.into_iter().for_each(|spec| set(spec, largest, matrices));
}

fn input_scale(spec: &MatrixSpec, matrices: &QuantizedMatrices) -> Option<InputScale> {
    matrices.get(&spec.name)?.input_scale
}

fn set(spec: &MatrixSpec, scale: Option<InputScale>, matrices: &mut QuantizedMatrices) {
    if let Some(matrix) = matrices.get_mut(&spec.name) {
        matrix.input_scale = scale;
    }
}
