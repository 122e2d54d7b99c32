//! A session's drafter. Before the model runs it guesses the step's drafts, and afterwards it takes in the rows.
//!
//! Every pass runs all rows of the step's tails, with stand-ins for the drafts that are still to come. That
//! costs little more than one row a sequence, and so drafters need no batches of their own.

mod block;
mod chain;
mod guess;
mod parts;

pub(super) use parts::Drafter;
