/// The most blocks along x, and along y or z.
const MAX_GRID: (u32, u32) = (i32::MAX as u32, 65_535);

/// The shape of one launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LaunchConfig {
    /// Blocks in the grid. Only x may exceed 65,535.
    pub grid: (u32, u32, u32),
    /// Threads in a block.
    pub block: (u32, u32, u32),
    /// Dynamic shared memory for each block.
    pub shared_memory_bytes: u32,
}

/// The most that a block of one kernel can have.
#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    pub(super) threads: u32,
    pub(super) shared_memory_bytes: u32,
}

impl LaunchConfig {
    /// Says why the launch is impossible, where the driver would only say "invalid argument".
    pub(super) fn check(&self, limits: Limits, cluster: (u32, u32, u32)) -> Result<(), String> {
        let Self { grid, block, shared_memory_bytes } = *self;
        let (long, short) = MAX_GRID;
        let axes =
            [(grid.0, long, cluster.0), (grid.1, short, cluster.1), (grid.2, short, cluster.2)];
        for (blocks, most, cluster_blocks) in axes {
            if !(1..=most).contains(&blocks) {
                return Err(format!(
                    "the grid {grid:?} is not from 1 to ({long}, {short}, {short})"
                ));
            }
            if !blocks.is_multiple_of(cluster_blocks) {
                return Err(format!("the grid {grid:?} is no multiple of the cluster {cluster:?}"));
            }
        }
        if !(1..=limits.threads).contains(&block.0.saturating_mul(block.1).saturating_mul(block.2))
        {
            return Err(format!(
                "the block {block:?} does not have 1 to {} threads",
                limits.threads
            ));
        }
        if shared_memory_bytes > limits.shared_memory_bytes {
            return Err(format!(
                "{shared_memory_bytes} bytes of shared memory are asked for, and {} are available",
                limits.shared_memory_bytes
            ));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMITS: Limits = Limits { threads: 256, shared_memory_bytes: 1000 };
    const LARGEST: LaunchConfig =
        LaunchConfig { grid: (1 << 20, 65_535, 1), block: (32, 4, 2), shared_memory_bytes: 1000 };

    #[test]
    fn each_limit_is_named() {
        assert_eq!(LARGEST.check(LIMITS, (2, 1, 1)), Ok(()));
        for (config, words) in [
            (LaunchConfig { grid: (0, 1, 1), ..LARGEST }, "grid (0, 1, 1)"),
            (LaunchConfig { grid: (2, 65_536, 1), ..LARGEST }, "65535"),
            (LaunchConfig { grid: (3, 1, 1), ..LARGEST }, "cluster (2, 1, 1)"),
            (LaunchConfig { block: (257, 1, 1), ..LARGEST }, "256 threads"),
            (LaunchConfig { block: (1 << 16, 1 << 16, 1), ..LARGEST }, "256 threads"),
            (LaunchConfig { shared_memory_bytes: 1001, ..LARGEST }, "1001 bytes"),
        ] {
            let reason = config.check(LIMITS, (2, 1, 1)).unwrap_err();
            assert!(reason.contains(words), "{reason}");
        }
        assert!(LARGEST.check(LIMITS, (0, 1, 1)).is_err());
    }
}
