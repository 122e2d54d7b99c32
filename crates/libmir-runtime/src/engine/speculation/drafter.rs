/// The shortest repetition that is worth a guess. Shorter ones are common in any text and seldom go on, and
/// each costs the overlap of two steps.
const LEAST_MATCH: usize = 4;
/// Longer ones are all as good.
const MOST_MATCH: usize = 16;
/// A short match is often chance, so guesses are at most this many times as long.
const REACH: usize = 2;

/// Guesses on the host how an answer goes on. A step that confirms some guesses gains that many more tokens, and
/// the answer is the same whatever they are.
///
/// Guesses depend on the last token, so while a drafter has any, the engine reads each step before it
/// enqueues another. An executor's [own drafter](crate::backend::SequenceStep::own_drafts) needs no such wait.
pub trait Drafter: Send {
    /// Up to `most` tokens that may follow `tokens`, which are the prompt and the answer so far.
    fn draft(&mut self, tokens: &[u32], most: usize) -> Vec<u32>;
}

impl<F: FnMut(&[u32], usize) -> Vec<u32> + Send> Drafter for F {
    fn draft(&mut self, tokens: &[u32], most: usize) -> Vec<u32> {
        self(tokens, most)
    }
}

/// Finds the longest earlier occurrence of the last tokens, and guesses what followed it. Among equals
/// it takes the latest.
///
/// ```
/// use libmir_runtime::{Drafter, Lookup};
///
/// assert_eq!(Lookup.draft(&[1, 2, 3, 4, 5, 6, 9, 3, 4, 7, 1, 2, 3, 4], 2), [5, 6]);
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct Lookup;

impl Lookup {
    /// Exactly `count` guesses, however short the match is. An executor that
    /// [looks up](crate::backend::Limits::looks_up) makes these.
    pub fn fill(tokens: &[u32], count: usize) -> Vec<u32> {
        longest_match(tokens).1.take(count).collect()
    }
}

impl Drafter for Lookup {
    fn draft(&mut self, tokens: &[u32], most: usize) -> Vec<u32> {
        let (length, following) = longest_match(tokens);
        following.take(if length < LEAST_MATCH { 0 } else { most.min(REACH * length) }).collect()
    }
}

/// Its length, and what follows it. A copy that reaches the end goes on with what it has copied.
fn longest_match(tokens: &[u32]) -> (usize, impl Iterator<Item = u32>) {
    let (mut length, mut source) = (0, tokens.len().saturating_sub(1));
    for end in (1..tokens.len()).rev().filter(|&end| tokens.get(end - 1) == tokens.last()) {
        let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev());
        let equal = pairs.take(MOST_MATCH).take_while(|(earlier, last)| earlier == last).count();
        if equal > length {
            (length, source) = (equal, end);
        }
        if length == MOST_MATCH {
            break;
        }
    }
    (length, tokens[source..].iter().copied().cycle())
}
