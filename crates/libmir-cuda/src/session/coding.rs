//! Chooses how each layer of a session holds its keys and values in FP8.

use libmir_models::{AttentionSpec, KvBounds};
use libmir_runtime::backend::Limits;
use libmir_runtime::kv::KvElement;
use mircuda::bf16;
use mircuda_ops::Fp8Coding;

use super::branches::Branches;
use crate::error::{Error, Result};
use crate::model::CudaModel;
use crate::plan::sizes::kv_storage;
use crate::prepared::kv_layout;

/// One for each cached layer. For FP8 it runs a probe through the model's first projections, and waits for that.
/// A drafter's keys and values stay unscaled, since to clip them spoils only a draft.
pub(super) fn codings(model: &CudaModel, limits: &Limits) -> Result<Vec<Fp8Coding>> {
    let (weights, stream) = (model.weights(), model.backend().stream());
    if limits.kv_element != KvElement::Fp8 {
        return Ok(vec![Fp8Coding::new(); model.footprint().cached_layers().count()]);
    }
    if model.is_updated() {
        return Err(Error::StaleScales);
    }
    let probe: Vec<_> =
        KvBounds::probe(limits.hidden_size).into_iter().map(bf16::from_f32).collect();
    let rows = probe.len() / limits.hidden_size;
    // Sessions of one model must agree on the scales, or they could not trade pages.
    let mut branches = Branches::new(model.backend(), &model.footprint().widths, rows, true)?;
    let mut residual = branches.activations.residual(rows, None)?;
    stream.write(&probe, &mut residual.values)?;

    let mut codings = Vec::new();
    for (index, (layer, spec)) in weights.layers.iter().zip(&model.spec().layers).enumerate() {
        let Some((shape, bounds)) = spec.mixer.kv().zip(weights.kv_bounds[index].as_ref()) else {
            let owner = spec.mixer.kv().and_then(|shape| shape.shares);
            codings.push(owner.map_or(Fp8Coding::new(), |owner| codings[owner]));
            continue;
        };
        let projected = stream.read(&branches.enter(&residual, &layer.attention)?)?;
        let [key, value] =
            bounds.scales(&projected.into_iter().map(bf16::to_f32).collect::<Vec<_>>());
        let layout = kv_layout(kv_storage(limits, shape, 1)?)?;
        let can_spread = spec.attention().is_some_and(|AttentionSpec { rope, .. }| {
            !rope.is_interleaved && layout.can_spread_keys(rope.rotary_size / 2)
        });
        codings.push(Fp8Coding::new().with_scales(key, value).with_spread_keys(can_spread));
    }
    codings
        .resize(model.footprint().cached_layers().count(), Fp8Coding::new().with_scales(1.0, 1.0));
    Ok(codings)
}
