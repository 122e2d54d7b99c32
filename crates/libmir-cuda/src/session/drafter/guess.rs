//! A drafter's two tasks, by its method.

use mircuda::{DeviceBuffer, bf16};
use mircuda_ops::Batch;

use super::parts::Drafter;
use crate::error::Result;
use crate::session::activations::first_rows;
use crate::session::decoder::{Pass, Tokens};
use crate::session::inputs::Inputs;
use crate::session::mixers::Purpose;
use crate::session::pool::KvPool;

impl Drafter {
    /// Enqueues the making of the step's own drafts. `observe` gets each pass's logits.
    pub fn guess(
        &mut self,
        kv: &mut KvPool,
        inputs: &Inputs,
        sampled: &DeviceBuffer<u32>,
        observe: &mut dyn FnMut(&DeviceBuffer<bf16>) -> Result<()>,
    ) -> Result<()> {
        let (model, shape, lists) = (self.decoder.model.clone(), inputs.shape, inputs.lists()?);
        let (tokens, batches) =
            (Tokens { ids: &lists.tail_tokens, sampled }, inputs.tail_batches());
        self.decoder.launches.begin_step();
        if model.spec().block().is_some() {
            let (logits, guesses) =
                self.fill_block(Pass::new(kv, batches, Purpose::Trial), tokens)?;
            observe(&logits)?;
            return self.place(&guesses, (&lists.origins, 0), &lists);
        }
        let mut features = None;
        for draft in 0..shape.own_drafts {
            let output =
                self.run(Pass::new(kv, batches, Purpose::Trial), tokens, features.as_ref())?;
            let origins =
                first_rows(&lists.origins.view(draft * shape.sequences..)?, shape.sequences, 1)?;
            let rows = self.decoder.select(&origins, (&output, shape.choices))?;
            let logits = self.logits(&rows, shape.sequences)?;
            observe(&logits)?;
            let guesses = self.choose((&rows, shape.sequences), &logits)?;
            self.place(&guesses, (&origins, 1), &lists)?;
            if let Some(chain) = model.spec().chain().filter(|_| draft + 1 < shape.own_drafts) {
                features = Some(self.feed_back(chain, output, shape.choices)?);
            }
        }
        Ok(())
    }

    /// Enqueues what its layers remember of the step's rows, once they are tapped. Later steps write over those
    /// of rejected drafts.
    pub fn learn(&mut self, kv: &mut KvPool, batches: &[Batch], tokens: Tokens) -> Result<()> {
        let (model, pass) = (self.decoder.model.clone(), Pass::new(kv, batches, Purpose::Memory));
        self.decoder.launches.begin_step();
        let features = self.fuse(tokens.ids.len())?;
        match (model.spec().block(), model.spec().chain()) {
            (Some(_), _) => self.learn_block(pass, &features),
            (_, Some(chain)) if chain.reads_target => Ok(()),
            _ => self.run(pass, tokens, Some(&features)).map(drop),
        }
    }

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
