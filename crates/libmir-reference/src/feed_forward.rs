//! The feed-forward branch: an MLP, experts, or both.

use libmir_models::{
    FeedForwardSpec, LayerSpec, MlpSpec, RoutedSpec, RouterSpec, SharedExpertSpec,
};
use rayon::prelude::*;

use crate::{Error, ReferenceModel, Result, math, router};

/// The rows that selected one expert, each with the expert's weight.
type Group = Vec<(usize, f32)>;

impl ReferenceModel {
    /// The branch's output, before its output norm.
    pub(crate) fn feed_forward(&self, layer: &LayerSpec, residual: &[f32]) -> Result<Vec<f32>> {
        let input = self.norm(residual.to_vec(), &layer.feed_forward_norm)?;
        let sum = |values| self.link.sum_if(layer.feed_forward.is_partial(), values);
        let routed = match &layer.feed_forward {
            FeedForwardSpec::Dense(mlp) => return sum(self.mlp(mlp, &input)?),
            FeedForwardSpec::Routed(routed) => routed,
            _ => return Err(Error::Unsupported("this kind of feed-forward layer".into())),
        };
        let Some(beside) = &routed.beside else {
            let mut output = self.experts(routed, residual, &input)?;
            if let Some(SharedExpertSpec { mlp, gate, .. }) = &routed.shared {
                math::add(&mut output, &self.gate(self.mlp(mlp, &input)?, &input, gate.as_ref())?);
            }
            return sum(output);
        };
        let dense = self.mlp(&beside.mlp, &input)?;
        let input = self.norm(residual.to_vec(), &beside.experts_norm)?;
        let mut both = sum([dense, self.experts(routed, residual, &input)?].concat())?;
        let experts = both.split_off(residual.len());
        let mut output = self.norm(both, &beside.mlp_output_norm)?;
        math::add(&mut output, &self.norm(experts, &beside.experts_output_norm)?);
        Ok(output)
    }

    /// Runs each expert once, on all rows that selected it. A row sums its experts by their ids.
    fn experts(&self, spec: &RoutedSpec, residual: &[f32], input: &[f32]) -> Result<Vec<f32>> {
        let width = self.spec().hidden_size;
        let mut groups = match &spec.router.norm {
            Some(norm) => self.route(&spec.router, &self.norm(residual.to_vec(), norm)?)?,
            None => self.route(&spec.router, input)?,
        };
        let run = |(expert, group): (&MlpSpec, Group)| {
            let rows = group.iter().flat_map(|(row, _)| &input[row * width..][..width]);
            Ok((self.mlp(expert, &rows.copied().collect::<Vec<_>>())?, group))
        };
        // Ranks may meet within an expert, and so must all take them in one order.
        let together = if self.link.ranks() > 1 { spec.experts.len() } else { 1 };
        let own = spec.experts.par_iter().zip(groups.par_drain(spec.expert_ids()));
        let used = own.with_min_len(together).filter(|(_, group)| !group.is_empty());
        let mut sums = vec![0.0; input.len()];
        for (outputs, group) in used.map(run).collect::<Result<Vec<_>>>()? {
            for (output, (row, weight)) in outputs.chunks(width).zip(group) {
                math::add_scaled(&mut sums[row * width..][..width], output, weight);
            }
        }
        Ok(sums)
    }

    /// The group of each expert.
    fn route(&self, spec: &RouterSpec, input: &[f32]) -> Result<Vec<Group>> {
        let count = spec.projection.output_features();
        let mut logits = self.project(input, &spec.projection)?;
        math::scale(&mut logits, spec.logit_scale);
        let scales = match &spec.expert_scales {
            Some(scales) => self.checkpoint.vector(scales)?,
            None => vec![1.0; count],
        };
        let biases =
            spec.sigmoid.as_ref().map(|it| self.checkpoint.vector(&it.biases)).transpose()?;
        let mut groups = vec![Group::new(); count];
        for (row, logits) in logits.chunks(count).enumerate() {
            let selected = match spec.sigmoid.as_ref().zip(biases.as_ref()) {
                Some((it, biases)) => router::select_by_sigmoid(
                    logits,
                    (biases, it.groups),
                    spec.selected,
                    spec.weighting,
                ),
                None => router::select(logits, spec.selected, spec.weighting),
            };
            for (expert, weight) in selected {
                groups[expert].push((row, weight * spec.weight_scale * scales[expert]));
            }
        }
        Ok(groups)
    }

    fn mlp(&self, spec: &MlpSpec, input: &[f32]) -> Result<Vec<f32>> {
        let (gate, up) = (self.project(input, &spec.gate)?, self.project(input, &spec.up)?);
        self.project(&math::activate(spec.activation, &gate, &up), &spec.down)
    }
}
