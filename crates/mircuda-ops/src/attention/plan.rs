//! The launches of the attention kernels, as pure functions of device and shape.

use mircuda::LaunchConfig;

use super::KvLayout;

/// Query heads that one block of decode attention takes: the narrow side of an MMA.
const TEAM: u32 = 8;
/// The last split reads every split's result, which beyond this costs more than it saves.
const MAX_SPLITS: u32 = 32;

#[derive(Clone, Copy, Debug)]
pub(super) struct Plan {
    pub layout: KvLayout,
    pub query_heads: u32,
    pub multiprocessors: u32,
}

impl Plan {
    fn group(&self) -> u32 {
        self.query_heads / self.layout.heads
    }

    /// See `kernels/attention/decode.cu`. Contexts are split only to occupy idle multiprocessors.
    pub fn decode(&self, sequences: u32) -> LaunchConfig {
        let size = self.layout.kernel_size();
        let warps = if size == 512 { 4 } else { 8 };
        let blocks = sequences * self.layout.heads * self.group().div_ceil(TEAM);
        LaunchConfig {
            grid: (blocks, (self.multiprocessors / blocks).clamp(1, MAX_SPLITS), 1),
            block: (warps * 32, 1, 1),
            shared_memory_bytes: warps * self.group().min(TEAM) * (size + 4) * 4,
        }
    }

    /// The floats that splits exchange. A launch with splits has at most one block a multiprocessor.
    pub fn partials_len(&self) -> usize {
        (self.multiprocessors * self.group().min(TEAM) * (self.layout.value_size + 2)) as usize
    }

    /// See `kernels/attention/prefill.cu`.
    pub fn prefill(&self, sequences: u32, rows: u32) -> LaunchConfig {
        let size = self.layout.kernel_size();
        let (queries, keys) = match size {
            64 => (128, 64),
            128 => (128, 32),
            256 => (64, 32),
            _ => (64, 16),
        };
        let values = size.min(256);
        let blocks = (rows * self.group() / queries + sequences) * self.layout.heads;
        LaunchConfig {
            grid: (blocks, self.layout.value_size.div_ceil(values), 1),
            block: (128, 1, 1),
            shared_memory_bytes: ((queries + keys) * size + keys * values) * 2,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn launches_fit_the_smallest_gpu_and_their_scratch(
            heads in 1usize..9,
            group in 1u32..40,
            key_chunks in 1usize..=64,
            value_chunks in 1usize..=64,
            sequences in 1u32..70,
            multiprocessors in 16u32..200,
        ) {
            let layout = KvLayout::new(16, 4, heads, key_chunks * 8, value_chunks * 8).unwrap();
            let plan = Plan { layout, query_heads: layout.heads * group, multiprocessors };
            let (decode, prefill) = (plan.decode(sequences), plan.prefill(sequences, 4096));
            prop_assert!(decode.shared_memory_bytes.max(prefill.shared_memory_bytes) <= 90 * 1024);
            if decode.grid.1 > 1 {
                let used = sequences * plan.query_heads * decode.grid.1 * (layout.value_size + 2);
                prop_assert!(used as usize <= plan.partials_len());
                prop_assert!(decode.grid.0 <= multiprocessors);
            }
        }
    }
}
