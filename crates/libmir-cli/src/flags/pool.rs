//! How many requests run at once, and in how much memory.

use clap::builder::RangedU64ValueParser;
use libmir::Capacity;

use super::session::SessionArgs;

#[derive(clap::Args)]
pub struct PoolArgs {
    /// The most requests that run at once
    #[arg(long, value_name = "N", default_value_t = Capacity::new().max_batch)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=Capacity::MAX_BATCH as u64))]
    max_batch: usize,
    /// The most memory for KV pages, as in 512MiB or 8GB [default: what is needed and free]
    #[arg(long, value_name = "SIZE", value_parser = |size: &str| parse_size::parse_size(size))]
    kv_budget: Option<u64>,
}

impl PoolArgs {
    pub fn capacity(&self, session: &SessionArgs) -> Capacity {
        let mut capacity = (Capacity::new().with_max_batch(self.max_batch))
            .with_kv_element(session.kv_element())
            .with_deterministic(session.deterministic);
        capacity.kv_budget = self.kv_budget;
        capacity
    }
}
