//! Some rows and columns of a dense tensor, however that is stored.

use std::ops::Range;

use half::bf16;

use super::{
    runs::Runs,
    tensor::{Elements, Tensor},
};

struct Cut {
    whole: Tensor,
    /// The columns of the whole.
    width: usize,
    rows: Runs,
    columns: Range<usize>,
}

impl Tensor {
    /// A view of part of a matrix, which reads no other element.
    pub(crate) fn cut_matrix(&self, rows: Runs, columns: Range<usize>) -> Self {
        let (shape, width) = (vec![rows.len(), columns.len()], self.shape[1]);
        Self::computed(shape, self.dtype, Cut { whole: self.clone(), width, rows, columns })
    }

    /// The same for a vector.
    pub(crate) fn cut_vector(&self, elements: Runs) -> Self {
        let column = Cut { whole: self.clone(), width: 1, rows: elements, columns: 0..1 };
        Self::computed(vec![column.rows.len()], self.dtype, column)
    }
}

impl Cut {
    fn copy<T>(&self, first: usize, mut out: &mut [T], copy: fn(&Tensor, usize, &mut [T])) {
        let own_width = self.columns.len();
        let touched = first / own_width..(first + out.len()).div_ceil(own_width);
        let mut skipped = first % own_width;
        for run in self.rows.locate(touched) {
            // Whole rows lie back to back, and so are read together.
            let together = if own_width == self.width { run.len() } else { 1 };
            for row in run.step_by(together) {
                let count = out.len().min(together * own_width - skipped);
                let (piece, rest) = out.split_at_mut(count);
                copy(&self.whole, row * self.width + self.columns.start + skipped, piece);
                (out, skipped) = (rest, 0);
            }
        }
    }
}

impl Elements for Cut {
    fn copy_f32(&self, first: usize, out: &mut [f32]) {
        self.copy(first, out, Tensor::copy_f32);
    }

    fn copy_bf16(&self, first: usize, out: &mut [bf16]) {
        self.copy(first, out, Tensor::copy_bf16);
    }
}
