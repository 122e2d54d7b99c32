use std::ptr;

use mircuda::{Stream, bf16};

use super::KvLayout;
use crate::{NormWeight, Result, RopeTable, params};

/// What happens to each head before attention: a norm, and then a rotation.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct HeadTransform {
    /// Normalizes each query head.
    pub query_norm: Option<NormWeight>,
    /// Normalizes each key head.
    pub key_norm: Option<NormWeight>,
    /// The epsilon of a weightless RMS norm of each value head.
    pub value_norm_epsilon: Option<f32>,
    /// Rotates queries and keys by their position.
    pub rope: Option<RopeTable>,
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
        Ok(params::Heads {
            queries: ptr::null_mut(),
            keys: ptr::null(),
            values: ptr::null(),
            query_heads: 0,
            query_stride: 0,
            key_stride: 0,
            value_stride: 0,
            query_norm: NormWeight::params(self.query_norm.as_ref(), stream, layout.key_size)?,
            key_norm: NormWeight::params(self.key_norm.as_ref(), stream, layout.key_size)?,
            spreads: 0,
            key_factor: 1.0,
            value_factor: 1.0,
            overflow: ptr::null_mut(),
            value_epsilon: self.value_norm_epsilon.map_or(-1.0, f32::abs),
            rotation: RopeTable::params(self.rope.as_ref(), stream, layout.key_size)?,
        })
    }
}

pub(super) fn fused_width(query_heads: u32, layout: KvLayout) -> u32 {
    query_heads * layout.key_size + layout.heads * (layout.key_size + layout.value_size)
}
