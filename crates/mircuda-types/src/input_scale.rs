/// How a product's inputs are rounded to FP8.
///
/// An input `x` under the scale `s` counts as `e4m3(x / s) * s`. That rounds to the nearest E4M3 value,
/// with ties to even, and saturates at ±448. Inputs that are all zero stay zero.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum InputScale {
    /// One scale for all inputs, from a calibration. It is finite and positive.
    Fixed(f32),
    /// One for each row: its largest magnitude over 448.
    Token,
    /// The same for each [`GROUP_SIZE`](Self::GROUP_SIZE) columns of a row. The last group may be short.
    Group,
}

impl InputScale {
    /// The columns that share a scale under [`Group`](Self::Group).
    pub const GROUP_SIZE: usize = 128;
}
