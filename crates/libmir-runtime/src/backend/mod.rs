//! One step of a model, and the trait of the back ends that run it.

mod executor;
mod limits;
mod options;
mod sampling;
mod step;

pub use executor::{Executor, MAX_STEPS_IN_FLIGHT};
pub use limits::Limits;
pub use options::SessionOptions;
pub use sampling::{MAX_CANDIDATES, NO_TOKEN, Sampling, SamplingLogits};
pub use step::{Candidate, Input, Positions, Readback, SequenceStep, Step, StepOutput};
