/// Whether a family has a feature.
#[derive(Clone, Copy)]
pub(super) enum Switch {
    Off,
    On,
    Setting(&'static str),
}
