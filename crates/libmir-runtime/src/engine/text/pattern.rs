use std::collections::VecDeque;

/// Finds one string in a stream, by the method of Knuth, Morris and Pratt.
///
/// Its table grows only as far as a match has come, so a long string costs nothing to set up, and
/// the work is proportional to the stream.
pub struct Pattern {
    bytes: Vec<u8>,
    /// For each length of a match, the next shorter one that another byte would continue.
    fallbacks: Vec<Option<usize>>,
    /// The longest start of the string that also ends its first `fallbacks.len()` bytes.
    border: usize,
    /// Where in the answer each byte of the match so far lies.
    places: VecDeque<usize>,
}

impl Pattern {
    /// `string` is not empty.
    pub fn new(string: String) -> Self {
        Self { bytes: string.into(), fallbacks: vec![None], border: 0, places: VecDeque::new() }
    }

    /// Where the match so far starts.
    pub fn start(&self) -> Option<usize> {
        self.places.front().copied()
    }

    /// Gives up the match so far.
    pub fn forget(&mut self) {
        self.places.clear();
    }

    /// Takes the answer's text from `place` on, and says where the string starts, if it is whole.
    pub fn find_in_text(&mut self, text: &str, place: usize) -> Option<usize> {
        text.bytes().zip(place..).find_map(|(byte, place)| {
            let matched = self.advance(self.places.len(), byte);
            self.places.push_back(place);
            self.keep(matched)
        })
    }

    /// The same for a control token, which takes no room in the answer. It counts only where the
    /// string spells all of it, so that `end` does not stop at `<|end|>`.
    pub fn find_in_control(&mut self, spelling: &str, place: usize) -> Option<usize> {
        let bytes = spelling.bytes();
        let matched = bytes.fold(self.places.len(), |matched, byte| self.advance(matched, byte));
        if matched < spelling.len() {
            return None;
        }
        self.places.extend(std::iter::repeat_n(place, spelling.len()));
        self.keep(matched)
    }

    fn keep(&mut self, matched: usize) -> Option<usize> {
        self.places.drain(..self.places.len() - matched);
        self.start().filter(|_| matched == self.bytes.len())
    }

    /// The length of a match after one more byte.
    fn advance(&mut self, matched: usize, byte: u8) -> usize {
        while self.fallbacks.len() <= matched {
            let (next, border) = (self.bytes.get(self.fallbacks.len()).copied(), self.border);
            let fails_alike = next == Some(self.bytes[border]);
            self.fallbacks.push(if fails_alike { self.fallbacks[border] } else { Some(border) });
            self.border = next.map_or(0, |next| self.follow(border, next));
        }
        self.follow(matched, byte)
    }

    fn follow(&self, matched: usize, byte: u8) -> usize {
        let mut shorter = std::iter::successors(Some(matched), |&length| self.fallbacks[length]);
        shorter.find(|&length| self.bytes.get(length) == Some(&byte)).map_or(0, |length| length + 1)
    }
}

#[cfg(test)]
mod tests {
    use super::Pattern;

    #[test]
    fn the_table_grows_with_the_match_and_its_chains_stay_short() {
        let mut pattern = Pattern::new("a".repeat(1023) + "b");
        assert_eq!(pattern.find_in_text("aaa and more", 0), None);
        assert_eq!(pattern.fallbacks.len(), 4);

        assert_eq!(pattern.find_in_text(&"a".repeat(5000), 12), None);
        let chain = std::iter::successors(Some(1023), |&length| pattern.fallbacks[length]);
        assert_eq!(chain.count(), 2);
        assert_eq!(pattern.find_in_text("b", 5012), Some(5012 - 1023));
    }
}
