//! Turns even draws into standard normal values.

use std::sync::LazyLock;

/// A draw of 16 bits picks one of these equally likely bins.
const BINS: usize = 1 << u16::BITS;
/// The widest step between BF16 values, as a share of them.
const BF16_STEP: f64 = 1.0 / 128.0;

/// The middle of each bin, or NaN where a bin is wider than a step of BF16: near zero and in the
/// tails, about one in 220.
pub(super) struct Bins(Box<[f32; BINS]>);

impl Bins {
    pub(super) fn get() -> &'static Self {
        static TABLE: LazyLock<Bins> = LazyLock::new(|| {
            let middles = (0..BINS).map(|bin| {
                let [low, middle] = [0.25, 0.5].map(|at| quantile((bin as f64 + at) / BINS as f64));
                if 4.0 * (middle - low) > BF16_STEP * middle.abs() {
                    f32::NAN
                } else {
                    middle as f32
                }
            });
            Bins(middles.collect::<Box<[f32]>>().try_into().expect("a value for each bin"))
        });
        &TABLE
    }

    /// A wide bin takes a second draw, so that values reach every exponent as often as they should.
    #[inline(always)]
    pub(super) fn value(&self, bin: u16, second_draw: impl FnOnce() -> u32) -> f32 {
        let middle = self.0[usize::from(bin)];
        if middle.is_nan() { within(bin, second_draw()) } else { middle }
    }
}

#[cold]
fn within(bin: u16, draw: u32) -> f32 {
    let share = (f64::from(draw) + 0.5) / (f64::from(u32::MAX) + 1.0);
    quantile((f64::from(bin) + share) / BINS as f64) as f32
}

/// The value below which the share `p` of a standard normal distribution lies. This is Acklam's
/// approximation, good to nine digits.
pub(crate) fn quantile(p: f64) -> f64 {
    const TAIL_SHARE: f64 = 0.024_25;
    #[rustfmt::skip]
    const CENTRE: [[f64; 6]; 2] = [
        [-39.696_830_286_653_76, 220.946_098_424_520_5, -275.928_510_446_968_7,
         138.357_751_867_269, -30.664_798_066_147_16, 2.506_628_277_459_239],
        [-54.476_098_798_224_06, 161.585_836_858_040_9, -155.698_979_859_886_6,
         66.801_311_887_719_72, -13.280_681_552_885_72, 1.0],
    ];
    #[rustfmt::skip]
    const TAIL: [[f64; 6]; 2] = [
        [-0.007_784_894_002_430_293, -0.322_396_458_041_136_5, -2.400_758_277_161_838,
         -2.549_732_539_343_734, 4.374_664_141_464_968, 2.938_163_982_698_783],
        [0.0, 0.007_784_695_709_041_462, 0.322_467_129_070_039_8,
         2.445_134_137_142_996, 3.754_408_661_907_416, 1.0],
    ];
    let ratio = |polynomials: [[f64; 6]; 2], x: f64| {
        let [above, below] = polynomials.map(|it| it.iter().fold(0.0, |sum, term| sum * x + term));
        above / below
    };
    let (offset, beyond) = (p - 0.5, p.min(1.0 - p));
    if beyond < TAIL_SHARE {
        ratio(TAIL, (-2.0 * beyond.ln()).sqrt()).copysign(offset)
    } else {
        offset * ratio(CENTRE, offset * offset)
    }
}
