//! Log-probabilities, in the shape of each endpoint.

use libmir_models::text::Tokenizer;
use libmir_runtime::backend::{LogProbabilities, TokenLogProbability};
use serde::Serialize;
use serde_json::{Value, json};

use super::pieces::{self, Pieces};
use crate::error::{Error, Result};

/// JSON has no infinity, and this is what OpenAI writes for it.
const IMPOSSIBLE: f32 = -9999.0;

/// A token with its figures, of which a prompt's first has none.
pub type Scored = (u32, Option<LogProbabilities>);

/// The memory of one, in a vector that may be half empty.
pub fn scored_bytes(top_tokens: usize) -> usize {
    2 * size_of::<Scored>() + top_tokens * size_of::<TokenLogProbability>()
}

pub fn for_chat(scored: Vec<Scored>, tokenizer: &Tokenizer) -> Pieces {
    let content = column(scored, tokenizer, Position::new);
    pieces::object(&json!({"refusal": null}), [("content", content)])
}

/// Moves `offset` past the tokens' characters.
pub fn for_text(scored: Vec<Scored>, tokenizer: &Tokenizer, offset: &mut usize) -> Result<Pieces> {
    let mut columns = Columns::default();
    for (token, figures) in &scored {
        let chosen = Score::new(*token, figures.as_ref().map_or(0.0, |it| it.chosen), tokenizer)?;
        columns.text_offset.push(*offset);
        *offset += chosen.bytes.iter().filter(|&&byte| starts_character(byte)).count();
        columns.token_logprobs.push(figures.is_some().then_some(chosen.logprob));
        columns.tokens.push(chosen.token);
    }
    let top = column(scored, tokenizer, |scored, tokenizer| {
        let Some(Position { chosen, top_logprobs }) = Position::new(scored, tokenizer)? else {
            return Ok(Value::Null);
        };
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
    token_logprobs: Vec<Option<f64>>,
    text_offset: Vec<usize>,
}

#[derive(Serialize)]
struct Score {
    token: String,
    /// Wide, so that every writer gives the same digits: clients compare these for equality.
    logprob: f64,
    bytes: Vec<u8>,
}

impl Position {
    fn new((token, figures): &Scored, tokenizer: &Tokenizer) -> Result<Option<Self>> {
        let Some(figures) = figures else { return Ok(None) };
        let top = figures.top.iter();
        let top = top.map(|best| Score::new(best.token, best.log_probability, tokenizer));
        let chosen = Score::new(*token, figures.chosen, tokenizer)?;
        Ok(Some(Self { chosen, top_logprobs: top.collect::<Result<_>>()? }))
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
        Ok(Self { token, logprob: log_probability.max(IMPOSSIBLE).into(), bytes })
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
