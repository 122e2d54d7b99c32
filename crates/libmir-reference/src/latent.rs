//! Latent attention, with each head's expansion applied to its query and to its result.

use libmir_models::{LatentShape, LatentSpec};
use rayon::prelude::*;

use crate::{
    ReferenceModel, Result,
    attention::{KvCache, weighted_sum},
    math,
    pool::{Place, Pool},
};

impl ReferenceModel {
    /// The heads' outputs.
    pub(crate) fn attend_to_latents(
        &self,
        spec: &LatentSpec,
        input: &[f32],
        places: &[Place],
        (cache, pool): (&KvCache, &mut Pool),
    ) -> Result<Vec<f32>> {
        let LatentShape { heads, latent_size, plain_size, rotary_size, value_size } = spec.shape;
        self.keep_latents(spec, input, places, (cache, pool))?;
        let mut queries = self.project(input, &spec.query)?;
        if let Some((norm, expansion)) = &spec.query_expansion {
            queries = self.project(&self.norm(queries, norm)?, expansion)?;
        }
        let [keys, values] = self.checkpoint.expansion(spec)?;
        let unwritten = vec![0.0; spec.shape.kept_size()];

        let attend = |(index, query): (usize, &[f32])| {
            let (place, head) = (places[index / heads], index % heads);
            let (plain, mut turned) = (&query[..plain_size], query[plain_size..].to_vec());
            math::rotate(&mut turned, &[place], rotary_size, &spec.rope);
            let key_rows = keys.chunks(latent_size).skip(head * plain_size);
            let query = [weighted_sum(plain, key_rows, latent_size), turned].concat();

            let slot = pool.slots(cache.place, place);
            let slot = |position| slot(position).filter(|slot| slot.len() == unwritten.len());
            let seen: Vec<_> = (place.start..place.end)
                .map(|position| slot(position).unwrap_or(&unwritten))
                .collect();
            let scores = seen.iter().map(|kept| spec.scale * math::dot(&query, kept));
            let mixed =
                weighted_sum(&math::softmax(scores.collect(), None), seen.into_iter(), latent_size);
            let value_rows = values.chunks(latent_size).skip(head * value_size).take(value_size);
            value_rows.map(move |row| math::dot(row, &mixed))
        };
        Ok(queries.par_chunks(spec.shape.key_size()).enumerate().flat_map_iter(attend).collect())
    }

    fn keep_latents(
        &self,
        spec: &LatentSpec,
        input: &[f32],
        places: &[Place],
        (cache, pool): (&KvCache, &mut Pool),
    ) -> Result<()> {
        let weights = self.checkpoint.norm_weights(&spec.latent_norm)?;
        let mut rows = self.project(input, &spec.latent)?;
        for (kept, &place) in rows.chunks_mut(spec.shape.kept_size()).zip(places) {
            let (latent, turned) = kept.split_at_mut(spec.shape.latent_size);
            math::rms_norm(latent, &weights, spec.latent_norm.epsilon);
            math::rotate(turned, &[place], spec.shape.rotary_size, &spec.rope);
            if let Some([key_scale, value_scale]) = cache.scales {
                math::round_to_fp8(turned, key_scale);
                math::round_to_fp8(latent, value_scale);
            }
            pool.set_slot(cache.place, place, kept.to_vec());
        }
        Ok(())
    }
}
