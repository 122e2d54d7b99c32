use std::ops::Range;

use mircuda::{DeviceBuffer, MemoryPool, Stream};

use super::moment::Moment;
use crate::check::Operand;
use crate::{Error, Result, StagedBuffer, check, params};

/// The shape, padded so that the sequences after it are aligned.
const SHAPE_WORDS: usize = 4;
const SEQUENCE_WORDS: usize = size_of::<params::Sequence>() / 4;

/// One sequence of a [`Batch`].
#[derive(Clone, Copy, Debug)]
pub struct BatchSequence<'a> {
    /// Its tokens in this step, which are its last.
    pub rows: usize,
    /// All its tokens, those of this step included.
    pub length: usize,
    /// Its pages in order, from the [first that the batch reaches](BatchReach::first_page) on.
    pub pages: &'a [u32],
}

impl BatchSequence<'_> {
    /// Takes one row of a decode batch, and touches no page and no output.
    pub const PADDING: Self = Self { rows: 0, length: 0, pages: &[] };
}

/// Which pages of its sequences a [`Batch`] lists. The default is all, in one column.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BatchReach {
    /// With a window and the most rows of a step, pages that lie before the window of a sequence's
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
        let entries = max_sequences.saturating_mul(SEQUENCE_WORDS).saturating_add(SHAPE_WORDS);
        pages.saturating_mul(self.columns).saturating_add(entries).saturating_mul(size_of::<u32>())
    }
}

/// Where the sequences of a step lie in the rows and in the KV pages. Every layer reads the same.
///
/// The sequences' rows follow each other. If none has more than one, it is a decode batch, and a
/// graph captured with it replays with any later decode batch of that size or less. A replay with
/// a batch that it cannot serve makes the next synchronization fail.
#[derive(Debug)]
pub struct Batch {
    /// The shape, the sequences, the payload, and then the page numbers in use: one copy brings them all.
    words: StagedBuffer<u32>,
    page_size: usize,
    max_sequences: usize,
    max_pages: usize,
    payload_len: usize,
    reach: BatchReach,
    shape: Shape,
    /// Its sequences, as kernels see them.
    entries: Vec<params::Sequence>,
    ends: Option<DeviceBuffer<u32>>,
    coordinates: Option<DeviceBuffer<u32>>,
    uploaded: Moment,
}

#[derive(Clone, Copy, Debug, Default)]
struct Shape {
    sequences: u32,
    rows: u32,
    longest: usize,
    decoding: u32,
    is_decode: bool,
}

impl Batch {
    /// Allocates for `max_sequences` of `max_pages` each, and for `payload_len` words of the
    /// caller's own, which ride along in the same copy.
    pub fn new(
        pool: &MemoryPool,
        stream: &Stream,
        page_size: usize,
        max_sequences: usize,
        max_pages: usize,
        payload_len: usize,
    ) -> Result<Self> {
        let sizes = [page_size, max_sequences, max_pages];
        Self::reaching(pool, stream, sizes, payload_len, BatchReach::default())
    }

    /// Like [`new`](Self::new), for some of the pages or several columns of them.
    pub fn reaching(
        pool: &MemoryPool,
        stream: &Stream,
        [page_size, max_sequences, max_pages]: [usize; 3],
        payload_len: usize,
        reach: BatchReach,
    ) -> Result<Self> {
        check::count("the longest sequence", max_pages.saturating_mul(page_size))?;
        check::count("the size of a batch", max_sequences)?;
        check::count("the number of columns", reach.columns)?;
        check::count("the window", reach.window.map_or(1, |(window, _)| window))?;
        let words = reach.bytes(page_size, max_sequences, max_pages) / size_of::<u32>();
        let len = check::count("the words of a batch", words.saturating_add(payload_len))?;
        Ok(Self {
            words: StagedBuffer::new(pool, stream, len as usize)?,
            page_size,
            max_sequences,
            max_pages,
            payload_len,
            reach,
            shape: Shape::default(),
            entries: Vec::new(),
            ends: None,
            coordinates: None,
            uploaded: Moment::default(),
        })
    }

