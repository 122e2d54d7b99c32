//! Splits a mixer by its heads. All ranks get as many, so that their KV pools have one layout.

use std::ops::Range;

use super::cutter::{Cutter, Reason};
use crate::{
    AttentionSpec, DeltaShape, DeltaSpec, Expansion, LatentSpec, Mixer, ProjectionSpec,
    weights::Runs,
};

impl Cutter<'_> {
    pub(super) fn mixer(&mut self, mixer: &mut Mixer) -> Result<(), Reason> {
        match mixer {
            Mixer::Attention(spec) => self.attention(spec),
            Mixer::Latent(spec) => self.latent(spec),
            Mixer::Delta(spec) => self.delta(spec),
        }
    }

    fn attention(&mut self, spec: &mut AttentionSpec) -> Result<(), Reason> {
        let size = spec.head_size;
        let heads = self.heads(spec.query_heads, "query heads")?;
        let kv_heads = self.shared_heads(spec.kv_heads, "KV heads")?;
        let (queries, keys) = (features(&heads, size), features(&kv_heads, size));
        for projection in [&mut spec.query].into_iter().chain(&mut spec.gate) {
            self.outputs(projection, queries.clone());
        }
        for projection in [&mut spec.key, &mut spec.value] {
            self.outputs(projection, keys.clone());
        }
        for (norm, own) in [(&mut spec.query_norm, queries), (&mut spec.key_norm, keys)] {
            // Heads are repeated equally often, which leaves their mean square as it is.
            if let Some(norm) = norm.as_mut().filter(|norm| norm.size > size) {
                (norm.size, norm.ranks) = (own.len(), self.ranks);
                norm.weight.iter_mut().for_each(|weight| self.vector(weight, own.clone()));
            }
        }
        spec.sinks.iter_mut().for_each(|sinks| self.vector(sinks, heads.clone()));
        (spec.query_heads, spec.kv_heads) = (heads.len(), kv_heads.len());
        self.output(&mut spec.output)
    }

    /// Every head reads the whole latent, so every rank makes and keeps it.
    fn latent(&mut self, spec: &mut LatentSpec) -> Result<(), Reason> {
        let (shape, heads) = (spec.shape, self.heads(spec.shape.heads, "latent heads")?);
        let query = spec.query_expansion.as_mut().map_or(&mut spec.query, |(_, it)| it);
        self.outputs(query, features(&heads, shape.key_size()));
        match &mut spec.expansion {
            Expansion::Joined(joined) => {
                self.rows(joined, features(&heads, shape.plain_size + shape.value_size));
            }
            Expansion::ByHead(all) => *all = all[heads.clone()].into(),
        }
        spec.shape.heads = heads.len();
        self.output(&mut spec.output)
    }

    fn delta(&mut self, spec: &mut DeltaSpec) -> Result<(), Reason> {
        let (shape, taps) = (spec.shape, spec.taps());
        let heads = self.heads(shape.value_heads, "recurrent value heads")?;
        let key_heads = self.shared_heads(shape.key_heads, "recurrent key heads")?;
        let keys = features(&key_heads, shape.key_size);
        let values = features(&heads, shape.value_size);
        for (projections, own) in [
            ([&mut spec.query, &mut spec.key], &keys),
            ([&mut spec.value, &mut spec.gate], &values),
            ([&mut spec.strength, &mut spec.step], &heads),
        ] {
            projections.into_iter().for_each(|projection| self.outputs(projection, own.clone()));
        }
        let channels = [&keys, &keys, &values].into_iter().enumerate().map(|(index, own)| {
            let before = index * shape.key_width();
            features(&(before + own.start..before + own.end), taps)
        });
        self.vector(&mut spec.convolution, channels.collect::<Runs>());
        self.vector(&mut spec.log_rates, heads.clone());
        self.vector(&mut spec.step_biases, heads.clone());
        spec.shape = DeltaShape { key_heads: key_heads.len(), value_heads: heads.len(), ..shape };
        self.output(&mut spec.output)
    }

    fn output(&mut self, spec: &mut ProjectionSpec) -> Result<(), Reason> {
        let each = spec.weight.columns / self.ranks;
        let shares = (0..self.ranks).map(|rank| features(&(rank..rank + 1), each));
        self.inputs(spec, &shares.collect::<Vec<_>>())
    }

    fn heads(&self, count: usize, kind: &str) -> Result<Range<usize>, Reason> {
        match count.is_multiple_of(self.ranks) {
            true => Ok(features(&(self.rank..self.rank + 1), count / self.ranks)),
            false => Err(format!("its {count} {kind} do not divide evenly")),
        }
    }

    /// Heads that serve several others. Where they are fewer than the ranks, neighbours have the same one.
    fn shared_heads(&self, count: usize, kind: &str) -> Result<Range<usize>, Reason> {
        if !self.ranks.is_multiple_of(count) {
            return self.heads(count, kind);
        }
        let head = self.rank / (self.ranks / count);
        Ok(head..head + 1)
    }
}

/// The elements of some `heads` of one `size`.
fn features(heads: &Range<usize>, size: usize) -> Range<usize> {
    heads.start * size..heads.end * size
}
