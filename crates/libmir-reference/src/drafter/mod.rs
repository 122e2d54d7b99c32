//! A model's drafter. Before a step it guesses in the places of the drafts, and after the step it takes in
//! the rows that stand.

mod block;
mod chain;
mod parts;

use libmir_models::DraftMethod;
use libmir_runtime::backend::Draft;

pub(crate) use self::parts::Drafter;
use crate::error::Result;
use crate::math;
use crate::pool::{Place, Pool};

impl Drafter {
    /// The streams of the target that it reads.
    pub(crate) fn taps(&self) -> &[usize] {
        self.drafting().map_or(&[], |drafting| &drafting.taps)
    }

    /// Guesses a token for each of the `places` after the first, which is that of `token`.
    pub(crate) fn guess(
        &self,
        token: u32,
        places: &[Place],
        pool: &mut Pool,
    ) -> Result<Vec<Draft>> {
        let places: Vec<_> =
            places.iter().map(|&place| Place { is_draft: true, ..place }).collect();
        let drafts = match self.drafting().map(|drafting| (drafting, &drafting.method)) {
            Some((drafting, DraftMethod::Chain(chain))) => {
                self.guess_chain((drafting, chain), token, &places, pool)
            }
            Some((_, DraftMethod::Block(block))) => self.guess_block(block, token, &places, pool),
            None => self.guess_alone(token, &places, pool),
        };
        pool.take_back(|_| places[0].position);
        drafts
    }

    /// Takes in a run of one sequence's `tokens`. `tapped` has a row for each: its taps side by side, or else
    /// its final hidden state.
    pub(crate) fn learn(
        &self,
        tokens: &[u32],
        tapped: &[f32],
        places: &[Place],
        pool: &mut Pool,
    ) -> Result<()> {
        let places: Vec<_> = places
            .iter()
            .map(|&it| Place { end: it.position + 1, is_draft: false, ..it })
            .collect();
        let Some(drafting) = self.drafting() else {
            return self.run_alone(tokens, &places, pool).map(drop);
        };
        let mut features = tapped.to_vec();
        let norms = drafting
            .tap_norms
            .iter()
            .map(|it| Ok((self.model.checkpoint.norm_weights(it)?, it.epsilon)));
        let norms = norms.collect::<Result<Vec<_>>>()?;
        if let Some((first, _)) = norms.first() {
            for (run, (weights, epsilon)) in
                features.chunks_mut(first.len()).zip(norms.iter().cycle())
            {
                math::rms_norm(run, weights, *epsilon);
            }
        }
        if let Some(fusion) = &drafting.fusion {
            features = self.model.project(&features, fusion)?;
        }
        match &drafting.method {
            DraftMethod::Chain(chain) => {
                self.learn_chain((drafting, chain), tokens, &features, &places, pool)
            }
            DraftMethod::Block(_) => self.learn_block(drafting, features, &places, pool),
        }
    }

    fn guess_alone(&self, mut token: u32, places: &[Place], pool: &mut Pool) -> Result<Vec<Draft>> {
        let guess = |&place: &Place| {
            let draft = self.best(self.logits(&self.run_alone(&[token], &[place], pool)?)?);
            token = draft.token;
            Ok(draft)
        };
        places[..places.len() - 1].iter().map(guess).collect()
    }

    /// A token that it lacks can only be padding.
    fn run_alone(&self, tokens: &[u32], places: &[Place], pool: &mut Pool) -> Result<Vec<f32>> {
        let last = self.model.spec().vocabulary as u32 - 1;
        let tokens: Vec<_> = tokens.iter().map(|&token| token.min(last)).collect();
        let own: Vec<_> = tokens.iter().copied().map(Some).collect();
        self.model.forward((self.embed(&tokens)?, &own), places, (&self.caches, pool), |_, _| {})
    }
}
