use super::{
    Detokenizer, Result, Tokenizer,
    reasoning::{Marker, Markers},
};

/// Whom a model's text is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Part {
    /// What the model writes for itself or for a tool.
    Reasoning,
    /// What it writes for the user.
    Answer,
}

/// Some text of a reply. It is never empty.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Piece {
    /// The part that the text continues.
    pub part: Part,
    /// The text, without markers and channel names.
    pub text: String,
}

/// Turns a reply into text as its tokens arrive, and tells reasoning from the answer.
///
/// It knows `<think>` blocks, the channels of gpt-oss and the thought channel of Gemma 4. One made
/// [`From`] a [`Detokenizer`] knows none, and takes all text for the answer.
#[derive(Clone, Debug)]
pub struct Splitter {
    detokenizer: Detokenizer,
    markers: Markers,
    state: State,
}

#[derive(Clone, Debug)]
enum State {
    In(Part),
    /// In the line that names the reasoning.
    Name,
    /// In a header, with its text so far.
    Header(String),
    /// In the blank lines before the answer.
    Gap,
}

impl From<Detokenizer> for Splitter {
    fn from(detokenizer: Detokenizer) -> Self {
        Self { detokenizer, markers: Markers::default(), state: State::In(Part::Answer) }
    }
}

impl Splitter {
    pub(super) fn new(tokenizer: &Tokenizer, prompt: &[u32]) -> Result<Self> {
        let markers = Markers::of(tokenizer);
        let mut tokens = prompt.iter().enumerate().rev();
        let last = tokens.find_map(|(at, &token)| Some((at, markers.get(token)?)));
        let mut splitter = Self { markers, ..tokenizer.detokenizer(&[])?.into() };

        // Some templates open the reasoning themselves. A marker inside a message opens nothing.
        if let Some((at, marker)) = last {
            let rest = tokenizer.decode(&prompt[at + 1..])?;
            if rest.trim().is_empty() || splitter.markers.names_reasoning(&rest) {
                splitter.follow(marker);
                splitter.assign(&rest);
            }
        }
        Ok(splitter)
    }

    /// Takes the next token, and returns the text that is now complete, if there is any.
    pub fn push(&mut self, token: u32) -> Result<Option<Piece>> {
        let Some(marker) = self.markers.get(token) else {
            let text = self.detokenizer.push(token)?;
            return Ok(self.assign(&text));
        };
        let held_back = self.detokenizer.restart()?;
        let piece = self.assign(&held_back);
        self.follow(marker);
        Ok(piece)
    }

    /// Returns the text that was held back. An unfinished character becomes U+FFFD.
    pub fn finish(mut self) -> Result<Option<Piece>> {
        let held_back = self.detokenizer.restart()?;
        Ok(self.assign(&held_back))
    }

    fn follow(&mut self, marker: Marker) {
        self.state = match (marker, &self.state) {
            (Marker::Reasoning, _) => State::In(Part::Reasoning),
            (Marker::NamedReasoning, _) => State::Name,
            (Marker::Answer, _) => State::Gap,
            (Marker::Header, _) => State::Header(String::new()),
            (Marker::Body, State::Header(header)) if self.markers.names_reasoning(header) => {
                State::In(Part::Reasoning)
            }
            (Marker::Body, _) => State::In(Part::Answer),
        };
    }

    fn assign(&mut self, text: &str) -> Option<Piece> {
        let (part, text) = match &mut self.state {
            State::In(part) => (*part, text),
            State::Name => (Part::Reasoning, text.split_once('\n')?.1),
            State::Gap => (Part::Answer, &text[text.find(|c: char| !c.is_whitespace())?..]),
            State::Header(header) => {
                header.push_str(text);
                return None;
            }
        };
        self.state = State::In(part);
        (!text.is_empty()).then(|| Piece { part, text: text.into() })
    }
}
