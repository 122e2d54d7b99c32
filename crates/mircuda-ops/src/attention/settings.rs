use mircuda::DeviceBuffer;

use crate::params;

/// How queries weigh the keys that they see.
#[derive(Debug)]
#[non_exhaustive]
pub struct AttentionSettings {
    /// Multiplies the scores. It must be positive.
    pub scale: f32,
    /// How many positions a query sees, its own included. `None` is all of them.
    pub window: Option<usize>,
    /// Whether queries see as far as [`Batch::set_ends`](super::Batch::set_ends) says, and not only up to their
    /// own position.
    pub looks_ahead: bool,
    /// For each query head, an unscaled score that joins the softmax without a value.
    pub sinks: Option<DeviceBuffer<f32>>,
    /// Whether each row of input ends in a gate for each element of its output, whose sigmoid multiplies
    /// that. It takes one more launch.
    pub is_gated: bool,
    /// How many first keys no query sees, but for its own.
    pub skipped: usize,
    /// Any but the default needs a decode batch or a [padded](super::Padding) one, and no deterministic mode.
    pub sight: Sight,
}

impl AttentionSettings {
    /// Causal, with no window and no sinks.
    pub fn new(scale: f32) -> Self {
        Self {
            scale,
            window: None,
            looks_ahead: false,
            sinks: None,
            is_gated: false,
            skipped: 0,
            sight: Sight::Causal,
        }
    }
}

/// How far a sequence's new rows see.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u32)]
pub enum Sight {
    /// Each up to itself.
    #[default]
    Causal = params::SIGHT_CAUSAL,
    /// Each up to the last.
    Whole = params::SIGHT_WHOLE,
    /// Each takes the position of the first, and sees only the keys before it.
    Earlier = params::SIGHT_EARLIER,
}