    /// Enqueues the copy of a new step. A step that is refused changes nothing.
    pub fn upload(
        &mut self,
        stream: &Stream,
        sequences: &[BatchSequence],
        payload: &[u32],
    ) -> Result<()> {
        let shape = self.check(sequences)?;
        check::at_most("the length of the payload", payload.len(), self.payload_len)?;
        let (payload_start, pages_start) = (self.payload_start(), self.pages_start());
        let listed: Vec<_> = sequences.iter().map(|sequence| self.listed(sequence)).collect();
        let len = pages_start + listed.iter().map(Range::len).sum::<usize>();
        let mut all = Vec::with_capacity(sequences.len());

        self.words.upload(stream, len, |words| {
            // Unused entries are padding, in case a graph of a larger batch replays.
            words[..pages_start].fill(0);
            words[..3].copy_from_slice(&[shape.sequences, shape.rows, shape.decoding]);
            words[payload_start..][..payload.len()].copy_from_slice(payload);
            let (entries, pages) = words.split_at_mut(pages_start);
            let mut entries = entries[SHAPE_WORDS..payload_start].chunks_mut(SEQUENCE_WORDS);
            let (mut first_row, mut used) = (0, 0);
            for ((sequence, listed), entry) in sequences.iter().zip(listed).zip(&mut entries) {
                let (rows, length) = (sequence.rows as u32, sequence.length as u32);
                let first_page = (used as u32).wrapping_sub(listed.start as u32);
                let described = params::Sequence { first_row, rows, length, first_page };
                entry.copy_from_slice(bytemuck::cast_slice(&[described]));
                pages[used..][..listed.len()].copy_from_slice(&sequence.pages[..listed.len()]);
                first_row += if shape.is_decode { 1 } else { rows };
                used += listed.len();
                all.push(described);
            }
            entries.for_each(|padding| padding[0] = first_row);
            Ok::<_, Error>(())
        })?;
        (self.shape, self.entries, self.uploaded) = (shape, all, Moment::now());
        (self.ends, self.coordinates) = (None, None);
        Ok(())
    }

    /// Until the next upload, lets each row see the keys before its position in `ends`, where
    /// attention [looks ahead](super::AttentionSettings::looks_ahead). They are uploaded through `room`.
    ///
    /// A row always sees its own key, and none past its sequence. Refuses ends that fall from one
    /// row of a sequence to the next.
    pub fn set_ends(
        &mut self,
        stream: &Stream,
        ends: &[u32],
        room: &mut StagedBuffer<u32>,
    ) -> Result<()> {
        let (expected, actual) = (self.rows(), ends.len());
        if actual != expected {
            return Err(Error::Length { operand: "ends", expected, actual });
        }
        let is_first =
            |row| self.entries.binary_search_by_key(&row, |it| it.first_row as usize).is_ok();
        let falls = |&row: &usize| ends[row] < ends[row - 1] && !is_first(row);
        if let Some(row) = (1..actual).find(falls) {
            let expected = format_args!("at least the {} of the row before", ends[row - 1]);
            check::require(false, "the end of a row's keys", ends[row], expected)?;
        }
        self.ends = Some(room.write(stream, ends)?);
        Ok(())
    }

    /// Until the next upload, gives each row three coordinates, for a RoPE [with axes](crate::RopeTable::with_axes).
    pub fn set_coordinates(&mut self, coordinates: DeviceBuffer<u32>) -> Result<()> {
        Operand("coordinates", &coordinates).has_shape(self.shape.rows, 3)?;
        self.coordinates = Some(coordinates);
        Ok(())
    }

    pub(super) fn coordinates(&self) -> Option<&DeviceBuffer<u32>> {
        self.coordinates.as_ref()
    }

    pub(crate) fn entries(&self) -> &[params::Sequence] {
        &self.entries
    }

    /// Which of its sequences' pages it lists.
    pub fn reach(&self) -> BatchReach {
        self.reach
    }

    pub(super) fn ends(&self) -> Option<&DeviceBuffer<u32>> {
        self.ends.as_ref()
    }

    /// The payload in device memory. Words that the last upload did not give are zero.
    pub fn payload(&self) -> Result<DeviceBuffer<u32>> {
        Ok(self.words.device().view(self.payload_start()..self.pages_start())?)
    }

    /// The rows of the last upload, padding included.
    pub fn rows(&self) -> usize {
        self.shape.rows as usize
    }

    /// The sequences of the last upload, padding included.
    pub fn sequences(&self) -> usize {
        self.shape.sequences as usize
    }

