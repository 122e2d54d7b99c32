//! A model's generation settings, and the requests that they make.

mod biases;
mod defaults;
mod fields;
mod overrides;
mod request;
mod settings;

pub use defaults::SamplingDefaults;
pub use overrides::{RequestOverrides, SamplingOverrides};
pub(super) use settings::GenerationSettings;
