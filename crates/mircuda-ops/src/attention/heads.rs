use std::ptr;

use mircuda::{Stream, bf16};

use super::{Batch, KvLayout};
use crate::{NormWeight, Result, RopeTable, check, params};

/// What happens to each head before attention: a norm, and then a rotation.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct HeadTransform {
    /// Normalizes each query head. If it is as long as all of them, it does so together, in one more launch.
    pub query_norm: Option<NormWeight>,
    /// The same for keys.
    pub key_norm: Option<NormWeight>,
    /// The epsilon of a weightless RMS norm of each value head.
    pub value_norm_epsilon: Option<f32>,
    /// Rotates queries and keys by their position.
    pub rope: Option<RopeTable>,
    /// With a rate and a period, multiplies a query by `1 + rate * ln(1 + floor(position / period))`.
    pub query_growth: Option<(f32, usize)>,
}

impl HeadTransform {
    /// Describes rows that hold `query_heads` queries, then the keys, then the values.
    pub(super) fn fused(
        &self,
        stream: &Stream,
        rows: *mut bf16,
        query_heads: u32,
        layout: KvLayout,
    ) -> Result<params::Heads> {
        let keys = rows.wrapping_add((query_heads * layout.key_size) as usize);
        let stride = fused_width(query_heads, layout);
        Ok(params::Heads {
            queries: rows,
            keys,
            values: keys.wrapping_add((layout.heads * layout.key_size) as usize),
            query_heads,
            query_stride: stride,
            key_stride: stride,
            value_stride: stride,
            ..self.without_rows(stream, layout)?
        })
    }

    /// Describes rows that hold `query_heads` queries alone.
    pub(super) fn queries(
        &self,
        stream: &Stream,
        rows: *mut bf16,
        query_heads: u32,
        layout: KvLayout,
    ) -> Result<params::Heads> {
        let (query_stride, transform) =
            (query_heads * layout.key_size, self.without_rows(stream, layout)?);
        Ok(params::Heads { queries: rows, query_heads, query_stride, ..transform })
    }

    /// Describes the transform alone, with no queries, keys or values.
    pub(super) fn without_rows(&self, stream: &Stream, layout: KvLayout) -> Result<params::Heads> {
        let [query_norm, key_norm] =
            self.norms(stream, [layout.key_size; 2], |size| size == layout.key_size)?;
        let (growth, period) = self.query_growth.unwrap_or((0.0, 1));
        Ok(params::Heads {
            queries: ptr::null_mut(),
            keys: ptr::null(),
            values: ptr::null(),
            query_heads: 0,
            query_stride: 0,
            key_stride: 0,
            value_stride: 0,
            query_norm,
            key_norm,
            spreads: 0,
            key_factor: 1.0,
            value_factor: 1.0,
            overflow: ptr::null_mut(),
            value_epsilon: self.value_norm_epsilon.map_or(-1.0, f32::abs),
            rotation: RopeTable::params(self.rope.as_ref(), stream, layout.key_size)?,
            growth,
            growth_period: check::count("the period of the queries' growth", period)?,
        })
    }

    /// The same heads, turning by any coordinates that the batch has.
    pub(super) fn in_batch(
        &self,
        stream: &Stream,
        heads: params::Heads,
        batch: &Batch,
    ) -> Result<params::Heads> {
        let mut rotation = heads.rotation;
        if let Some((axes, places)) =
            self.rope.as_ref().and_then(RopeTable::axes).zip(batch.coordinates())
        {
            (rotation.axes, rotation.coordinates) =
                (stream.early_pointer(axes)?, stream.early_pointer(places)?);
        }
        Ok(params::Heads { rotation, ..heads })
    }

    /// The norms that take all of a row's query heads or key heads together, if there are any.
    pub(super) fn whole_norms(
        &self,
        stream: &Stream,
        heads: params::Heads,
        layout: KvLayout,
    ) -> Result<Option<params::NormPartsParams>> {
        let features = [heads.query_heads, layout.heads].map(|heads| heads * layout.key_size);
        let [queries, keys] = self.norms(stream, features, |size| size != layout.key_size)?;
        let norms = [queries, if heads.keys.is_null() { NormWeight::NONE } else { keys }];
        let params = params::NormPartsParams {
            rows: heads.queries,
            norms,
            features,
            stride: heads.query_stride,
        };
        Ok(norms.iter().any(|norm| !norm.weight.is_null()).then_some(params))
    }

    /// Those of queries and keys, if their size is wanted. It must then be that of `sizes`.
    fn norms(
        &self,
        stream: &Stream,
        sizes: [u32; 2],
        is_wanted: impl Fn(u32) -> bool,
    ) -> Result<[params::Norm; 2]> {
        let [query, key] = [&self.query_norm, &self.key_norm]
            .map(|norm| norm.as_ref().filter(|it| is_wanted(it.features())));
        Ok([
            NormWeight::params(query, stream, sizes[0])?,
            NormWeight::params(key, stream, sizes[1])?,
        ])
    }
}

pub(super) fn fused_width(query_heads: u32, layout: KvLayout) -> u32 {
    query_heads * layout.key_size + layout.heads * (layout.key_size + layout.value_size)
}
