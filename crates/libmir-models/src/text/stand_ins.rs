//! Characters that stand for others, and so mark them as a user's.

use std::{borrow::Cow, collections::BTreeMap};

/// The character that each stand-in stands for. The default has none.
#[derive(Clone, Debug, Default)]
pub(super) struct StandIns(pub(super) BTreeMap<char, char>);

impl StandIns {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The character that `character` stands for, or else itself.
    pub(super) fn real(&self, character: char) -> char {
        self.0.get(&character).copied().unwrap_or(character)
    }

    pub(super) fn reveal<'a>(&self, stored: &'a str) -> Revealed<'a> {
        let mut revealed = Revealed { real: stored.into(), stored, ends: Vec::new() };
        if self.is_empty() || stored.is_ascii() {
            return revealed;
        }
        let mut real = String::with_capacity(stored.len());
        for (at, character) in stored.char_indices() {
            real.push(self.real(character));
            if !real.ends_with(character) {
                revealed.ends.push((real.len(), at + character.len_utf8()));
            }
        }
        Revealed { real: real.into(), ..revealed }
    }
}

/// A text that is searched as what it stands for, and cut with its stand-ins in place.
pub(super) struct Revealed<'a> {
    pub(super) real: Cow<'a, str>,
    stored: &'a str,
    /// Where each stand-in ends, in the real text and in the stored one.
    ends: Vec<(usize, usize)>,
}

impl<'a> Revealed<'a> {
    /// The stored form of `part`, which is a slice of [`real`](Self::real).
    pub(super) fn stored(&self, part: &str) -> &'a str {
        let start = part.as_ptr().addr() - self.real.as_ptr().addr();
        &self.stored[self.stored_offset(start)..self.stored_offset(start + part.len())]
    }

    fn stored_offset(&self, offset: usize) -> usize {
        let before = &self.ends[..self.ends.partition_point(|&(end, _)| end <= offset)];
        before.last().map_or(offset, |(real, stored)| stored + offset - real)
    }
}
