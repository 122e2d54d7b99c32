//! Drafters that make one draft in each pass.

use libmir_models::{ChainEntry, ChainSpec, DraftingSpec};
use libmir_runtime::backend::Draft;

use super::parts::Drafter;
use crate::error::Result;
use crate::math;
use crate::pool::{Place, Pool};
use crate::sampler::best_candidates;

type Specs<'a> = (&'a DraftingSpec, &'a ChainSpec);

impl Drafter {
    pub(super) fn guess_chain(
        &self,
        specs @ (_, chain): Specs,
        mut token: u32,
        places: &[Place],
        pool: &mut Pool,
    ) -> Result<Vec<Draft>> {
        let (mut feature, mut drafts) = (self.feature_before(places[0], pool), Vec::new());
        for &place in &places[..places.len() - 1] {
            let place = if chain.reads_target {
                Place { end: places[0].position, ..places[0] }
            } else {
                place
            };
            let output = self.pass(specs, &[token], feature, &[place], pool)?;
            let hidden = self.model.norm(output.clone(), &self.model.spec().final_norm)?;
            let draft = self.best(self.narrowed_logits(chain, &hidden)?);
            feature = if chain.feeds_normed { hidden } else { output };
            if let Some(feedback) = &chain.feedback {
                feature = self.model.project(&feature, feedback)?;
            }
            token = draft.token;
            drafts.push(draft);
        }
        Ok(drafts)
    }

    /// A row depends on no later token, so its keys stay right wherever its page is shared.
    pub(super) fn learn_chain(
        &self,
        specs @ (_, chain): Specs,
        tokens: &[u32],
        features: &[f32],
        places: &[Place],
        pool: &mut Pool,
    ) -> Result<()> {
        let mut before = self.feature_before(places[0], pool);
        for (&place, feature) in places.iter().zip(features.chunks(before.len())) {
            pool.set_feature(place, feature);
        }
        if !chain.reads_target {
            before.extend(&features[..features.len() - before.len()]);
            self.pass(specs, tokens, before, places, pool)?;
        }
        Ok(())
    }

    /// The residual stream after the last layer.
    fn pass(
        &self,
        (drafting, chain): Specs,
        tokens: &[u32],
        features: Vec<f32>,
        places: &[Place],
        pool: &mut Pool,
    ) -> Result<Vec<f32>> {
        let (model, start) = (&self.model, usize::from(!chain.reads_target));
        let places: Vec<_> = places.iter().map(|&place| Place { start, ..place }).collect();
        let normed = model.norm(features.clone(), &drafting.feature_norm)?;
        let joined = math::side_by_side(&[self.embed(tokens)?, normed.clone()], tokens.len());
        let (mut residual, mut direct) = match &chain.entry {
            ChainEntry::Projected(entry) => (model.project(&joined, entry)?, None),
            ChainEntry::Direct { is_normed } => {
                (if *is_normed { normed } else { features }, Some(&joined[..]))
            }
        };
        for (layer, cache) in model.spec().layers.iter().zip(&self.caches) {
            let mix = |input: &[f32]| {
                model.mix(layer, direct.take().unwrap_or(input), &places, (cache, pool))
            };
            model.layer(layer, &mut residual, &[], mix)?;
        }
        Ok(residual)
    }

    fn feature_before(&self, place: Place, pool: &Pool) -> Vec<f32> {
        let mut feature = pool.feature_before(place).to_vec();
        feature.resize(self.model.spec().embedding.columns, 0.0);
        feature
    }

    fn narrowed_logits(&self, chain: &ChainSpec, hidden: &[f32]) -> Result<Vec<f32>> {
        let logits = self.logits(hidden)?;
        let Some(clusters) = &chain.clusters else { return Ok(logits) };
        let scores = self.model.project(hidden, &clusters.scores)?;
        let (size, mut narrowed) =
            (logits.len() / scores.len(), vec![f32::NEG_INFINITY; logits.len()]);
        for cluster in best_candidates(&scores, clusters.kept) {
            for &token in &self.clustered[cluster.token as usize * size..][..size] {
                narrowed[token as usize] = logits[token as usize];
            }
        }
        Ok(narrowed)
    }
}
