/// The heads of a layer that follows the gated delta rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DeltaShape {
    /// Heads of queries, and of keys.
    pub key_heads: usize,
    /// A multiple of `key_heads`. Neighbouring value heads share a key head.
    pub value_heads: usize,
    /// Elements in a head of queries or keys.
    pub key_size: usize,
    /// Elements in a head of values.
    pub value_size: usize,
}

impl DeltaShape {
    /// The most tokens that the convolution reaches over.
    pub const MAX_TAPS: usize = 4;
    /// The most decoded tokens whose changes wait beside a head's matrix, so that few steps write that.
    pub const JOURNAL_TOKENS: usize = 3;

    /// The features of a token's queries, or of its keys.
    pub fn key_width(self) -> usize {
        self.key_heads * self.key_size
    }

    /// The features of its values.
    pub fn value_width(self) -> usize {
        self.value_heads * self.value_size
    }

    /// Those of all three, which are convolved.
    pub fn channels(self) -> usize {
        2 * self.key_width() + self.value_width()
    }

    /// What the device keeps of one sequence: for each value head an F32 matrix, the BF16 inputs
    /// that its convolution still needs, and a journal. Each head starts a cache line.
    pub fn state_bytes(self) -> usize {
        let journal = 4 + Self::JOURNAL_TOKENS * self.entry_bytes();
        self.value_heads
            * (self.matrix_bytes() + self.input_bytes() + journal).next_multiple_of(128)
    }

    /// What a decode step reads and writes of that, on average.
    pub fn step_bytes(self) -> usize {
        let changed = self.matrix_bytes() + Self::JOURNAL_TOKENS * self.entry_bytes();
        let written = self.input_bytes() + changed / (Self::JOURNAL_TOKENS + 1);
        self.state_bytes() + self.value_heads * written
    }

    /// The pages that hold a state, if each has two halves of `half_bytes`. Only a power of two of those
    /// is used.
    pub fn state_pages(self, half_bytes: usize) -> usize {
        self.state_bytes().div_ceil(2 << half_bytes.max(1).ilog2())
    }

    fn matrix_bytes(self) -> usize {
        4 * self.key_size * self.value_size
    }

    fn input_bytes(self) -> usize {
        2 * (Self::MAX_TAPS - 1) * (2 * self.key_size + self.value_size)
    }

    /// A token's key, update and decay.
    fn entry_bytes(self) -> usize {
        4 * (self.key_size + self.value_size + 1)
    }
}
