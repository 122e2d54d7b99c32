//! Quantized matrices in their canonical encodings, whatever they are read from.

mod bits;
mod blocks;
mod cut;
mod encoding;
mod mix;
mod noise;
mod packed;
mod quantization;
mod quantizer;
mod random_codes;
mod rows;
mod widened;

use std::{ops::Range, panic::RefUnwindSafe, sync::Arc};

use rayon::prelude::*;

pub(crate) use self::{
    cut::cut_encoding,
    encoding::{Layout, MIN_GROUP_SIZE, SUPPORTED_BITS},
    packed::{Codes, Floats, Offsets, Packed, Scales, ZeroPoints},
};
pub use self::{
    encoding::{AffineOffset, Encoding},
    quantization::Quantization,
    rows::{QuantizedRows, QuantizedRowsMut},
};
use crate::{
    InputScale, MatrixSpec,
    ggml::Rows,
    spec::Outputs,
    weights::{Noise, Tensor},
};

/// Rows for each parallel task: enough that transposed tensors are read in whole cache lines.
const TASK_ROWS: usize = 64;

/// A quantized matrix. Its rows are produced as they are read.
#[derive(Clone)]
pub(crate) struct Quantized {
    pub(crate) rows: usize,
    pub(crate) layout: Layout,
    pub(crate) input_scale: Option<InputScale>,
    source: Source,
}

#[derive(Clone)]
enum Source {
    /// Stored tensors, and which of their rows are the matrix.
    Packed(Box<Packed>, Outputs),
    /// A tensor of GGML's blocks, how they are read, and any order of their columns.
    Blocks(Box<Rows>, Tensor, Option<Arc<[u32]>>),
    /// Dense weights, which each read quantizes.
    Dense(Tensor),
    Random(Noise),
    View(Arc<dyn View>),
}

/// Gives rows that it takes from another matrix.
trait View: Send + Sync + RefUnwindSafe {
    fn column_order(&self) -> Option<&[u32]>;
    fn bytes(&self) -> u64;
    fn fill(&self, block: rows::Block);
}

impl Quantized {
    /// A matrix that a checkpoint stores quantized.
    pub(crate) fn packed(spec: &MatrixSpec, encoding: Encoding, packed: Packed) -> Self {
        let layout = Layout::new(encoding, spec.columns);
        let encoding = packed.stored_encoding(spec.outputs().stored, layout);
        Self::new(spec, encoding, Source::Packed(packed.into(), spec.outputs()))
    }

    /// A tensor of GGML's blocks, if it is that matrix and an encoding holds them.
    pub(crate) fn blocks(spec: &MatrixSpec, tensor: &Tensor) -> Option<Self> {
        let rows = tensor.coded_rows().filter(|_| tensor.shape == [spec.rows, spec.columns])?;
        let source =
            Source::Blocks(Box::new(*rows), tensor.clone(), rows.features().map(Arc::from));
        Some(Self::new(spec, rows.encoding()?, source))
    }

    /// The quantized form of a dense tensor. Random weights give way to random codes, unless their scales
    /// are nested, and so depend on each other.
    pub(crate) fn from_dense(spec: &MatrixSpec, encoding: Encoding, tensor: &Tensor) -> Self {
        let source = match tensor.noise() {
            Some(noise) if !matches!(encoding, Encoding::Nested { .. }) => Source::Random(noise),
            _ => Source::Dense(tensor.clone()),
        };
        Self::new(spec, encoding, source)
    }

    fn new(spec: &MatrixSpec, encoding: Encoding, source: Source) -> Self {
        Self {
            rows: spec.rows,
            layout: Layout::new(encoding, spec.columns),
            input_scale: None,
            source,
        }
    }

    pub(crate) fn with_input_scale(self, input_scale: Option<InputScale>) -> Self {
        Self { input_scale, ..self }
    }

    pub(crate) fn column_order(&self) -> Option<&[u32]> {
        match &self.source {
            Source::Packed(packed, _) => packed.column_order.as_deref(),
            Source::Blocks(_, _, order) => order.as_deref(),
            Source::View(view) => view.column_order(),
            _ => None,
        }
    }

    pub(crate) fn bytes(&self) -> u64 {
        match &self.source {
            Source::View(view) => view.bytes(),
            Source::Packed(packed, outputs) => packed.bytes() / (outputs.stored / self.rows) as u64,
            Source::Blocks(rows, ..) => rows.stored_bytes(self.rows * rows.columns) as u64,
            _ => self.layout.bytes(self.rows),
        }
    }

    pub(crate) fn read(&self, rows: Range<usize>) -> QuantizedRows {
        let mut out = QuantizedRows::zeroed(self.layout, rows.len());
        self.read_into(rows, out.lists());
        out
    }

    /// Overwrites all of `out`, whose lists must fit.
    pub(crate) fn read_into(&self, rows: Range<usize>, out: QuantizedRowsMut) {
        let blocks: Vec<_> = out.block(self.layout, rows).split(TASK_ROWS).collect();
        blocks.into_par_iter().for_each(|block| match &self.source {
            Source::Packed(packed, outputs) => packed.fill(*outputs, block),
            Source::Blocks(rows, tensor, _) => blocks::fill(rows, tensor.bytes(), block),
            Source::Dense(tensor) => quantizer::fill(tensor, block),
            Source::Random(source) => noise::fill(*source, block),
            Source::View(view) => view.fill(block),
        });
    }

    /// Passes `visit` each row's index in `rows` and its values, ordered by input feature.
    pub(crate) fn dequantize(&self, rows: Range<usize>, mut visit: impl FnMut(usize, &[f32])) {
        let columns = self.layout.columns;
        let (mut codes, mut values) = (vec![0; columns], vec![0.0; columns]);
        let mut reordered = self.column_order().map(|order| (order, vec![0.0; columns]));
        let mut quantized = self.read(rows.clone());
        for (index, row) in quantized.lists().block(self.layout, rows).split(1).enumerate() {
            row.dequantize(&mut codes, &mut values);
            let Some((order, features)) = &mut reordered else {
                visit(index, &values);
                continue;
            };
            for (&feature, &value) in order.iter().zip(&values) {
                features[feature as usize] = value;
            }
            visit(index, features);
        }
    }
}
