use serde::Deserialize;

/// How long a model should reason. A template gets the nearest level that it knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs, reason = "the levels are OpenAI's, from the least to the most")]
pub enum Effort {
    /// Turns reasoning off, where the template has a switch for it.
    None,
    Minimal,
    Low,
    Medium,
    High,
    Xhigh,
    Max,
}

impl Effort {
    const NAMES: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

    /// The names of the levels that a template `takes`. One that takes them all does not check, and is
    /// taken to know the three usual ones and those that it `spells`.
    pub(super) fn known(
        takes: impl Fn(&str) -> bool,
        spells: impl Fn(&str) -> bool,
    ) -> Vec<&'static str> {
        let mut known = Vec::from_iter(Self::NAMES.into_iter().filter(|name| takes(name)));
        if known.len() == Self::NAMES.len() {
            known.retain(|name| ["low", "medium", "high"].contains(name) || spells(name));
        }
        known
    }

    /// The nearest of the `known` names, and of two the higher.
    pub(super) fn nearest(self, known: &[&str]) -> Option<&'static str> {
        let levels =
            Self::NAMES.into_iter().enumerate().rev().filter(|(_, name)| known.contains(name));
        let levels = levels.filter(|&(level, _)| level > 0 || self == Self::None);
        levels.min_by_key(|&(level, _)| level.abs_diff(self as usize)).map(|(_, name)| name)
    }
}
