use std::char::REPLACEMENT_CHARACTER;

use super::{Result, Tokenizer};

/// A character has at most four bytes, so at most three tokens hold an unfinished one.
const MAX_UNFINISHED_TOKENS: usize = 3;

/// So many tokens of a prompt are context enough for the next one.
const CONTEXT_TOKENS: usize = 16;

/// Every token decodes all that is held back again, so a run of invalid bytes is cut at this length.
const MAX_HELD_TOKENS: usize = 16;

/// Turns tokens into text as they arrive.
///
/// A token's text depends on its neighbours: it may hold part of a character, or a space that is
/// dropped at the start of a text. So each is decoded behind the tokens before it, and text that
/// ends inside a character is held back. Control tokens give no text.
#[derive(Clone, Debug)]
pub struct Detokenizer {
    tokenizer: Tokenizer,
    /// Tokens that have been shown, and then those that are held back.
    window: Vec<u32>,
    shown_tokens: usize,
    shown_text: String,
}

impl Tokenizer {
    /// Starts to decode the tokens that continue `prompt`. For a text of its own, such as the
    /// answer in a chat, `prompt` is empty.
    pub fn detokenizer(&self, prompt: &[u32]) -> Result<Detokenizer> {
        Detokenizer::new(self.clone(), prompt)
    }
}

impl Detokenizer {
    fn new(tokenizer: Tokenizer, prompt: &[u32]) -> Result<Self> {
        let prompt = context(&tokenizer, prompt)?;
        let shown_text = tokenizer.decode(prompt)?;
        Ok(Self { tokenizer, window: prompt.to_vec(), shown_tokens: prompt.len(), shown_text })
    }

    /// Takes the next token, and returns the text that is now complete, which may be empty.
    pub fn push(&mut self, token: u32) -> Result<String> {
        if !self.tokenizer.is_text(token) {
            return Ok(String::new());
        }
        self.window.push(token);
        let whole = self.tokenizer.decode(&self.window)?;
        if whole.ends_with(REPLACEMENT_CHARACTER) {
            return self.release_invalid(&whole);
        }
        let new = self.unshown(&whole)?;

        // The window may only start at the start of a character.
        let latest = self.tokenizer.decode(&self.window[self.shown_tokens..])?;
        self.shown_text = if latest.starts_with(REPLACEMENT_CHARACTER) {
            whole
        } else {
            self.window.drain(..self.shown_tokens);
            latest
        };
        self.shown_tokens = self.window.len();
        Ok(new)
    }

    /// Returns the text that was held back. An unfinished character becomes U+FFFD.
    pub fn finish(self) -> Result<String> {
        self.unshown(&self.tokenizer.decode(&self.window)?)
    }

    pub(super) fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// Like [`finish`](Self::finish), but more tokens may follow.
    pub(super) fn flush(&mut self) -> Result<String> {
        if self.shown_tokens == self.window.len() { Ok(String::new()) } else { self.restart() }
    }

    /// Like [`finish`](Self::finish), and then starts a text of its own.
    fn restart(&mut self) -> Result<String> {
        let fresh = Self::new(self.tokenizer.clone(), &[])?;
        std::mem::replace(self, fresh).finish()
    }

    /// Gives up on the start of a long run that was held back, at a cut that changes no text.
    fn release_invalid(&mut self, whole: &str) -> Result<String> {
        if self.window.len() - self.shown_tokens < MAX_HELD_TOKENS {
            return Ok(String::new());
        }
        for kept in MAX_UNFINISHED_TOKENS..=2 * MAX_UNFINISHED_TOKENS {
            let (head, tail) = self.window.split_at(self.window.len() - kept);
            let head_text = self.tokenizer.decode(head)?;
            if whole.strip_prefix(&head_text) == Some(&self.tokenizer.decode(tail)?) {
                let tail = self.window.split_off(head.len());
                let new = self.restart()?;
                self.window = tail;
                return Ok(new);
            }
        }
        Ok(String::new())
    }

    /// The part of the window's text that has not been shown.
    fn unshown(&self, whole: &str) -> Result<String> {
        if let Some(new) = whole.strip_prefix(&self.shown_text) {
            return Ok(new.to_owned());
        }
        if self.shown_text.ends_with(REPLACEMENT_CHARACTER) {
            return self.after_unfinished_prompt(whole);
        }
        // An invalid byte token spoils the whole run of byte tokens, those shown included.
        self.tokenizer.decode(&self.window[self.shown_tokens..])
    }

    /// The text from the character that the prompt left unfinished.
    fn after_unfinished_prompt(&self, whole: &str) -> Result<String> {
        let mut new = whole;
        for end in self.shown_tokens.saturating_sub(MAX_UNFINISHED_TOKENS)..=self.shown_tokens {
            let prompt = self.tokenizer.decode(&self.window[..end])?;
            let rest = whole.strip_prefix(prompt.trim_end_matches(REPLACEMENT_CHARACTER));
            new = rest.filter(|rest| rest.len() < new.len()).unwrap_or(new);
        }
        Ok(new.to_owned())
    }
}

/// The end of `prompt`, from the start of a character, so that a long one is not decoded whole.
fn context<'a>(tokenizer: &Tokenizer, prompt: &'a [u32]) -> Result<&'a [u32]> {
    for start in (1..prompt.len().saturating_sub(CONTEXT_TOKENS)).rev().take(CONTEXT_TOKENS) {
        let text = tokenizer.decode(&prompt[start..])?;
        if text.starts_with(|first| first != REPLACEMENT_CHARACTER) {
            return Ok(&prompt[start..]);
        }
    }
    Ok(prompt)
}
