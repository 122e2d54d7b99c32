use crate::params;

pub(super) const SHAPE_WORDS: usize = size_of::<params::BatchShape>() / 4;
pub(super) const SEQUENCE_WORDS: usize = size_of::<params::Sequence>() / 4;
pub(super) const TAIL_WORDS: usize = size_of::<params::Tail>() / 4;

/// Which pages of its sequences a [`Batch`](super::Batch) lists. The default is all, in one column.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BatchReach {
    /// With a window and the most rows and slack of a step, pages that lie before the window of a sequence's
    /// first row are left out.
    pub window: Option<(usize, usize)>,
    /// How many page numbers stand side by side for each page's worth of tokens. Each layer takes
    /// [its own](super::KvPages::with_column).
    pub columns: usize,
    /// Whether a sequence has one page in each column, however long it is.
    pub is_state: bool,
}

impl Default for BatchReach {
    fn default() -> Self {
        Self { window: None, columns: 1, is_state: false }
    }
}

impl BatchReach {
    /// Lists the `columns` pages of each sequence's [states](crate::StatePages).
    pub fn of_states(columns: usize) -> Self {
        Self { columns, is_state: true, ..Self::default() }
    }

    /// Sets [`window`](Self::window).
    #[must_use]
    pub fn with_window(self, window: usize, max_rows: usize) -> Self {
        Self { window: Some((window, max_rows)), ..self }
    }

    /// Sets [`columns`](Self::columns).
    #[must_use]
    pub fn with_columns(self, columns: usize) -> Self {
        Self { columns, ..self }
    }

    /// The first page that is listed for a sequence whose first row has this position.
    pub fn first_page(&self, position: usize, page_size: usize) -> usize {
        self.window.map_or(0, |(window, _)| (position + 1).saturating_sub(window) / page_size)
    }

    /// The device memory of a batch of up to `max_sequences`, of `max_pages` each.
    pub fn bytes(&self, page_size: usize, max_sequences: usize, max_pages: usize) -> usize {
        let all = max_sequences.saturating_mul(if self.is_state { 1 } else { max_pages });
        let pages = self.window.filter(|_| !self.is_state).map_or(all, |(window, rows)| {
            let each = window / page_size.max(1) + 3;
            all.min(max_sequences.saturating_mul(each).saturating_add(rows / page_size.max(1)))
        });
        let entries =
            max_sequences.saturating_mul(SEQUENCE_WORDS + TAIL_WORDS).saturating_add(SHAPE_WORDS);
        pages.saturating_mul(self.columns).saturating_add(entries).saturating_mul(size_of::<u32>())
    }
}
