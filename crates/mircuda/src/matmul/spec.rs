use crate::{Error, Result};

/// The rows and columns of output that one block of our kernel computes.
const TILE: usize = 128;
/// Both cuBLASLt's dimensions and a grid's blocks are 32-bit signed integers.
const LIMIT: usize = i32::MAX as usize;

/// The shape of a product: an input `[m, k]` and a weight `[n, k]` give an output `[m, n]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DenseMatmulSpec {
    m: usize,
    n: usize,
    k: usize,
}

impl DenseMatmulSpec {
    /// Refuses a dimension of zero or above 2^31 - 1, and an output too large for one launch.
    pub fn new(m: usize, n: usize, k: usize) -> Result<Self> {
        let invalid = |reason| Error::invalid("matrix product", reason);
        for (name, extent) in [("m", m), ("n", n), ("k", k)] {
            if !(1..=LIMIT).contains(&extent) {
                return Err(invalid(format!("{name} is {extent}, and must be from 1 to {LIMIT}")));
            }
        }
        let spec = Self { m, n, k };
        if spec.tiles() > LIMIT {
            return Err(invalid(format!("an output of {m} by {n} is too large")));
        }
        Ok(spec)
    }

    /// The rows of the input and the output.
    pub fn m(&self) -> usize {
        self.m
    }

    /// The rows of the weight, and the columns of the output.
    pub fn n(&self) -> usize {
        self.n
    }

    /// The columns of the input and the weight.
    pub fn k(&self) -> usize {
        self.k
    }

    pub(super) fn dimensions(&self) -> [u32; 3] {
        [self.m, self.n, self.k].map(|extent| extent as u32)
    }

    pub(super) fn tiles(&self) -> usize {
        self.m.div_ceil(TILE) * self.n.div_ceil(TILE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn partial_tiles_count() {
        assert_eq!(DenseMatmulSpec::new(129, 257, 1).unwrap().tiles(), 6);
    }

    #[test]
    fn zero_and_overflow_are_refused() {
        let refusal = |m, n, k| DenseMatmulSpec::new(m, n, k).unwrap_err().to_string();
        assert!(refusal(1, 0, 1).contains("n is 0"));
        assert!(refusal(1, 1, usize::MAX).contains("k is 18446744073709551615"));
        assert!(refusal(LIMIT, LIMIT, 1).contains("too large"));
    }
}
