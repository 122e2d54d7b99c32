//! Tokenizes a long text piece by piece, since a tokenizer takes over a hundred times the memory of
//! its text.
//!
//! A piece's last tokens may be wrong, for lack of what follows. So the next piece starts a little
//! before its end, at a place where both are shown to give the same tokens.

use anyhow::{Context, Result, ensure};

/// The sizes of the search, in bytes.
#[derive(Clone, Copy)]
pub struct Sizes {
    piece: usize,
    /// A piece with no place to cut is doubled, up to this size.
    max_piece: usize,
    /// How far before its end a piece is cut. Text further on is taken to change no token.
    overlap: usize,
}

pub const SIZES: Sizes = Sizes { piece: 256 << 10, max_piece: 8 << 20, overlap: 2 << 10 };

/// Some tokenizers put a space before a text, which the middle of one must not get. A character
/// before the piece takes that space, and its tokens are dropped. One of these will not join the piece.
const LEADS: [&str; 3] = ["", "\n", "0"];

/// The tokens that `encode` would give for the whole text.
pub fn encode(
    mut text: &str,
    sizes: Sizes,
    encode: impl Fn(&str) -> Result<Vec<u32>>,
) -> Result<Vec<u32>> {
    let after = |lead: &str, text: &str| -> Result<Option<Vec<u32>>> {
        let tokens = encode(&[lead, text].concat())?;
        Ok(tokens.strip_prefix(&encode(lead)?[..]).map(Vec::from))
    };
    let (mut tokens, mut lead, mut size) = (Vec::new(), "", sizes.piece);
    loop {
        let piece = &text[..text.floor_char_boundary(size)];
        let own = after(lead, piece)?.context("the tokens of a piece depend on its length")?;
        if piece.len() == text.len() {
            tokens.extend(own);
            return Ok(tokens);
        }
        let tail = piece.floor_char_boundary(piece.len() - sizes.overlap);
        // How a run of white space is split depends on how it ends.
        let is_open = piece[tail..].trim().is_empty() && size < sizes.max_piece;
        let cut = if is_open { None } else { find_cut(&piece[tail..], &own, after)? };
        if let Some(cut) = cut {
            tokens.extend(cut.before);
            (text, lead, size) = (&text[tail + cut.at..], cut.lead, sizes.piece);
        } else {
            ensure!(
                size < sizes.max_piece,
                "the text has {size} bytes that cannot be tokenized apart"
            );
            size *= 2;
        }
    }
}

struct Cut<'a> {
    at: usize,
    lead: &'static str,
    /// The piece's tokens up to here.
    before: &'a [u32],
}

/// A place in the first half of a piece's `tail`, from which the text alone gives the same tokens.
fn find_cut<'a>(
    tail: &str,
    tokens: &'a [u32],
    after: impl Fn(&str, &str) -> Result<Option<Vec<u32>>>,
) -> Result<Option<Cut<'a>>> {
    for at in (0..tail.len() / 2).filter(|&at| tail.is_char_boundary(at)) {
        for lead in LEADS {
            let rest = after(lead, &tail[at..])?.filter(|rest| !rest.is_empty());
            if let Some(before) = rest.and_then(|rest| tokens.strip_suffix(&rest[..])) {
                return Ok(Some(Cut { at, lead, before }));
            }
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::fs;

    use libmir_models::text::Tokenizer;

    use super::*;

    const SMALL: Sizes = Sizes { piece: 256, max_piece: 2048, overlap: 64 };

    fn tokenizers() -> Vec<Tokenizer> {
        let folders = fs::read_dir("../../fixtures/text").unwrap().map(|it| it.unwrap().path());
        let folders = folders.filter(|folder| folder.join("tokenizer.json").exists());
        Vec::from_iter(folders.map(|folder| Tokenizer::open(folder).unwrap()))
    }

    #[test]
    fn pieces_give_the_tokens_of_the_whole_and_stay_small() {
        let words =
            ["the", " quick", "fox", " ", "  ", "\n", "\n\n", "1234", "é", "e\u{301}", "🦀", "'s"];
        let mut random = fastrand::Rng::with_seed(1);
        let mixed: String = (0..3000).map(|_| words[random.usize(..words.len())]).collect();
        let runs =
            ["a", "7", " ", "\n", "中文", "the quick fox "].map(|run| run.repeat(4000 / run.len()));
        let gap = format!("a\n{}\nb", " ".repeat(700)).repeat(4);
        let tokenizers = tokenizers();
        assert!(tokenizers.len() > 1);
        for tokenizer in tokenizers {
            for text in runs.iter().chain([&mixed, &gap]) {
                let longest = Cell::new(0);
                let tokens = encode(text, SMALL, |piece| {
                    longest.set(piece.len().max(longest.get()));
                    Ok(tokenizer.encode_without_added_tokens(piece)?)
                });
                let whole = tokenizer.encode_without_added_tokens(text).unwrap();
                assert!(tokens.ok() == Some(whole), "{tokenizer:?}: {text:.20}");
                assert!(longest.get() <= SMALL.max_piece + 1);
            }
        }
    }

    #[test]
    fn a_text_with_no_place_to_cut_is_refused() {
        let length =
            |text: &str| Ok(Vec::from_iter((!text.is_empty()).then_some(text.len() as u32)));
        let error = encode(&"a".repeat(4000), SMALL, length).unwrap_err();
        assert_eq!(error.to_string(), "the text has 2048 bytes that cannot be tokenized apart");
    }
}
