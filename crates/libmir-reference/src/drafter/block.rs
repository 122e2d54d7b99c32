//! Drafters that fill in a block of masks in one pass.

use libmir_models::{BlockConvolution, BlockSpec, DraftingSpec, LayerSpec, NormSpec, SelectorSpec};
use libmir_runtime::backend::Draft;

use super::parts::Drafter;
use crate::error::Result;
use crate::math;
use crate::model::Heads;
use crate::pool::{Place, Pool};
use crate::sampler::best_candidates;

impl Drafter {
    /// The block is as long as the drafts need.
    pub(super) fn guess_block(
        &self,
        block: &BlockSpec,
        token: u32,
        places: &[Place],
        pool: &mut Pool,
    ) -> Result<Vec<Draft>> {
        let (model, spec, end) =
            (&self.model, self.model.spec(), places[0].position + places.len());
        let places: Vec<_> = places.iter().map(|&place| Place { end, ..place }).collect();
        let mut tokens = vec![block.mask_token; places.len()];
        tokens[0] = token;
        let mut residual = self.embed(&tokens)?;
        for (index, (layer, cache)) in spec.layers.iter().zip(&self.caches).enumerate() {
            let around = |branch: usize| block.convolutions.get(index).map(|both| &both[branch]);
            self.add_branch(&mut residual, &layer.attention_norm, around(0), |input| {
                model.project(
                    &model.mix(layer, input, &places, (cache, pool))?,
                    layer.mixer.output(),
                )
            })?;
            let bare = LayerSpec::new(layer.mixer.clone(), layer.feed_forward.clone());
            self.add_branch(&mut residual, &layer.feed_forward_norm, around(1), |input| {
                model.feed_forward(&bare, input)
            })?;
        }

        let (hidden, mut last) = (model.norm(residual, &spec.final_norm)?, token);
        let guess = |row| {
            let mut draft = self.best(self.logits(row)?);
            if let Some(selector) = &block.selector {
                draft.token = self.select(selector, last, row, &draft.logits)?;
            }
            last = draft.token;
            Ok(draft)
        };
        hidden.chunks(spec.hidden_size).skip(1).map(guess).collect()
    }

    pub(super) fn learn_block(
        &self,
        drafting: &DraftingSpec,
        features: Vec<f32>,
        places: &[Place],
        pool: &mut Pool,
    ) -> Result<()> {
        let context = self.model.norm(features, &drafting.feature_norm)?;
        let layers = self.model.spec().layers.iter().filter_map(LayerSpec::attention);
        for (spec, cache) in layers.zip(&self.caches) {
            let Heads { mut keys, values, .. } = self.model.heads(spec, &context)?;
            math::rotate(&mut keys, places, spec.head_size, &spec.rope);
            cache.write(spec, pool, places, [keys, values]);
        }
        Ok(())
    }

    fn add_branch(
        &self,
        residual: &mut [f32],
        norm: &Option<NormSpec>,
        around: Option<&BlockConvolution>,
        branch: impl FnOnce(&[f32]) -> Result<Vec<f32>>,
    ) -> Result<()> {
        let input = self.model.norm(residual.to_vec(), norm)?;
        let output = match around {
            Some(spec) => {
                let base = self.model.checkpoint.vector(&spec.base)?;
                let changes = self.model.project(&input, &spec.change)?;
                let half = |half, rows: &[f32]| convolve(rows, half, spec.taps, &base, &changes);
                half(1, &branch(&half(0, &input))?)
            }
            None => branch(&input)?,
        };
        math::add(residual, &output);
        Ok(())
    }

    fn select(
        &self,
        spec: &SelectorSpec,
        last: u32,
        hidden: &[f32],
        logits: &[f32],
    ) -> Result<u32> {
        let (context, previous) = (
            self.model.project(hidden, &spec.context)?,
            self.model.look_up(&spec.previous, &[last], 1.0)?,
        );
        let query: Vec<_> =
            context.iter().zip(previous).map(|(left, right)| left * right).collect();
        let mut scores = vec![f32::NEG_INFINITY; logits.len()];
        for candidate in best_candidates(logits, spec.candidates) {
            let row = candidate.token as usize;
            let next = self.model.look_up(&spec.next, &[self.head_tokens[row]], 1.0)?;
            scores[row] = candidate.logit + math::dot(&query, &next);
        }
        Ok(self.best(scores).token)
    }
}

/// Mixes each row with those before it, by one `half` of the weights.
fn convolve(rows: &[f32], half: usize, taps: usize, base: &[f32], changes: &[f32]) -> Vec<f32> {
    let width = base.len() / (2 * taps);
    let groups = changes.len() / (rows.len() / width) / (2 * taps);
    let mix = |index: usize| {
        let (row, channel) = (index / width, index % width);
        let terms = (0..taps.min(row + 1)).map(|back| {
            let tap = half * taps + back;
            let change = changes[(row * 2 * taps + tap) * groups + channel / (width / groups)];
            (base[tap * width + channel] + change) * rows[index - back * width]
        });
        terms.sum()
    };
    (0..rows.len()).map(mix).collect()
}
