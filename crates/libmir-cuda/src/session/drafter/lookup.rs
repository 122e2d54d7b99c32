//! The drafter of a model that has no other.

use libmir_models::DrafterNeeds;
use libmir_runtime::backend::Limits;
use mircuda::{DeviceBuffer, Stream};
use mircuda_ops::{DraftLookup, DraftLookupOperands};

use super::interface::DeviceDrafter;
use super::rows::StepRows;
use super::slots::DraftSlots;
use crate::backend::CudaBackend;
use crate::error::Result;
use crate::plan::sizes::choice_rows;
use crate::session::decoder::Tokens;

#[derive(Debug)]
pub(in crate::session) struct Lookup {
    stream: Stream,
    lookup: DraftLookup,
    guesses: DeviceBuffer<u32>,
}

impl Lookup {
    pub fn new(backend: &CudaBackend, limits: &Limits) -> Result<Self> {
        Ok(Self {
            stream: backend.stream().clone(),
            lookup: DraftLookup::compile(backend.compiler())?,
            guesses: backend.pool().allocate(backend.stream(), choice_rows(limits))?,
        })
    }
}

impl DeviceDrafter for Lookup {
    fn needs(&self) -> DrafterNeeds {
        DrafterNeeds::LOOKUP
    }

    fn guess(&mut self, tails: StepRows, tokens: Tokens, slots: &mut DraftSlots) -> Result<()> {
        let mut operands = DraftLookupOperands {
            batch: tails.batch(),
            token_ids: &tails.token_ids()?,
            tokens: tokens.ids,
            sampled: tokens.sampled,
            guesses: &mut self.guesses.view(..tokens.ids.len())?,
        };
        self.lookup.execute(&self.stream, &mut operands)?;
        slots.fill(0, operands.guesses, None)
    }
}