    /// The tokens of its longest sequence.
    pub fn longest(&self) -> usize {
        self.shape.longest
    }

    /// Whether none of its sequences has more than one row.
    pub fn is_decode(&self) -> bool {
        self.shape.is_decode
    }

    /// Its sequences of one row. A decode batch counts its padding, which a replay may fill.
    pub(super) fn decoding(&self) -> u32 {
        self.shape.decoding
    }

    pub(super) fn uploaded(&self) -> Moment {
        self.uploaded
    }

    pub(crate) fn page_size(&self) -> usize {
        self.page_size
    }

    fn payload_start(&self) -> usize {
        SHAPE_WORDS + self.max_sequences * SEQUENCE_WORDS
    }

    fn pages_start(&self) -> usize {
        self.payload_start() + self.payload_len
    }

    /// The entries that it takes of the list that a sequence would have without a window.
    fn listed(&self, &BatchSequence { rows, length, .. }: &BatchSequence) -> Range<usize> {
        if self.reach.is_state {
            return 0..length.min(1) * self.reach.columns;
        }
        let first = self.reach.first_page(length - rows, self.page_size);
        first * self.reach.columns..length.div_ceil(self.page_size) * self.reach.columns
    }

    fn check(&self, sequences: &[BatchSequence]) -> Result<Shape> {
        check::at_most("the number of sequences", sequences.len(), self.max_sequences)?;
        for sequence @ &BatchSequence { rows, length, pages } in sequences {
            check::at_most("a sequence's length", length, self.max_pages * self.page_size)?;
            check::at_most("a sequence's number of new tokens", rows, length)?;
            let needed = self.listed(sequence).len();
            let expected = format_args!("at least {needed}, for {length} tokens");
            check::require(
                pages.len() >= needed,
                "a sequence's number of pages",
                pages.len(),
                expected,
            )?;
        }
        let tokens = sequences.iter().map(|sequence| sequence.length).sum();
        check::at_most("the number of tokens in all sequences", tokens, 1 << 31)?;
        let is_decode = sequences.iter().all(|sequence| sequence.rows <= 1);
        let rows = sequences.iter().map(|sequence| if is_decode { 1 } else { sequence.rows }).sum();
        let decoding = sequences.iter().filter(|sequence| is_decode || sequence.rows == 1);
        Ok(Shape {
            sequences: sequences.len() as u32,
            rows: check::count("the number of rows", rows)?,
            longest: sequences.iter().map(|sequence| sequence.length).max().unwrap_or(0),
            decoding: decoding.count() as u32,
            is_decode,
        })
    }

    /// The sequences and one `column` of their pages, for a kernel that takes the batch's own page
    /// size, and whose rows look back over a `window`.
    pub(crate) fn lists(
        &self,
        stream: &Stream,
        window: Option<usize>,
        column: usize,
    ) -> Result<params::Batch> {
        check::require(!self.reach.is_state, "the batch", "one of states", "one of tokens")?;
        check::at_most("the column of the pages", column, self.reach.columns - 1)?;
        let reached = self.reach.window.map_or(usize::MAX, |(window, _)| window);
        check::at_most("the window over this batch", window.unwrap_or(usize::MAX), reached)?;
        self.params(stream, column)
    }

    /// The sequences, and `count` columns of their states' pages from `first` on.
    pub(crate) fn state_lists(
        &self,
        stream: &Stream,
        first: usize,
        count: usize,
    ) -> Result<params::Batch> {
        check::require(self.reach.is_state, "the batch", "one of tokens", "one of states")?;
        check::at_most(
            "the columns of a state's pages",
            first.saturating_add(count),
            self.reach.columns,
        )?;
        self.params(stream, first)
    }

    fn params(&self, stream: &Stream, column: usize) -> Result<params::Batch> {
        check::count("the number of sequences in the batch", self.shape.sequences as usize)?;
        let words = stream.pointer(self.words.device())?;
        Ok(params::Batch {
            sequences: words.wrapping_add(SHAPE_WORDS).cast(),
            pages: words.wrapping_add(self.pages_start() + column),
            uploaded: words.cast(),
            fault: stream.context().fault_flag(),
            count: self.shape.sequences,
            rows: self.shape.rows,
            decoding: self.shape.decoding,
            columns: self.reach.columns as u32,
        })
    }
}
