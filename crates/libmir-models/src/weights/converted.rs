//! Tensors in GGML's types.

use std::{ops::Range, sync::Arc};

use safetensors::Dtype;

use super::tensor::{Data, Stored, Tensor};
use crate::ggml::Rows;

impl Tensor {
    /// The tensor of `shape` whose `rows` fill `bytes`. Codes are read as F32.
    pub(crate) fn converted(
        shape: Vec<usize>,
        rows: Rows,
        file: &Arc<Stored>,
        bytes: Range<usize>,
    ) -> Self {
        let (file, dtype) = (Arc::clone(file), rows.kind.dtype().unwrap_or(Dtype::F32));
        let data = match rows.are_plain() {
            true => Data::Mapped { file, bytes },
            false => Data::Converted { file, bytes, rows: rows.into() },
        };
        Self { shape, dtype, data }
    }

    /// How its bytes give its elements, if they are GGML's codes.
    pub(crate) fn coded_rows(&self) -> Option<&Rows> {
        match &self.data {
            Data::Converted { rows, .. } if rows.kind.dtype().is_none() => Some(rows),
            _ => None,
        }
    }
}
