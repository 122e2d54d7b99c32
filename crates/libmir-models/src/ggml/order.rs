//! The ways in which a converter moves the rows or the columns of a tensor.

/// From index `first` on, runs of `run` indices fill grids of `[lines, cells]`, one grid after another.
/// Each grid is stored transposed.
#[derive(Clone, Copy)]
pub(crate) struct Order {
    pub(crate) first: usize,
    pub(crate) run: usize,
    pub(crate) grid: [usize; 2],
}

impl Order {
    /// Whether it arranges `len` indices.
    pub(crate) fn fits(self, len: usize) -> bool {
        let size = self.run * self.grid[0] * self.grid[1];
        size > 0 && len.checked_sub(self.first).is_some_and(|moved| moved.is_multiple_of(size))
    }

    /// Where an index is stored.
    pub(super) fn stored(self, index: usize) -> usize {
        let Self { first, run, grid: [lines, cells] } = self;
        let Some(moved) = index.checked_sub(first) else { return index };
        let place = moved / run % (lines * cells);
        index - place * run + (place % cells * lines + place / cells) * run
    }

    /// Whether it moves only whole groups of this size.
    pub(super) fn keeps(self, group_size: usize) -> bool {
        self.first.is_multiple_of(group_size) && self.run.is_multiple_of(group_size)
    }

    /// Puts stored items in order. Each stands for `span` indices, which must stay together.
    pub(super) fn restore<T: Copy>(self, span: usize, items: &mut [T]) {
        let (stored, first, run) = (items.to_vec(), self.first / span, self.run / span);
        for (start, items) in (first..).step_by(run).zip(items[first..].chunks_mut(run)) {
            items.copy_from_slice(&stored[self.stored(start * span) / span..][..run]);
        }
    }
}
