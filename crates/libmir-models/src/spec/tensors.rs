//! Names the tensors of a checkpoint.

use std::ops::Range;

use super::bank::{BankSlice, Outputs, without_index};
use super::rank::InputShare;

/// A linear layer: `weight * x + bias`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ProjectionSpec {
    /// One row for each output feature.
    pub weight: MatrixSpec,
    /// One element for each row of `weight`.
    pub bias: Option<VectorSpec>,
    /// The rows that are its own, if the weight fuses several projections.
    pub share: Option<RowShare>,
    pub(crate) inputs: Option<InputShare>,
}

/// Some rows of a matrix: the same run in each of its equal blocks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RowShare {
    /// The rows of a block.
    pub block: usize,
    /// The run within it.
    pub rows: Range<usize>,
}

/// RMSNorm: `x / sqrt(mean(x * x) + epsilon) * (offset + weight)`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct NormSpec {
    /// The elements that it normalizes together.
    pub size: usize,
    /// The stored weights. Without them, they count as zero.
    pub weight: Option<VectorSpec>,
    /// Added to the mean square.
    pub epsilon: f32,
    /// Added to each stored weight, by [`norm_weights`](crate::Checkpoint::norm_weights).
    pub offset: f32,
    pub(crate) ranks: usize,
}

/// Names a two-dimensional tensor, or one expert's part of a tensor that stacks them all.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MatrixSpec {
    /// The name in the checkpoint. That of a part goes on with its index, as in `[3, 0::2]`.
    pub name: String,
    /// Output features.
    pub rows: usize,
    /// Input features.
    pub columns: usize,
    pub(crate) slice: Option<BankSlice>,
}

/// Names a one-dimensional tensor, or one expert's part of a tensor that stacks them all.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct VectorSpec {
    /// The name in the checkpoint. That of a part goes on with its index, as in `[3, 0::2]`.
    pub name: String,
    /// Elements.
    pub len: usize,
    pub(crate) slice: Option<BankSlice>,
}

impl ProjectionSpec {
    /// A projection of `[outputs, inputs]`, whose bias, if it has one, is named after its weight.
    pub fn new(weight: impl Into<String>, shape: [usize; 2], has_bias: bool) -> Self {
        let weight = weight.into();
        let bias = has_bias.then(|| VectorSpec::new(sibling_name(&weight, "bias"), shape[0]));
        Self { weight: MatrixSpec::new(weight, shape), bias, share: None, inputs: None }
    }

    /// The projections that it fuses. Its rows are blocks, each with so many rows of each in turn.
    pub fn split<const N: usize>(&self, sizes: [usize; N]) -> [Self; N] {
        let (block, mut end) = (sizes.iter().sum(), 0);
        sizes.map(|size| {
            end += size;
            Self { share: Some(RowShare { block, rows: end - size..end }), ..self.clone() }
        })
    }

    /// The runs of its weight's rows that give its output features, in their order.
    pub fn runs(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let all = self.weight.rows;
        let RowShare { block, rows } =
            self.share.clone().unwrap_or(RowShare { block: all, rows: 0..all });
        (0..all).step_by(block.max(1)).map(move |start| start + rows.start..start + rows.end)
    }

    /// The width of its output.
    pub fn output_features(&self) -> usize {
        self.runs().map(|run| run.len()).sum()
    }

    /// Whether it has only one rank's inputs, so that its output is a term of a sum across ranks. The first
    /// rank alone has the bias.
    pub fn is_partial(&self) -> bool {
        self.inputs.is_some()
    }

    /// Which those are. An [input scale](crate::InputScale) by token or by group is that of all ranks' inputs.
    pub fn input_share(&self) -> Option<InputShare> {
        self.inputs
    }
}

impl NormSpec {
    /// A norm that multiplies by the tensor `weight` as it is.
    pub fn new(weight: impl Into<String>, size: usize, epsilon: f32) -> Self {
        Self { size, weight: Some(VectorSpec::new(weight, size)), epsilon, offset: 0.0, ranks: 1 }
    }

    /// A norm that has no weights.
    pub fn weightless(size: usize, epsilon: f32) -> Self {
        Self { size, weight: None, epsilon, offset: 1.0, ranks: 1 }
    }

    /// The ranks over which the mean square runs, each with `size` elements. It is 1 but for a part's norm
    /// over all heads.
    pub fn ranks(&self) -> usize {
        self.ranks
    }

    /// Whether that is more than one, so that they must exchange their sums.
    pub fn is_shared(&self) -> bool {
        self.ranks > 1
    }
}

impl MatrixSpec {
    /// A matrix that is stored by itself.
    pub fn new(name: impl Into<String>, [rows, columns]: [usize; 2]) -> Self {
        Self { name: name.into(), rows, columns, slice: None }
    }

    /// `rows * columns`.
    pub fn elements(&self) -> u64 {
        self.rows as u64 * self.columns as u64
    }
}

impl VectorSpec {
    /// A vector that is stored by itself.
    pub fn new(name: impl Into<String>, len: usize) -> Self {
        Self { name: name.into(), len, slice: None }
    }
}

/// The name of a tensor that belongs with `weight`. A module `m` has `m.weight`, `m.bias` and
/// `m.weight_scale`, while a bare parameter `p` has `p`, `p_bias` and `p_scale`.
pub(crate) fn sibling_name(weight: &str, part: &str) -> String {
    match (weight.strip_suffix(".weight"), part.strip_prefix("weight")) {
        (Some(module), _) => format!("{module}.{part}"),
        (None, Some(suffix)) => format!("{weight}{suffix}"),
        (None, None) => format!("{weight}_{part}"),
    }
}

impl ProjectionSpec {
    /// Number `index` of the `count` projections of its shape that its tensors stack, as for experts.
    #[must_use]
    pub fn of_stack(self, index: usize, count: usize) -> Self {
        let outputs = Outputs::all(self.weight.rows);
        self.sliced(BankSlice { experts: count, expert: index, outputs, transposed: false })
    }

    /// Turns the names of two banks into those of one expert's parts of them.
    pub(crate) fn sliced(mut self, slice: BankSlice) -> Self {
        let index = slice.index(self.weight.rows);
        self.weight.name += &index;
        self.weight.slice = Some(slice);
        if let Some(bias) = &mut self.bias {
            bias.name += &index;
            bias.slice = Some(slice);
        }
        self
    }
}

impl MatrixSpec {
    /// The name of the tensor that holds the matrix.
    pub(crate) fn stored_name(&self) -> &str {
        without_index(&self.name)
    }

    /// Where the matrix's rows lie among those that are stored with them.
    pub(crate) fn outputs(&self) -> Outputs {
        self.slice.map_or(Outputs::all(self.rows), |slice| slice.outputs)
    }
}
