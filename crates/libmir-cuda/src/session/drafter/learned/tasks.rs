//! Their tasks in a step, by their method.

use libmir_models::DrafterNeeds;
use mircuda::{DeviceBuffer, bf16};

use super::parts::Learned;
use crate::error::Result;
use crate::session::decoder::{Pass, Tokens};
use crate::session::drafter::interface::DeviceDrafter;
use crate::session::drafter::rows::StepRows;
use crate::session::drafter::slots::DraftSlots;
use crate::session::mixers::Purpose;

impl DeviceDrafter for Learned {
    fn needs(&self) -> DrafterNeeds {
        DrafterNeeds::of(self.decoder.model.spec(), self.target.spec())
    }

    fn guess(&mut self, tails: StepRows, tokens: Tokens, slots: &mut DraftSlots) -> Result<()> {
        let (model, StepRows { kv, batches }) = (self.decoder.model.clone(), tails);
        self.decoder.launches.begin_step();
        if model.spec().block().is_some() {
            let (logits, guesses) =
                self.fill_block(Pass::new(kv, batches, Purpose::Trial), tokens)?;
            (slots.observe)(&logits)?;
            return slots.fill(0, &guesses, Some(self.head_tokens()));
        }
        let (mut features, choices) = (None, tokens.ids.len());
        for pass in 0..slots.passes() {
            let output =
                self.run(Pass::new(kv, batches, Purpose::Trial), tokens, features.as_ref())?;
            let origins = slots.origins(pass)?;
            let rows = self.decoder.select(&origins, (&output, choices))?;
            let logits = self.logits(&rows, origins.len())?;
            (slots.observe)(&logits)?;
            let guesses = self.choose((&rows, origins.len()), &logits)?;
            slots.fill(pass, &guesses, Some(self.head_tokens()))?;
            if let Some(chain) = model.spec().chain().filter(|_| pass + 1 < slots.passes()) {
                features = Some(self.feed_back(chain, output, choices)?);
            }
        }
        Ok(())
    }

    fn tap(&mut self, layers: usize, residual: &DeviceBuffer<bf16>) -> Result<()> {
        self.copy_tap(layers, residual)
    }

    fn learn(&mut self, StepRows { kv, batches }: StepRows, tokens: Tokens) -> Result<()> {
        let (model, pass) = (self.decoder.model.clone(), Pass::new(kv, batches, Purpose::Memory));
        self.decoder.launches.begin_step();
        let features = self.fuse(tokens.ids.len())?;
        match (model.spec().block(), model.spec().chain()) {
            (Some(_), _) => self.learn_block(pass, &features),
            (_, Some(chain)) if chain.reads_target => Ok(()),
            _ => self.run(pass, tokens, Some(&features)).map(drop),
        }
    }

    /// A chain notes in each page its last feature that stands, which the next row needs.
    fn settle(
        &mut self,
        StepRows { kv, batches }: StepRows,
        accepted: &DeviceBuffer<u32>,
    ) -> Result<()> {
        self.decoder.accept(kv, batches, accepted)?;
        let Some(carried) = &mut kv.carried else { return Ok(()) };
        let features = self.features(batches[0].rows())?;
        Ok(self.moves.carry(&self.stream, &batches[0], (&features, accepted), carried)?)
    }
}

impl Learned {
    /// Enqueues the layers of a chain, or of a model that takes no features.
    fn run(
        &mut self,
        pass: Pass,
        tokens: Tokens,
        features: Option<&DeviceBuffer<bf16>>,
    ) -> Result<DeviceBuffer<bf16>> {
        let model = self.decoder.model.clone();
        let input = match model.spec().chain().zip(pass.kv.carried.as_ref()) {
            Some((chain, carried)) => {
                self.enter_chain(chain, (&pass.batches[0], tokens), (features, carried))?
            }
            None => {
                let embedded = self.decoder.embed(tokens, None)?;
                self.decoder.deal(tokens, &[], &embedded)?;
                (embedded, None)
            }
        };
        self.decoder.run(pass, input, |_, _| Ok(()))
    }
}
