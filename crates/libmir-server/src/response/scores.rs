//! Log-probabilities, in the shape of each endpoint.

use libmir_models::text::{Result, Tokenizer};
use libmir_runtime::backend::LogProbabilities;
use serde::Serialize;
use serde_json::{Map, Value};

/// JSON has no infinity, and this is what OpenAI writes for it.
const IMPOSSIBLE: f32 = -9999.0;

#[derive(Serialize)]
#[serde(untagged)]
pub enum Scores {
    Chat { content: Vec<Position> },
    Text(Columns),
}

#[derive(Serialize)]
pub struct Position {
    #[serde(flatten)]
    chosen: Score,
    top_logprobs: Vec<Score>,
}

#[derive(Default, Serialize)]
pub struct Columns {
    tokens: Vec<String>,
    token_logprobs: Vec<f32>,
    top_logprobs: Vec<Map<String, Value>>,
    text_offset: Vec<usize>,
}

#[derive(Serialize)]
struct Score {
    token: String,
    logprob: f32,
    bytes: Vec<u8>,
}

impl Scores {
    pub fn for_chat(scored: &[(u32, LogProbabilities)], tokenizer: &Tokenizer) -> Result<Self> {
        let positions = scored.iter().map(|scored| Position::new(scored, tokenizer));
        Ok(Self::Chat { content: positions.collect::<Result<_>>()? })
    }

    /// Moves `offset` past the tokens' characters.
    pub fn for_text(
        scored: &[(u32, LogProbabilities)],
        tokenizer: &Tokenizer,
        offset: &mut usize,
    ) -> Result<Self> {
        let mut columns = Columns::default();
        for scored in scored {
            let Position { chosen, top_logprobs } = Position::new(scored, tokenizer)?;
            let top = top_logprobs.iter().chain([&chosen]);
            let top = top.map(|score| (score.token.clone(), score.logprob.into()));
            columns.top_logprobs.push(top.collect());
            columns.text_offset.push(*offset);
            *offset += chosen.bytes.iter().filter(|&&byte| starts_character(byte)).count();
            columns.token_logprobs.push(chosen.logprob);
            columns.tokens.push(chosen.token);
        }
        Ok(Self::Text(columns))
    }
}

impl Position {
    fn new((token, figures): &(u32, LogProbabilities), tokenizer: &Tokenizer) -> Result<Self> {
        let top = figures.top.iter();
        let top = top.map(|best| Score::new(best.token, best.log_probability, tokenizer));
        let chosen = Score::new(*token, figures.chosen, tokenizer)?;
        Ok(Self { chosen, top_logprobs: top.collect::<Result<_>>()? })
    }
}

impl Score {
    /// Part of a character is spelled as OpenAI does: `bytes:\xe2\x80`.
    fn new(token: u32, log_probability: f32, tokenizer: &Tokenizer) -> Result<Self> {
        let bytes = tokenizer.token_bytes(token)?;
        let token = match str::from_utf8(&bytes) {
            Ok(text) => text.into(),
            Err(_) => format!("bytes:{}", bytes.escape_ascii()),
        };
        Ok(Self { token, logprob: log_probability.max(IMPOSSIBLE), bytes })
    }
}

fn starts_character(byte: u8) -> bool {
    !(0x80..0xc0).contains(&byte)
}
