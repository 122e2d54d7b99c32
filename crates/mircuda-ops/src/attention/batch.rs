use std::iter;

use mircuda::{DeviceBuffer, MemoryPool, Stream};

use super::KvLayout;
use super::moment::Moment;
use crate::{Error, Result, StagedBuffer, check, params};

const SEQUENCE_WORDS: usize = size_of::<params::Sequence>() / 4;

/// One sequence of a [`Batch`].
#[derive(Clone, Copy, Debug)]
pub struct BatchSequence<'a> {
    /// Its tokens in this step, which are its last.
    pub rows: usize,
    /// All its tokens, those of this step included.
    pub length: usize,
    /// Its pages, in order.
    pub pages: &'a [u32],
}

impl BatchSequence<'_> {
    /// Takes one row of a decode batch, and touches no page and no output.
    pub const PADDING: Self = Self { rows: 0, length: 0, pages: &[] };
}

/// Where the sequences of a step lie in the rows and in the KV pages. Every layer reads the same.
///
/// The sequences' rows follow each other. If none has more than one, it is a decode batch, and a
/// graph captured with it replays with any later decode batch of that size or less.
#[derive(Debug)]
pub struct Batch {
    /// The sequences, the payload, and then the page numbers in use: one copy brings them all.
    words: StagedBuffer<u32>,
    page_size: usize,
    max_sequences: usize,
    max_pages: usize,
    payload_len: usize,
    shape: Shape,
    ends: Option<DeviceBuffer<u32>>,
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
        check::count("the longest sequence", max_pages.saturating_mul(page_size))?;
        let per_sequence = max_sequences.saturating_mul(max_pages + SEQUENCE_WORDS);
        check::count("the size of a batch", max_sequences)?;
        let len = check::count("the words of a batch", per_sequence.saturating_add(payload_len))?;
        let words = StagedBuffer::new(pool, stream, len as usize)?;
        Ok(Self {
            words,
            page_size,
            max_sequences,
            max_pages,
            payload_len,
            shape: Shape::default(),
            ends: None,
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
        let (page_size, payload_start, pages_start) =
            (self.page_size, self.payload_start(), self.pages_start());
        let used_pages = |sequence: &BatchSequence| sequence.length.div_ceil(page_size);
        let len = pages_start + sequences.iter().map(used_pages).sum::<usize>();

        self.words.upload(stream, len, |words| {
            words[payload_start..pages_start].fill(0);
            words[payload_start..][..payload.len()].copy_from_slice(payload);
            let (mut first_row, mut first_page) = (0, 0);
            // Unused entries are padding, in case a graph of a larger batch replays.
            let padded = sequences.iter().chain(iter::repeat(&BatchSequence::PADDING));
            for (index, sequence) in padded.take(payload_start / SEQUENCE_WORDS).enumerate() {
                let (rows, length) = (sequence.rows as u32, sequence.length as u32);
                let entry = params::Sequence { first_row, rows, length, first_page };
                words[index * SEQUENCE_WORDS..][..SEQUENCE_WORDS]
                    .copy_from_slice(bytemuck::cast_slice(&[entry]));
                let pages = &sequence.pages[..used_pages(sequence)];
                words[pages_start + first_page as usize..][..pages.len()].copy_from_slice(pages);
                first_row += if shape.is_decode { 1 } else { rows };
                first_page += pages.len() as u32;
            }
            Ok::<_, Error>(())
        })?;
        (self.shape, self.ends, self.uploaded) = (shape, None, Moment::now());
        Ok(())
    }

    /// Until the next upload, lets each row see the keys before its position in `ends`, where
    /// attention [looks ahead](super::AttentionSettings::looks_ahead). Ends must not fall within a
    /// sequence. A row always sees its own key, and none past its sequence.
    pub fn set_ends(&mut self, ends: DeviceBuffer<u32>) -> Result<()> {
        check::Operand("ends", &ends).has_shape(self.shape.rows, 1)?;
        self.ends = Some(ends);
        Ok(())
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
        self.max_sequences * SEQUENCE_WORDS
    }

    fn pages_start(&self) -> usize {
        self.payload_start() + self.payload_len
    }

    fn check(&self, sequences: &[BatchSequence]) -> Result<Shape> {
        check::at_most("the number of sequences", sequences.len(), self.max_sequences)?;
        for &BatchSequence { rows, length, pages } in sequences {
            check::at_most("a sequence's length", length, self.max_pages * self.page_size)?;
            check::at_most("a sequence's number of new tokens", rows, length)?;
            let needed = length.div_ceil(self.page_size);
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

    pub(super) fn params(&self, stream: &Stream, layout: KvLayout) -> Result<params::Batch> {
        let page_size = layout.page_size as usize;
        check::require(
            self.page_size == page_size,
            "the batch's page size",
            self.page_size,
            page_size,
        )?;
        self.lists(stream)
    }

    /// The sequences and their pages, for a kernel that takes the batch's own page size.
    pub(crate) fn lists(&self, stream: &Stream) -> Result<params::Batch> {
        check::count("the number of sequences in the batch", self.shape.sequences as usize)?;
        let words = stream.pointer(self.words.device())?;
        Ok(params::Batch {
            sequences: words.cast(),
            pages: words.wrapping_add(self.pages_start()),
            fault: stream.context().fault_flag(),
            count: self.shape.sequences,
            rows: self.shape.rows,
        })
    }
}
