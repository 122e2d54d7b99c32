use std::iter::repeat;
use std::ops::Range;

use mircuda::{DeviceBuffer, MemoryPool, Stream};

use super::reach::{BatchReach, SEQUENCE_WORDS, SHAPE_WORDS, TAIL_WORDS};
use super::sequences::{BatchSequence, Padding, Shape, Tail};
use crate::check::Operand;
use crate::moment::Moment;
use crate::{Error, Result, StagedBuffer, check, params};

/// Where the sequences of a step lie in the rows and in the KV pages. Every layer reads the same.
///
/// The sequences' rows follow each other. If none has more than one, it is a decode batch, and a
/// graph captured with it replays with any later decode batch of that size or less. A replay with
/// a batch that it cannot serve makes the next synchronization fail.
#[derive(Debug)]
pub struct Batch {
    /// The shape, the sequences, their tails, the payload, and then the page numbers in use: one copy brings them all.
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
        self.upload_all(stream, (sequences, &[]), None, payload)
    }

    /// Like [`upload`](Self::upload), for a step with drafts. Sequences past the `tails` have the default.
    pub fn upload_with_tails(
        &mut self,
        stream: &Stream,
        sequences: &[BatchSequence],
        tails: &[Tail],
        padding: Option<Padding>,
    ) -> Result<()> {
        self.upload_all(stream, (sequences, tails), padding, &[])
    }

    fn upload_all(
        &mut self,
        stream: &Stream,
        (sequences, tails): (&[BatchSequence], &[Tail]),
        padding: Option<Padding>,
        payload: &[u32],
    ) -> Result<()> {
        let both = sequences.iter().zip(tails.iter().copied().chain(repeat(Tail::default())));
        both.clone()
            .try_for_each(|(sequence, tail)| self.check(sequence, tail, padding.is_some()))?;
        check::at_most("the number of sequences", sequences.len(), self.max_sequences)?;
        check::at_most("the length of the payload", payload.len(), self.payload_len)?;
        let mut shape = Shape::of(sequences, padding)?;
        let (tails_start, payload_start, pages_start) =
            (self.tails_start(), self.payload_start(), self.pages_start());
        let listed: Vec<_> = both.clone().map(|(it, tail)| self.listed(it, tail)).collect();
        let len = pages_start + listed.iter().map(Range::len).sum::<usize>();
        let mut all = Vec::with_capacity(sequences.len());

        self.words.upload(stream, len, |words| {
            // Unused entries are padding, in case a graph of a larger batch replays.
            words[..pages_start].fill(0);
            let Shape { sequences, rows, decoding, width, .. } = shape;
            words[..SHAPE_WORDS].copy_from_slice(&[sequences, rows, decoding, width]);
            words[payload_start..][..payload.len()].copy_from_slice(payload);
            let (entries, rest) = words.split_at_mut(tails_start);
            let (ends, pages) = rest.split_at_mut(pages_start - tails_start);
            let entries = entries[SHAPE_WORDS..].chunks_mut(SEQUENCE_WORDS);
            let mut entries = entries.zip(ends.chunks_mut(TAIL_WORDS));
            let (mut first_row, mut used) = (0, 0);
            for (((sequence, tail), listed), (entry, end)) in both.zip(listed).zip(&mut entries) {
                let [rows, length, drafts, slack] =
                    [sequence.rows, sequence.length, tail.drafts, tail.slack].map(|it| it as u32);
                let first_page = (used as u32).wrapping_sub(listed.start as u32);
                let described = params::Sequence { first_row, rows, length, first_page };
                let (first_choice, first_kept) = (shape.choices, shape.kept);
                entry.copy_from_slice(bytemuck::cast_slice(&[described]));
                end.copy_from_slice(bytemuck::cast_slice(&[params::Tail {
                    drafts,
                    first_choice,
                    first_kept,
                    slack,
                }]));
                pages[used..][..listed.len()].copy_from_slice(&sequence.pages[..listed.len()]);
                first_row += if shape.is_decode { 1 } else { rows };
                shape.choices += drafts + u32::from(rows > 0 || padding.is_none());
                shape.kept += drafts + drafts.min(1);
                used += listed.len();
                all.push(described);
            }
            entries.for_each(|(entry, end)| (entry[0], end[1]) = (first_row, shape.choices));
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

    /// Whether any of its sequences has drafts.
    pub fn has_drafts(&self) -> bool {
        self.shape.kept > 0
    }

    /// Whether it is a decode batch, or [padded](Padding).
    pub(crate) fn is_short(&self) -> bool {
        self.is_decode() || self.shape.width > 1
    }

    /// Its sequences of one row, or all of a short batch: a replay may fill its padding.
    pub(super) fn decoding(&self) -> u32 {
        self.shape.decoding
    }

    /// Its rows that choose a token. A short batch counts its padding.
    pub(crate) fn choices(&self) -> u32 {
        if self.is_short() { self.shape.rows } else { self.shape.choices }
    }

    /// The rows of its tails that have drafts.
    pub(crate) fn kept_rows(&self) -> u32 {
        self.shape.kept
    }

    /// Its sequences and their tails, for a kernel that moves them within their slack.
    pub(crate) fn entries_mut(
        &mut self,
        stream: &Stream,
    ) -> Result<(*mut params::Sequence, *mut params::Tail)> {
        let words = stream.pointer_mut(&mut self.words.device().view(..)?)?;
        Ok((words.wrapping_add(SHAPE_WORDS).cast(), words.wrapping_add(self.tails_start()).cast()))
    }

    pub(crate) fn uploaded(&self) -> Moment {
        self.uploaded
    }

    pub(crate) fn page_size(&self) -> usize {
        self.page_size
    }

    fn tails_start(&self) -> usize {
        SHAPE_WORDS + self.max_sequences * SEQUENCE_WORDS
    }

    fn payload_start(&self) -> usize {
        self.tails_start() + self.max_sequences * TAIL_WORDS
    }

    fn pages_start(&self) -> usize {
        self.payload_start() + self.payload_len
    }

    /// The entries that it takes of the list that a sequence would have without a window.
    fn listed(
        &self,
        &BatchSequence { rows, length, .. }: &BatchSequence,
        tail: Tail,
    ) -> Range<usize> {
        if self.reach.is_state {
            return 0..length.min(1) * self.reach.columns;
        }
        let first = self.reach.first_page(length - rows - tail.slack, self.page_size);
        first * self.reach.columns..length.div_ceil(self.page_size) * self.reach.columns
    }

    fn check(&self, sequence: &BatchSequence, tail: Tail, is_padded: bool) -> Result<()> {
        let BatchSequence { rows, length, pages } = *sequence;
        check::at_most("a sequence's length", length, self.max_pages * self.page_size)?;
        check::at_most("a sequence's number of new tokens", rows, length)?;
        check::at_most("a sequence's number of drafts", tail.drafts, rows.saturating_sub(1))?;
        if is_padded && self.reach.is_state {
            check::at_most(
                "the rows of a sequence in a padded batch of states",
                rows,
                tail.drafts + 1,
            )?;
        }
        check::at_most("a sequence's slack", tail.slack, length - rows)?;
        let needed = self.listed(sequence, tail).len();
        let expected = format_args!("at least {needed}, for {length} tokens");
        check::require(pages.len() >= needed, "a sequence's number of pages", pages.len(), expected)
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

    /// The token in each slot of its pages: `[pages, page_size]`.
    pub(crate) fn token_ids(
        &self,
        stream: &Stream,
        ids: &DeviceBuffer<u32>,
    ) -> Result<params::TokenIds> {
        let size = self.page_size;
        check::require(size.is_power_of_two(), "the page size", size, "a power of two")?;
        check::count("the number of token ids", ids.len())?;
        let page_count = Operand("token_ids", ids).rows(size as u32)?;
        Ok(params::TokenIds { ids: stream.pointer(ids)?, page_count, page_shift: size.ilog2() })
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

    /// For a kernel that reads no pages but those of this `column`.
    pub(crate) fn params(&self, stream: &Stream, column: usize) -> Result<params::Batch> {
        check::count("the number of sequences in the batch", self.shape.sequences as usize)?;
        let words = stream.early_pointer(self.words.device())?;
        Ok(params::Batch {
            sequences: words.wrapping_add(SHAPE_WORDS).cast(),
            tails: words.wrapping_add(self.tails_start()).cast(),
            pages: words.wrapping_add(self.pages_start() + column),
            uploaded: words.cast(),
            fault: stream.context().fault_flag(),
            count: self.shape.sequences,
            rows: self.shape.rows,
            decoding: self.shape.decoding,
            width: self.shape.width,
            columns: self.reach.columns as u32,
        })
    }
}
