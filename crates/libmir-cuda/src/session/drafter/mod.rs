//! A session's drafter. Before the model runs it guesses the step's drafts, and afterwards it takes in the rows.
//!
//! `interface` has the trait, `rows` and `slots` what its methods are given, and `lookup` and `learned` the two
//! implementations that come with the crate.

mod interface;
mod learned;
mod lookup;
mod rows;
mod slots;

pub use interface::DeviceDrafter;
pub(super) use learned::Learned;
pub(super) use lookup::Lookup;
pub use rows::StepRows;
pub use slots::DraftSlots;
pub(super) use slots::{Observer, Placer};
