//! What a batch is made of.

use crate::{Result, check, params};

/// One sequence of a [`Batch`](super::Batch).
#[derive(Clone, Copy, Debug)]
pub struct BatchSequence<'a> {
    /// Its tokens in this step, which are its last.
    pub rows: usize,
    /// All its tokens, those of this step included.
    pub length: usize,
    /// Its pages in order, from the [first that the batch reaches](super::BatchReach::first_page) on.
    pub pages: &'a [u32],
}

impl BatchSequence<'_> {
    /// Takes one row of a decode batch, and touches no page and no output.
    pub const PADDING: Self = Self { rows: 0, length: 0, pages: &[] };
}

/// The end of a sequence whose last rows, or whose last step's, may be taken back.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tail {
    /// How many of its rows are drafts. They and the row before them each choose a token.
    pub drafts: usize,
    /// How far a [`Verdict`](crate::Verdict) may move its rows back. Its pages begin with those that they
    /// reach from there.
    pub slack: usize,
}

/// The size of a batch whose sequences have a few rows each. A graph that is captured with it replays with
/// any batch of as many sequences and the same padding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Padding {
    /// All its rows. Those after the sequences' touch no page.
    pub rows: usize,
    /// The most rows of a sequence: 2 to 16.
    pub width: usize,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Shape {
    pub sequences: u32,
    pub rows: u32,
    pub longest: usize,
    pub decoding: u32,
    pub width: u32,
    pub is_decode: bool,
    /// The rows of all tails, and of those with drafts.
    pub choices: u32,
    pub kept: u32,
}

impl Shape {
    /// All but the tails.
    pub fn of(sequences: &[BatchSequence], padding: Option<Padding>) -> Result<Self> {
        let tokens = sequences.iter().map(|sequence| sequence.length).sum();
        check::at_most("the number of tokens in all sequences", tokens, 1 << 31)?;
        let widest = sequences.iter().map(|sequence| sequence.rows).max().unwrap_or(0);
        let is_decode = widest <= 1 && padding.is_none();
        let rows = sequences.iter().map(|sequence| if is_decode { 1 } else { sequence.rows }).sum();
        let padded = padding.unwrap_or(Padding { rows, width: 1 });
        if let Some(Padding { width, .. }) = padding {
            let is_valid = (widest.max(2)..=params::MAX_BATCH_WIDTH as usize).contains(&width);
            check::require(
                is_valid,
                "the padded width",
                width,
                "2 to 16, and at least each sequence's rows",
            )?;
            check::at_most("the number of rows", rows, padded.rows)?;
        }
        let is_short = |it: &&BatchSequence| is_decode || padding.is_some() || it.rows == 1;
        Ok(Self {
            sequences: sequences.len() as u32,
            rows: check::count("the number of rows", padded.rows)?,
            longest: sequences.iter().map(|sequence| sequence.length).max().unwrap_or(0),
            decoding: sequences.iter().filter(is_short).count() as u32,
            width: padded.width as u32,
            is_decode,
            ..Self::default()
        })
    }
}
