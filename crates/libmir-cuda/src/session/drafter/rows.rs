//! Where a drafter's rows lie.

use mircuda::DeviceBuffer;
use mircuda_ops::{Batch, Carried};

use crate::error::{Error, Result};
use crate::session::pool::KvPool;

/// Some rows of a step, and the pages of their sequences.
#[derive(Debug)]
pub struct StepRows<'a> {
    pub(in crate::session) kv: &'a mut KvPool,
    /// One for each group.
    pub(in crate::session) batches: &'a [Batch],
}

impl<'a> StepRows<'a> {
    /// Each sequence's rows, length and pages. A length counts no draft that an earlier step has rejected.
    pub fn batch(&self) -> &'a Batch {
        &self.batches[0]
    }

    /// `[pages, page_size]`: the token in each KV slot that has run.
    pub fn token_ids(&self) -> Result<DeviceBuffer<u32>> {
        self.kv.token_ids()
    }

    /// What the drafter keeps with each page. Fails unless it has
    /// [asked for that](libmir_models::DrafterNeeds::carried_width).
    pub fn carried(&mut self) -> Result<&mut Carried> {
        let refusal = || Error::Unsupported("carried rows without a `carried_width`".into());
        self.kv.carried.as_mut().ok_or_else(refusal)
    }
}
