//! Rotary position embeddings, reduced to a list of frequencies and an amplitude.

use std::f64::consts::TAU;

/// How queries and keys are rotated by their position.
///
/// At position `p`, elements `i` and `i + rotary_size / 2` of a head turn by the angle
/// `p * frequencies[i]`, with cosine and sine multiplied by the amplitude. Elements from
/// `rotary_size` on pass through.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct RopeSpec {
    /// How many leading elements of a head turn. Even.
    pub rotary_size: usize,
    /// Pair `i` has the unscaled frequency `theta ^ (-2 i / rotary_size)`.
    pub theta: f32,
    /// How the frequencies are stretched for a longer context.
    pub scaling: RopeScaling,
    /// Whether pair `i` is elements `2 i` and `2 i + 1` instead.
    pub is_interleaved: bool,
    /// In a picture, how many pairs turn with a row's line, and how many with its column. Pairs take
    /// time, line and column in turn, and those left over take time.
    pub sections: Option<[usize; 2]>,
    /// Makes later queries longer.
    pub query_growth: Option<QueryGrowth>,
}

/// Multiplies a query by `1 + rate * ln(1 + floor(position / period))`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct QueryGrowth {
    /// How fast it grows.
    pub rate: f32,
    /// The tokens from one step to the next.
    pub period: usize,
}

/// How RoPE frequencies are stretched for a longer context than the model first trained on.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
#[allow(clippy::large_enum_variant, reason = "a model has one for each layer")]
pub enum RopeScaling {
    /// The frequencies stay as they are.
    None,
    /// All frequencies are slowed alike.
    Linear {
        /// Divides every frequency.
        factor: f32,
    },
    /// Low frequencies are slowed, high ones kept, and those between blended by frequency.
    Llama3 {
        /// Divides the low frequencies.
        factor: f32,
        /// A pair that turns less often than this in the original context is slowed in full.
        low_frequency_factor: f32,
        /// A pair that turns more often than this in the original context is kept.
        high_frequency_factor: f32,
        /// The context before stretching, in tokens.
        original_context: usize,
    },
    /// Low frequencies are slowed, high ones kept, and those between blended by index.
    Yarn {
        /// Divides the low frequencies.
        factor: f32,
        /// The context before stretching, in tokens.
        original_context: usize,
        /// A pair that turns more often than this in the original context is kept. Usually 32.
        beta_fast: f32,
        /// A pair that turns less often than this is slowed in full. Usually 1.
        beta_slow: f32,
        /// Whether the blended range is rounded outward to whole pairs. Usually true.
        truncate: bool,
        /// Multiplies cosine and sine. Usually `1 + 0.1 * ln(factor)`.
        amplitude: f32,
    },
    /// Only the highest frequencies are kept. The others are zero.
    Proportional {
        /// How many leading pairs turn.
        turning_pairs: usize,
        /// Divides their frequencies.
        factor: f32,
    },
    /// Each frequency is slowed by a factor of its own: LongRoPE, within its original context.
    PerPair {
        /// Divide the frequencies. Those past the last pair are unused.
        factors: [f32; Self::MAX_PAIRS],
        /// The longest sequence for which the factors hold, in tokens.
        original_context: usize,
        /// Multiplies cosine and sine.
        amplitude: f32,
    },
}

impl RopeScaling {
    /// The most pairs that may have factors of their own.
    pub const MAX_PAIRS: usize = 64;
}

impl RopeSpec {
    /// Describes the rotation of the first `rotary_size` elements of each head.
    pub fn new(rotary_size: usize, theta: f32, scaling: RopeScaling) -> Self {
        Self {
            rotary_size,
            theta,
            scaling,
            is_interleaved: false,
            sections: None,
            query_growth: None,
        }
    }

    /// The same, with no pair turning.
    #[must_use]
    pub fn unrotated(self) -> Self {
        Self { scaling: RopeScaling::Proportional { turning_pairs: 0, factor: 1.0 }, ..self }
    }

    /// With `sections`, the axis of each pair: 0 for time, 1 for the line and 2 for the column.
    pub fn axes(&self) -> Option<Vec<u8>> {
        let [lines, columns] = self.sections?;
        let axis =
            |pair: usize| if pair / 3 < [0, lines, columns][pair % 3] { pair % 3 } else { 0 };
        Some((0..self.rotary_size / 2).map(|pair| axis(pair) as u8).collect())
    }

    /// Radians for each position, one for each pair of elements.
    pub fn frequencies(&self) -> Vec<f32> {
        (0..self.rotary_size / 2).map(|pair| self.frequency(pair as f64) as f32).collect()
    }

    /// The factor on cosine and sine.
    pub fn amplitude(&self) -> f32 {
        match self.scaling {
            RopeScaling::Yarn { amplitude, .. } | RopeScaling::PerPair { amplitude, .. } => {
                amplitude
            }
            _ => 1.0,
        }
    }

    fn frequency(&self, pair: f64) -> f64 {
        let plain = f64::from(self.theta).powf(-2.0 * pair / self.rotary_size as f64);
        let slowed = |factor: f32, share: f64| plain * (1.0 - share + share / f64::from(factor));
        match self.scaling {
            RopeScaling::None => plain,
            RopeScaling::Linear { factor } => slowed(factor, 1.0),
            RopeScaling::PerPair { factors, .. } => {
                factors.get(pair as usize).map_or(plain, |&factor| slowed(factor, 1.0))
            }
            RopeScaling::Proportional { turning_pairs, factor } => {
                if pair < turning_pairs as f64 {
                    slowed(factor, 1.0)
                } else {
                    0.0
                }
            }
            RopeScaling::Llama3 {
                factor,
                low_frequency_factor: low,
                high_frequency_factor: high,
                original_context,
            } => {
                let turns = original_context as f64 * plain / TAU;
                slowed(factor, 1.0 - ramp(turns, low.into(), high.into()))
            }
            RopeScaling::Yarn {
                factor, original_context, beta_fast, beta_slow, truncate, ..
            } => {
                let mut low = self.pair_that_turns(beta_fast, original_context);
                let mut high = self.pair_that_turns(beta_slow, original_context);
                if truncate {
                    (low, high) = (low.floor(), high.ceil());
                }
                slowed(factor, ramp(pair, low.max(0.0), high.min(self.rotary_size as f64 - 1.0)))
            }
        }
    }

    /// The fractional index of the pair that makes `turns` turns in `context` positions.
    fn pair_that_turns(&self, turns: f32, context: usize) -> f64 {
        let inverse_frequency = context as f64 / (TAU * f64::from(turns));
        self.rotary_size as f64 / 2.0 * inverse_frequency.log(self.theta.into())
    }
}

/// Rises from 0 at `low` to 1 at `high`, and is a step where the two are equal.
fn ramp(x: f64, low: f64, high: f64) -> f64 {
    if low == high {
        return f64::from(x > low);
    }
    ((x - low) / (high - low)).clamp(0.0, 1.0)
}
