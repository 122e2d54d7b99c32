use super::pattern::Pattern;
use crate::engine::event::Delta;
use crate::error::{Result, check_setting};

const MAX_STOP_STRINGS: usize = 64;
const MAX_STOP_STRING_BYTES: usize = 1024;

pub fn check_stop_strings(stops: &[String]) -> Result<()> {
    let count = stops.len();
    check_setting("the number of stop strings", count, count <= MAX_STOP_STRINGS, "at most 64")?;
    stops.iter().map(String::len).try_for_each(|bytes| {
        let is_valid = (1..=MAX_STOP_STRING_BYTES).contains(&bytes);
        check_setting("a stop string's length", bytes, is_valid, "from 1 to 1024 bytes")
    })
}

/// Looks for stop strings in an answer's text and its control tokens, but not in reasoning or calls.
pub struct StopStrings {
    patterns: Vec<Pattern>,
    /// The longest end of the answer that begins a stop string.
    held: String,
    /// The bytes of the answer before it.
    shown: usize,
}

impl StopStrings {
    pub fn new(strings: Vec<String>) -> Self {
        let patterns = strings.into_iter().map(Pattern::new).collect();
        Self { patterns, held: String::new(), shown: 0 }
    }

    /// What can be shown of `deltas`, and the index of the stop string that follows it.
    pub fn cut(&mut self, deltas: Vec<Delta>) -> (Vec<Delta>, Option<usize>) {
        let mut shown = Vec::with_capacity(deltas.len());
        for delta in deltas.into_iter().filter(|delta| !delta.is_empty()) {
            let end = self.shown + self.held.len();
            let found = match delta {
                Delta::Answer(ref text) if !self.patterns.is_empty() => {
                    self.held.push_str(text);
                    self.first(|pattern| pattern.find_in_text(text, end))
                }
                Delta::Control(spelling) => {
                    let found = self.first(|pattern| pattern.find_in_control(&spelling, end));
                    shown.extend(found.is_none().then_some(Delta::Control(spelling)));
                    found
                }
                Delta::Call(_) => {
                    self.patterns.iter_mut().for_each(Pattern::forget);
                    shown.extend(self.release_up_to(end).into_iter().chain([delta]));
                    continue;
                }
                other => {
                    shown.push(other);
                    continue;
                }
            };
            if let Some((start, index)) = found {
                shown.extend(self.release_up_to(start));
                self.held.clear();
                return (shown, Some(index));
            }
            let undecided = self.patterns.iter().filter_map(Pattern::start).min();
            shown.extend(self.release_up_to(undecided.unwrap_or(self.shown + self.held.len())));
        }
        (shown, None)
    }

    /// The text that was held back.
    pub fn release(mut self) -> Option<Delta> {
        self.release_up_to(self.shown + self.held.len())
    }

    /// The start and the index of the earliest string that `find` completes.
    fn first(&mut self, find: impl Fn(&mut Pattern) -> Option<usize>) -> Option<(usize, usize)> {
        let patterns = self.patterns.iter_mut().enumerate();
        patterns.filter_map(|(index, pattern)| Some((find(pattern)?, index))).min()
    }

    fn release_up_to(&mut self, end: usize) -> Option<Delta> {
        let text: String = self.held.drain(..end - self.shown).collect();
        self.shown = end;
        (!text.is_empty()).then_some(Delta::Answer(text))
    }
}
