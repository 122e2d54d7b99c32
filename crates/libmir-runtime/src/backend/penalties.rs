use crate::error::{Result, check_setting};

/// Checked penalties on the tokens that a sequence already holds.
///
/// Every back end applies them in this order, before a mask and before sampling:
///
/// 1. The logit of each token of the sequence, prompt included, is divided by `repetition` if it
///    is positive, and multiplied by it otherwise.
/// 2. A token that occurs `count` times after the prompt loses `presence + frequency * count`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Penalties {
    repetition: f32,
    presence: f32,
    frequency: f32,
}

impl Default for Penalties {
    /// Penalties that change nothing.
    fn default() -> Self {
        Self { repetition: 1.0, presence: 0.0, frequency: 0.0 }
    }
}

impl Penalties {
    /// A `repetition` of 1, and a `presence` and `frequency` of 0, change nothing.
    pub fn new(repetition: f32, presence: f32, frequency: f32) -> Result<Self> {
        let is_valid = repetition.is_finite() && repetition > 0.0;
        check_setting("the repetition penalty", repetition, is_valid, "finite and above 0")?;
        check_setting("the presence penalty", presence, presence.is_finite(), "finite")?;
        check_setting("the frequency penalty", frequency, frequency.is_finite(), "finite")?;
        Ok(Self { repetition, presence, frequency })
    }

    /// What scales the logit of a token that the sequence holds.
    pub const fn repetition(&self) -> f32 {
        self.repetition
    }

    /// What a token loses for occurring after the prompt.
    pub const fn presence(&self) -> f32 {
        self.presence
    }

    /// What a token loses for each time that it occurs after the prompt.
    pub const fn frequency(&self) -> f32 {
        self.frequency
    }

    /// Whether they leave every logit as it is.
    pub fn is_neutral(&self) -> bool {
        *self == Self::default()
    }
}
