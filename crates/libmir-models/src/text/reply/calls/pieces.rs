//! Looks for a syntax's pieces at the start of a text.

/// After this much blank text, no marker is awaited any longer.
pub(in crate::text::reply) const MAX_BLANK_BYTES: usize = 256;

/// A greater one is a better match.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Match {
    No,
    /// The text ends too soon to tell.
    Maybe,
    /// They take so many bytes.
    Yes(usize),
}

/// Any piece may have blank text before it.
pub(super) fn follows(text: &str, pieces: &[&str]) -> Match {
    let mut rest = text;
    for piece in pieces.iter().filter(|piece| !piece.trim().is_empty()) {
        let blank = rest.bytes().take(MAX_BLANK_BYTES).take_while(u8::is_ascii_whitespace).count();
        match starts(&rest[blank..], piece) {
            Match::Yes(length) => rest = &rest[blank + length..],
            other => return other,
        }
    }
    Match::Yes(text.len() - rest.len())
}

pub(super) fn starts(text: &str, piece: &str) -> Match {
    match text {
        _ if text.starts_with(piece) => Match::Yes(piece.len()),
        _ if piece.starts_with(text) => Match::Maybe,
        _ => Match::No,
    }
}

/// The best match of any one of `pieces`.
pub(super) fn any_follows<'a>(text: &str, pieces: impl IntoIterator<Item = &'a str>) -> Match {
    pieces.into_iter().map(|piece| follows(text, &[piece])).fold(Match::No, Match::max)
}

/// Takes so many bytes from the front.
pub(super) fn take<'a>(input: &mut &'a str, length: usize) -> &'a str {
    let taken;
    (taken, *input) = input.split_at(length);
    taken
}
