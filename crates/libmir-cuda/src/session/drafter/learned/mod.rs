//! The drafters of checkpoints: a model's own head, one that is published apart, or a second model.
//!
//! Every pass runs all rows of the step's tails, with stand-ins for the drafts that are still to come. That
//! costs little more than one row a sequence, and so drafters need no batches of their own.

mod block;
mod chain;
mod parts;
mod tasks;

pub(in crate::session) use parts::Learned;
