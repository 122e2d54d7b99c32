//! Describes one rank's part of a decoder, and which rows and columns of the whole it consists of.

mod cutter;
mod decoder;
mod feed_forward;
mod mixers;

pub(crate) use self::cutter::{Columns, Cut, Cuts, Cutter, Reason};
