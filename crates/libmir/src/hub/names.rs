//! Names that become paths in the cache, and so must not lead out of it.

use std::fmt;

/// The default revision.
pub(crate) const MAIN: &str = "main";

/// A model's name on the Hub: `owner/name`.
#[derive(Clone, Copy)]
pub(crate) struct ModelId<'a> {
    pub owner: &'a str,
    pub name: &'a str,
}

impl<'a> ModelId<'a> {
    /// Reads an id, and the tag that may follow it behind a colon.
    pub fn parse(source: &'a str) -> Option<(Self, Option<&'a str>)> {
        let (id, tag) = source.split_once(':').map_or((source, None), |(id, tag)| (id, Some(tag)));
        let (owner, name) = id.split_once('/')?;
        (is_word(owner) && is_word(name) && tag != Some("")).then_some((Self { owner, name }, tag))
    }
}

impl fmt::Display for ModelId<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.owner, self.name)
    }
}

/// Whether `text` can be an owner, a model, a commit or an etag.
pub(super) fn is_word(text: &str) -> bool {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    !text.is_empty() && !text.starts_with(['.', '-']) && text.chars().all(allowed)
}

/// Whether `path`, a file or a revision, stays inside the folder that it is joined to.
pub(super) fn stays_inside(path: &str) -> bool {
    path.split('/').all(|part| !matches!(part, "" | "." | ".."))
}

pub(super) fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

pub(super) fn is_commit(revision: &str) -> bool {
    is_hex(revision, 40)
}
