//! Chooses how each layer of a session holds its keys and values in FP8.

use libmir_models::{AttentionSpec, KvBounds};
use libmir_runtime::backend::Limits;
use libmir_runtime::kv::KvElement;
use mircuda::bf16;
use mircuda_ops::Fp8Coding;

use super::branches::Branches;
use crate::error::Result;
use crate::model::CudaModel;
use crate::plan::sizes::kv_storage;
use crate::prepared::kv_layout;

/// One for each layer. For FP8 it runs a probe through their first projections, and waits for that.
pub(super) fn codings(model: &CudaModel, limits: &Limits) -> Result<Vec<Fp8Coding>> {
    let (weights, stream) = (model.weights(), model.backend().stream());
    if limits.kv_element != KvElement::Fp8 {
        return Ok(vec![Fp8Coding::new(); weights.layers.len()]);
    }
    let probe: Vec<_> =
        KvBounds::probe(limits.hidden_size).into_iter().map(bf16::from_f32).collect();
    let rows = probe.len() / limits.hidden_size;
    // Sessions of one model must agree on the scales, or they could not trade pages.
    let mut branches = Branches::new(model.backend(), &weights.footprint.widths, rows, true)?;
    let mut residual = branches.activations.residual(rows, None)?;
    stream.write(&probe, &mut residual.values)?;

    let mut codings = Vec::new();
    for (index, (layer, spec)) in weights.layers.iter().zip(&model.spec().layers).enumerate() {
        let Some((attention, bounds)) = spec.attention().zip(weights.kv_bounds[index]) else {
            codings.push(Fp8Coding::new());
            continue;
        };
        let &AttentionSpec { query_heads, kv_heads, head_size, shares, ref rope, .. } = attention;
        if let Some(owner) = shares {
            codings.push(codings[owner]);
            continue;
        }
        let heads = stream.read(&branches.enter(&residual, &layer.attention)?)?;
        let [keys, values] = [query_heads, query_heads + kv_heads].map(|first| {
            let parts = heads.chunks(heads.len() / rows).map(|row| &row[first * head_size..]);
            parts
                .flat_map(|part| &part[..kv_heads * head_size])
                .map(|it| it.to_f32())
                .collect::<Vec<_>>()
        });
        let [key, value] = bounds.scales(limits.hidden_size, &keys, &values);
        let layout = kv_layout(kv_storage(limits, attention, 1)?)?;
        let can_spread = layout.can_spread_keys(rope.frequencies().len());
        codings.push(Fp8Coding::new().with_scales(key, value).with_spread_keys(can_spread));
    }
    Ok(codings)
}
