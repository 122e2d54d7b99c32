//! What a rank works out together with the others.

use std::{fmt, sync::Arc};

use libmir_models::{InputScale, InputShare, NormSpec};
use libmir_runtime::backend::Collective;

use crate::{Result, math};

/// A rank's end of a collective. A whole model has none, and so is its own sum.
#[derive(Clone, Default)]
pub(crate) struct Link(Option<Arc<dyn Collective<Buffer = [f32]> + Send + Sync>>);

impl Link {
    pub(crate) fn new(collective: impl Collective<Buffer = [f32]> + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(collective)))
    }

    pub(crate) fn ranks(&self) -> usize {
        self.0.as_ref().map_or(1, |collective| collective.ranks())
    }

    pub(crate) fn fail(&self, reason: &str) {
        self.0.iter().for_each(|collective| collective.fail(reason));
    }

    /// The sums over all ranks of values that are partial.
    pub(crate) fn sum_if(&self, is_partial: bool, mut values: Vec<f32>) -> Result<Vec<f32>> {
        if let Some(collective) = self.0.as_ref().filter(|_| is_partial) {
            collective.sum(&mut values)?;
        }
        Ok(values)
    }

    /// Joins each rank's rows of `width` logits into rows of the `vocabulary`.
    pub(crate) fn gather_logits(
        &self,
        own: &[f32],
        width: usize,
        vocabulary: usize,
    ) -> Result<Vec<f32>> {
        let Some(collective) = &self.0 else { return Ok(own.into()) };
        let (rows, each) = (own.len() / width, vocabulary.div_ceil(self.ranks()));
        let mut all = vec![0.0; self.ranks() * rows * each];
        collective.gather(&pad(own, width, 0, each), &mut all)?;
        let row = |row| all.chunks(each).skip(row).step_by(rows).flatten().take(vocabulary);
        Ok((0..rows).flat_map(row).copied().collect())
    }

    /// RMSNorm, of which each rank has some elements of every row.
    pub(crate) fn norm(&self, values: &mut [f32], weights: &[f32], spec: &NormSpec) -> Result<()> {
        let squares = values.chunks(spec.size).map(|row| math::dot(row, row)).collect();
        for (row, squares) in values.chunks_mut(spec.size).zip(self.sum_if(true, squares)?) {
            math::weigh(row, weights, squares / (spec.size * spec.ranks()) as f32, spec.epsilon);
        }
        Ok(())
    }

    /// Rounds a rank's `width` inputs of each row as the whole model does, whose scales follow from all.
    pub(crate) fn round_inputs(
        &self,
        (own, width): (&[f32], usize),
        InputShare { first, total, .. }: InputShare,
        scale: InputScale,
    ) -> Result<Vec<f32>> {
        let is_dynamic = !matches!(scale, InputScale::Fixed(_));
        let all = self.sum_if(is_dynamic, pad(own, width, first, total))?;
        let rounded = math::round_inputs(&all, total, scale);
        Ok(rounded.chunks(total).flat_map(|row| &row[first..][..width]).copied().collect())
    }
}

/// Puts rows of `width` into rows of `total` zeros, from column `first` on.
fn pad(rows: &[f32], width: usize, first: usize, total: usize) -> Vec<f32> {
    let mut padded = vec![0.0; rows.len() / width * total];
    for (padded, row) in padded.chunks_mut(total).zip(rows.chunks(width)) {
        padded[first..][..width].copy_from_slice(row);
    }
    padded
}

impl fmt::Debug for Link {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rank = self.0.as_ref().map_or(0, |collective| collective.rank());
        write!(formatter, "rank {rank} of {}", self.ranks())
    }
}
