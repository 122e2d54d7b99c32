//! An engine on a thread of its own, and the streams that come from it.

mod caller;
mod error;
mod job;
mod mailbox;
mod options;
mod status;
mod submission;
mod tally;
mod updates;
mod worker;

pub use caller::{EngineHandle, Reservation};
pub use error::HandleError;
pub use job::Job;
pub use mailbox::Update;
pub use options::{HandleOptions, StepReport};
pub use updates::Updates;
