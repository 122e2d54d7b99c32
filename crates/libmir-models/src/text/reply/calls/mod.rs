//! Reads a reply's calls of tools, and gives their arguments as JSON while they arrive.
//!
//! Each reader takes what it can decide from the front of its input, and leaves the rest for a later
//! turn. So the result is the same however the text is cut.

mod json;
mod object;
mod output;
mod pieces;
mod reader;
mod tags;
mod value;

pub(super) use pieces::MAX_BLANK_BYTES;
pub(in crate::text) use reader::Calls;
pub(super) use reader::Reader;

/// Where a reader stands, once it has taken all that it can.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Progress {
    Waiting,
    Done,
    /// The input goes on with something else than it reads.
    Failed,
}
