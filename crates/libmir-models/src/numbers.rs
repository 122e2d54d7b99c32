//! The small floating-point types. Encoding rounds to the nearest value, ties to even, saturates,
//! and has no branches, so that loops over it vectorize.

use half::f16;

pub(crate) const FP4_MAX: f32 = 6.0;
pub(crate) const FP8_MAX: f32 = 448.0;

const FP4: Minifloat = Minifloat { bits: 4, mantissa_bits: 1, bias: 1, max: FP4_MAX };
const FP8: Minifloat = Minifloat { bits: 8, mantissa_bits: 3, bias: 7, max: FP8_MAX };
/// Indexed by a whole byte, which spares a bounds check.
static FP4_VALUES: [f32; 256] = FP4.values();
static FP8_VALUES: [f32; 256] = FP8.values();

const F32_MANTISSA_BITS: u32 = 23;
const F32_BIAS: u32 = 127;

struct Minifloat {
    bits: u32,
    mantissa_bits: u32,
    bias: u32,
    max: f32,
}

impl Minifloat {
    /// The value of each code. Those past the maximum are NaN.
    const fn values(&self) -> [f32; 256] {
        let (half, steps) = (1 << (self.bits - 1), 1 << self.mantissa_bits);
        let mut values = [f32::NAN; 256];
        let mut code = 0;
        while code < half {
            let magnitude = if code < steps {
                code as f32 * self.least_normal() / steps as f32
            } else {
                f32::from_bits((code + self.rebias()) << self.dropped_bits())
            };
            if magnitude <= self.max {
                (values[code as usize], values[(code + half) as usize]) = (magnitude, -magnitude);
            }
            code += 1;
        }
        values
    }

    #[inline(always)]
    fn encode(&self, value: f32) -> u8 {
        let magnitude = if value.abs() < self.max { value.abs() } else { self.max };
        let (bits, dropped) = (magnitude.to_bits(), self.dropped_bits());
        let rounded = (bits + (1 << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
        let code = if magnitude < self.least_normal() {
            round(magnitude * ((1 << self.mantissa_bits) as f32 / self.least_normal()))
        } else {
            rounded.wrapping_sub(self.rebias())
        };
        (code | value.to_bits() >> 31 << (self.bits - 1)) as u8
    }

    const fn least_normal(&self) -> f32 {
        f32::from_bits((F32_BIAS + 1 - self.bias) << F32_MANTISSA_BITS)
    }

    const fn dropped_bits(&self) -> u32 {
        F32_MANTISSA_BITS - self.mantissa_bits
    }

    /// Turns a normal code into the leading bits of its f32.
    const fn rebias(&self) -> u32 {
        (F32_BIAS - self.bias) << self.mantissa_bits
    }
}

#[inline]
pub(crate) fn from_fp4(code: u8) -> f32 {
    FP4_VALUES[usize::from(code)]
}

#[inline]
pub(crate) fn from_fp8(code: u8) -> f32 {
    FP8_VALUES[usize::from(code)]
}

pub(crate) fn from_e8m0(code: u8) -> f32 {
    match code {
        0 => f32::MIN_POSITIVE / 2.0,
        u8::MAX => f32::NAN,
        _ => f32::from_bits(u32::from(code) << F32_MANTISSA_BITS),
    }
}

#[inline]
pub(crate) fn to_fp4(value: f32) -> u8 {
    FP4.encode(value)
}

#[inline]
pub(crate) fn to_fp8(value: f32) -> u8 {
    FP8.encode(value)
}

/// The code of the least normal power of two that is at least `value`; NaN's code if none is.
pub(crate) fn to_e8m0_above(value: f32) -> u8 {
    value.abs().to_bits().div_ceil(1 << F32_MANTISSA_BITS).clamp(1, u8::MAX.into()) as u8
}

/// The nearest whole number to a `value` in `0..2^22`. Adding 2^23 leaves it in the mantissa.
#[inline(always)]
pub(crate) fn round(value: f32) -> u32 {
    const SHIFTER: f32 = (1 << F32_MANTISSA_BITS) as f32;
    (value + SHIFTER).to_bits().wrapping_sub(SHIFTER.to_bits())
}

/// Drops the bits that BF16 lacks, which rounds towards zero.
pub(crate) fn bf16_towards_zero(value: f32) -> f32 {
    f32::from_bits(value.to_bits() & 0xffff_0000)
}

/// The nearest BF16 value that is no closer to zero.
pub(crate) fn bf16_away_from_zero(value: f32) -> f32 {
    bf16_towards_zero(f32::from_bits(value.to_bits().saturating_add(0xffff)))
}

/// The same among F16 values.
pub(crate) fn f16_away_from_zero(value: f32) -> f32 {
    let nearest = f16::from_f32(value);
    f16::from_bits(nearest.to_bits() + u16::from(nearest.to_f32().abs() < value.abs())).to_f32()
}
