//! What a family either fixes or leaves to a setting.

/// Whether a family has a feature.
#[derive(Clone, Copy)]
pub(super) enum Switch {
    Off,
    On,
    Setting(&'static str),
}

#[derive(Clone, Copy)]
pub(super) enum Factor {
    /// 1, except that scores are divided by the square root of the head size.
    Usual,
    Fixed(f32),
    /// The usual one times a setting.
    Times(&'static str),
    /// A function of a setting, if that is set.
    Setting(&'static str, fn(f32) -> f32),
}
