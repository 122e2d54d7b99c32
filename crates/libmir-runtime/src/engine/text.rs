use crate::error::{CallbackError, Error, Result, check_setting};

const MAX_STOP_STRINGS: usize = 64;
const MAX_STOP_STRING_BYTES: usize = 1024;

/// Turns one answer's tokens into text as they arrive. An error fails that request alone.
pub trait TextDecoder: Send {
    /// Takes the next token, and returns the text that is now complete, which may be empty.
    fn push(&mut self, token: u32) -> Result<String, CallbackError>;

    /// Returns the text that was held back, such as an unfinished character.
    fn finish(self: Box<Self>) -> Result<String, CallbackError>;
}

/// Text that can be shown.
#[derive(Default)]
pub(super) struct Piece {
    pub text: String,
    /// The index of the stop string that follows it.
    pub stop: Option<usize>,
}

/// An answer's text, which ends before its first stop string.
pub(super) struct TextStream {
    decoder: Box<dyn TextDecoder>,
    stops: StopStrings,
}

impl TextStream {
    /// There is no stream without a decoder.
    pub fn new(decoder: Option<Box<dyn TextDecoder>>, stops: Vec<String>) -> Result<Option<Self>> {
        check_stop_strings(&stops)?;
        if decoder.is_none() && !stops.is_empty() {
            return Err(Error::NoDecoder);
        }
        let stops = StopStrings { strings: stops, held: String::new() };
        Ok(decoder.map(|decoder| Self { decoder, stops }))
    }

    pub fn push(&mut self, token: u32) -> Result<Piece> {
        Ok(self.stops.push(self.decoder.push(token).map_err(decoder_failed)?))
    }

    /// All that was held back. The decoder's last text may still complete a stop string.
    pub fn finish(mut self) -> Result<Piece> {
        let mut piece = self.stops.push(self.decoder.finish().map_err(decoder_failed)?);
        piece.text.push_str(&self.stops.held);
        Ok(piece)
    }
}

pub(super) fn check_stop_strings(stops: &[String]) -> Result<()> {
    let count = stops.len();
    check_setting("the number of stop strings", count, count <= MAX_STOP_STRINGS, "at most 64")?;
    stops.iter().map(String::len).try_for_each(|bytes| {
        let is_valid = (1..=MAX_STOP_STRING_BYTES).contains(&bytes);
        check_setting("a stop string's length", bytes, is_valid, "from 1 to 1024 bytes")
    })
}

fn decoder_failed(error: CallbackError) -> Error {
    Error::Callback { name: "text decoder", message: error.to_string() }
}

struct StopStrings {
    strings: Vec<String>,
    /// The longest end of the text that begins a stop string.
    held: String,
}

impl StopStrings {
    fn push(&mut self, new: String) -> Piece {
        let mut text =
            if self.held.is_empty() { new } else { std::mem::take(&mut self.held) + &new };
        let found = self.strings.iter().enumerate();
        let found = found.filter_map(|(index, stop)| Some((text.find(stop.as_str())?, index)));
        if let Some((start, index)) = found.min() {
            text.truncate(start);
            return Piece { text, stop: Some(index) };
        }
        let begins_stop = |end: &str| self.strings.iter().any(|stop| stop.starts_with(end));
        if let Some((start, _)) = text.char_indices().find(|&(at, _)| begins_stop(&text[at..])) {
            self.held = text.split_off(start);
        }
        Piece { text, stop: None }
    }
}
