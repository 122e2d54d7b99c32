/// The heads of latent attention, whose keys and values are all made from one short vector a token.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LatentShape {
    /// Heads of queries, of keys and of values.
    pub heads: usize,
    /// Elements of a token's latent.
    pub latent_size: usize,
    /// The leading elements of a query or a key, which do not turn. A key's come from the latent.
    pub plain_size: usize,
    /// The elements after them, which turn. A key's are the same in all heads.
    pub rotary_size: usize,
    /// Elements in a head of values.
    pub value_size: usize,
}

impl LatentShape {
    /// Elements in a head of queries or keys.
    pub fn key_size(self) -> usize {
        self.plain_size + self.rotary_size
    }

    /// What is kept of a token: its latent, and then the turned part of its key.
    pub fn kept_size(self) -> usize {
        self.latent_size + self.rotary_size
    }

    /// Pages hold that as one head, half in its key and half in its value. This is the size of each.
    pub fn half_size(self) -> usize {
        self.kept_size().div_ceil(2).next_multiple_of(16)
    }
}
