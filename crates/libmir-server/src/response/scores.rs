//! Log-probabilities, in the shape of each endpoint.

use libmir_models::text::Tokenizer;
use libmir_runtime::backend::{LogProbabilities, TokenLogProbability};
use serde::Serialize;
use serde_json::{Map, Value};

use super::pieces::{self, Pieces};
use crate::error::{Error, Result};

/// JSON has no infinity, and this is what OpenAI writes for it.
const IMPOSSIBLE: f32 = -9999.0;

/// A token of an answer, with its figures.
pub type Scored = (u32, LogProbabilities);

/// The memory of one, in a vector that may be half empty.
pub fn scored_bytes(top_tokens: usize) -> usize {
    2 * size_of::<Scored>() + top_tokens * size_of::<TokenLogProbability>()
}

pub fn for_chat(scored: Vec<Scored>, tokenizer: &Tokenizer) -> Pieces {
    let content = column(scored, tokenizer, Position::new);
    pieces::object(&Map::new(), [("content", content)])
}

/// Moves `offset` past the tokens' characters.
pub fn for_text(scored: Vec<Scored>, tokenizer: &Tokenizer, offset: &mut usize) -> Result<Pieces> {
    let mut columns = Columns::default();
    for (token, figures) in &scored {
        let chosen = Score::new(*token, figures.chosen, tokenizer)?;
        columns.text_offset.push(*offset);
        *offset += chosen.bytes.iter().filter(|&&byte| starts_character(byte)).count();
        columns.token_logprobs.push(chosen.logprob);
        columns.tokens.push(chosen.token);
    }
    let top = column(scored, tokenizer, |scored, tokenizer| {
        let Position { chosen, top_logprobs } = Position::new(scored, tokenizer)?;
        let top = top_logprobs.into_iter().chain([chosen]);
        Ok(Value::from_iter(top.map(|score| (score.token, score.logprob))))
    });
    Ok(pieces::object(&columns, [("top_logprobs", top)]))
}

#[derive(Serialize)]
struct Position {
    #[serde(flatten)]
    chosen: Score,
    top_logprobs: Vec<Score>,
}

#[derive(Default, Serialize)]
struct Columns {
    tokens: Vec<String>,
    token_logprobs: Vec<f32>,
    text_offset: Vec<usize>,
}

#[derive(Serialize)]
struct Score {
    token: String,
    logprob: f32,
    bytes: Vec<u8>,
}

impl Position {
    fn new((token, figures): &Scored, tokenizer: &Tokenizer) -> Result<Self> {
        let top = figures.top.iter();
        let top = top.map(|best| Score::new(best.token, best.log_probability, tokenizer));
        let chosen = Score::new(*token, figures.chosen, tokenizer)?;
        Ok(Self { chosen, top_logprobs: top.collect::<Result<_>>()? })
    }
}

impl Score {
    /// Part of a character is spelled as OpenAI does: `bytes:\xe2\x80`.
    fn new(token: u32, log_probability: f32, tokenizer: &Tokenizer) -> Result<Self> {
        let bytes = tokenizer.token_bytes(token).map_err(Error::internal)?;
        let token = match str::from_utf8(&bytes) {
            Ok(text) => text.into(),
            Err(_) => format!("bytes:{}", bytes.escape_ascii()),
        };
        Ok(Self { token, logprob: log_probability.max(IMPOSSIBLE), bytes })
    }
}

/// A list with an item for each token.
fn column<T: Serialize + 'static>(
    scored: Vec<Scored>,
    tokenizer: &Tokenizer,
    item: fn(&Scored, &Tokenizer) -> Result<T>,
) -> Pieces {
    let tokenizer = tokenizer.clone();
    pieces::list(scored.into_iter().map(move |scored| pieces::value(item(&scored, &tokenizer))))
}

fn starts_character(byte: u8) -> bool {
    !(0x80..0xc0).contains(&byte)
}
