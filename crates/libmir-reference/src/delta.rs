//! The gated delta rule, a token at a time.

use libmir_models::{DeltaShape, DeltaSpec, LayerPlace};
use rayon::prelude::*;

use crate::error::Result;
use crate::math;
use crate::model::ReferenceModel;
use crate::pool::{Place, Pool};

/// Is added to the squared length of a query or a key.
const LENGTH_EPSILON: f32 = 1e-6;

impl ReferenceModel {
    /// The heads' output for each row of `input`, which lies at its place in a sequence.
    pub(crate) fn delta(
        &self,
        spec: &DeltaSpec,
        input: &[f32],
        places: &[Place],
        (layer, pool): (LayerPlace, &mut Pool),
    ) -> Result<Vec<f32>> {
        let shape = spec.shape;
        let [queries, keys, values, strengths, steps] =
            [&spec.query, &spec.key, &spec.value, &spec.strength, &spec.step]
                .map(|it| self.project(input, it));
        let (parts, strengths, steps) = ([queries?, keys?, values?], strengths?, steps?);
        let [taps, log_rates, step_biases] =
            [&spec.convolution, &spec.log_rates, &spec.step_biases]
                .map(|it| self.checkpoint.vector(it));
        let (taps, log_rates, step_biases) = (taps?, log_rates?, step_biases?);

        // A state is each head's matrix, and then the inputs that the convolution reaches over.
        let (matrices, mut row, mut output) = (shape.value_width() * shape.key_size, 0, Vec::new());
        for sequence in places.chunk_by(|left, right| left.sequence == right.sequence) {
            let mut state = pool.state(layer, sequence[0]).unwrap_or_default();
            state.resize(matrices + taps.len(), 0.0);
            for &place in sequence {
                if place.is_draft {
                    pool.keep_state(layer, place, state.clone());
                }
                let (heads, inputs) = state.split_at_mut(matrices);
                let own =
                    parts.iter().flat_map(|part| part.chunks(part.len() / places.len()).nth(row));
                let convolved = convolve(own.flatten(), inputs, &taps, spec.taps());
                let gates = |head: usize| {
                    let at = row * shape.value_heads + head;
                    let rate = log_rates[head].exp() * softplus(steps[at] + step_biases[head]);
                    [math::sigmoid(strengths[at]), (-rate).exp()]
                };
                let heads = heads.par_chunks_mut(shape.key_size * shape.value_size).enumerate();
                output.par_extend(heads.flat_map_iter(|(head, state)| {
                    advance(state, vectors(shape, &convolved, head), gates(head))
                }));
                row += 1;
            }
            pool.set_state(layer, sequence[0], state);
        }

        let (normed, gates) = (self.norm(output, &spec.norm)?, self.project(input, &spec.gate)?);
        Ok(normed
            .into_iter()
            .zip(gates)
            .map(|(value, gate)| value * math::swish(gate, 1.0))
            .collect())
    }
}

/// Shifts a token's channels into their last `inputs`, and activates what the `taps` make of those.
fn convolve<'a>(
    token: impl Iterator<Item = &'a f32>,
    inputs: &mut [f32],
    taps: &[f32],
    reach: usize,
) -> Vec<f32> {
    let channels = token.zip(inputs.chunks_mut(reach)).zip(taps.chunks(reach));
    let convolved = channels.map(|((&latest, inputs), taps)| {
        inputs.rotate_left(1);
        inputs[reach - 1] = latest;
        math::swish(dot(inputs, taps), 1.0)
    });
    convolved.collect()
}

/// The query, the key and the value of a value head.
fn vectors(shape: DeltaShape, convolved: &[f32], head: usize) -> [Vec<f32>; 3] {
    let DeltaShape { key_heads, value_heads, key_size, value_size } = shape;
    let scaled = |part: usize, length: f32| {
        let start = (part * key_heads + head / (value_heads / key_heads)) * key_size;
        let vector = &convolved[start..][..key_size];
        let factor = length / (dot(vector, vector) + LENGTH_EPSILON).sqrt();
        vector.iter().map(|element| element * factor).collect()
    };
    let value = &convolved[2 * shape.key_width() + head * value_size..][..value_size];
    [scaled(0, (key_size as f32).sqrt().recip()), scaled(1, 1.0), value.into()]
}

/// Takes a state of `[value_size, key_size]` past one token, and gives its output.
fn advance(
    state: &mut [f32],
    [query, key, value]: [Vec<f32>; 3],
    [strength, kept]: [f32; 2],
) -> Vec<f32> {
    let outputs = state.chunks_mut(key.len()).zip(value).map(|(row, value)| {
        math::scale(row, kept);
        let update = strength * (value - dot(row, &key));
        math::add_scaled(row, &key, update);
        dot(row, &query)
    });
    outputs.collect()
}

fn dot(left: &[f32], right: &[f32]) -> f32 {
    left.iter().zip(right).map(|(left, right)| left * right).sum()
}

fn softplus(value: f32) -> f32 {
    value.max(0.0) + (-value.abs()).exp().ln_1p()
}
