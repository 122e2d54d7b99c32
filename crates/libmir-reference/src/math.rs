//! The arithmetic of a layer, on row-major slices.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use libmir_models::{Activation, Gelu, InputScale, Matrix, RopeSpec};
use rayon::prelude::*;

use crate::{Result, pool::Place};

/// Independent partial sums of a dot product, which let the compiler vectorize it.
const LANES: usize = 16;
/// Weight rows widened to f32 at a time: few enough to stay in the nearest cache.
const TILE_ROWS: usize = 8;
const FP8_MAX: f32 = 448.0;

pub(crate) fn dot(left: &[f32], right: &[f32]) -> f32 {
    let (left, left_rest) = left.as_chunks::<LANES>();
    let (right, right_rest) = right.as_chunks::<LANES>();
    let mut sums = [0.0; LANES];
    for (left, right) in left.iter().zip(right) {
        for lane in 0..LANES {
            sums[lane] += left[lane] * right[lane];
        }
    }
    let rest = left_rest.iter().zip(right_rest).map(|(left, right)| left * right);
    sums.into_iter().chain(rest).sum()
}

/// Multiplies each row of `input` by `weight`, which stays in its stored type. The rows are first rounded
/// to FP8, if the weight asks for that.
pub(crate) fn linear(input: &[f32], weight: Matrix) -> Result<Vec<f32>> {
    let rounded = weight.input_scale().map(|scale| round_inputs(input, weight.columns(), scale));
    product(rounded.as_deref().unwrap_or(input), weight)
}

/// The same for rows that need no more rounding.
pub(crate) fn product(input: &[f32], weight: Matrix) -> Result<Vec<f32>> {
    let (features, width) = (weight.rows(), weight.columns());
    let rows = input.len() / width;
    // Each task owns some output features, so the result starts out feature-major.
    let mut transposed = vec![0.0; features * rows];
    transposed.par_chunks_mut(TILE_ROWS * rows).enumerate().try_for_each_init(
        || vec![0.0; TILE_ROWS * width],
        |tile, (index, output)| {
            let (first, count) = (index * TILE_ROWS, output.len() / rows);
            let tile = &mut tile[..count * width];
            weight.read_f32(first..first + count, 0..width, tile)?;
            for (row, input) in input.chunks(width).enumerate() {
                for (feature, weights) in tile.chunks(width).enumerate() {
                    output[feature * rows + row] = dot(input, weights);
                }
            }
            Ok::<_, libmir_models::Error>(())
        },
    )?;
    Ok((0..rows).flat_map(|row| transposed[row..].iter().step_by(rows).copied()).collect())
}

/// Joins matrices of so many `rows`, row by row.
pub(crate) fn side_by_side(parts: &[Vec<f32>], rows: usize) -> Vec<f32> {
    let row = |row| parts.iter().flat_map(move |part| part.chunks(part.len() / rows).nth(row));
    (0..rows).flat_map(row).collect::<Vec<_>>().concat()
}

/// Adds `addend` to `values`, repeating it for each row if it is one row.
pub(crate) fn add(values: &mut [f32], addend: &[f32]) {
    for (value, addend) in values.iter_mut().zip(addend.iter().cycle()) {
        *value += addend;
    }
}

/// Adds `factor` times `addend` to `values`.
pub(crate) fn add_scaled(values: &mut [f32], addend: &[f32], factor: f32) {
    for (value, addend) in values.iter_mut().zip(addend) {
        *value += factor * addend;
    }
}

pub(crate) fn scale(values: &mut [f32], factor: f32) {
    values.iter_mut().for_each(|value| *value *= factor);
}

/// A sink takes its share of the weight, and has no value to give it to.
pub(crate) fn softmax(mut scores: Vec<f32>, sink: Option<f32>) -> Vec<f32> {
    let sink = sink.unwrap_or(f32::NEG_INFINITY);
    let best = scores.iter().copied().fold(sink, f32::max);
    scores.iter_mut().for_each(|score| *score = (*score - best).exp());
    let total = scores.iter().sum::<f32>() + (sink - best).exp();
    scores.iter_mut().for_each(|score| *score /= total);
    scores
}

/// Normalizes each run of `weights.len()` values.
pub(crate) fn rms_norm(values: &mut [f32], weights: &[f32], epsilon: f32) {
    for row in values.chunks_mut(weights.len()) {
        weigh(row, weights, dot(row, row) / row.len() as f32, epsilon);
    }
}

/// Normalizes a row whose mean square is known.
pub(crate) fn weigh(row: &mut [f32], weights: &[f32], mean_square: f32, epsilon: f32) {
    let scale = (mean_square + epsilon).sqrt().recip();
    for (value, weight) in row.iter_mut().zip(weights) {
        *value = *value * scale * weight;
    }
}

/// Normalizes each run of `weights.len()` values to a mean of 0 and a variance of 1, and then weighs them.
pub(crate) fn layer_norm(values: &mut [f32], weights: &[f32], biases: &[f32], epsilon: f32) {
    for row in values.chunks_mut(weights.len()) {
        let mean = row.iter().sum::<f32>() / weights.len() as f32;
        add(row, &[-mean]);
    }
    rms_norm(values, weights, epsilon);
    add(values, biases);
}

/// Rotates every head of each row by that row's place.
pub(crate) fn rotate(values: &mut [f32], places: &[Place], head_size: usize, rope: &RopeSpec) {
    let (frequencies, axes) = (rope.frequencies(), rope.axes());
    let width = values.len() / places.len();
    for (row, place) in values.chunks_mut(width).zip(places) {
        let position = |pair: usize| match &axes {
            Some(axes) => place.coordinates[usize::from(axes[pair])],
            None => place.position,
        };
        let angles = frequencies.iter().enumerate().map(|(pair, it)| position(pair) as f32 * it);
        turn(row, head_size, &angles.collect::<Vec<_>>(), rope);
    }
}

/// Turns the pairs of each head by an angle each.
pub(crate) fn turn(heads: &mut [f32], head_size: usize, angles: &[f32], rope: &RopeSpec) {
    let amplitude = rope.amplitude();
    for (pair, angle) in angles.iter().enumerate() {
        let (first, second) = if rope.is_interleaved {
            (2 * pair, 2 * pair + 1)
        } else {
            (pair, pair + angles.len())
        };
        let (sin, cos) = angle.sin_cos();
        for head in heads.chunks_mut(head_size) {
            let (x, y) = (head[first] * amplitude, head[second] * amplitude);
            (head[first], head[second]) = (x * cos - y * sin, y * cos + x * sin);
        }
    }
}

/// Joins each gate with its up value.
pub(crate) fn activate(activation: Activation, gates: &[f32], ups: &[f32]) -> Vec<f32> {
    let join = |(&gate, &up): (&f32, &f32)| match activation {
        Activation::Silu => swish(gate, 1.0) * up,
        Activation::GeluTanh => gelu(gate, Gelu::Tanh) * up,
        Activation::Clamped { alpha, limit } => {
            swish(gate.clamp(f32::NEG_INFINITY, limit), alpha) * (up.clamp(-limit, limit) + 1.0)
        }
    };
    gates.iter().zip(ups).map(join).collect()
}

pub(crate) fn sigmoid(value: f32) -> f32 {
    (1.0 + (-value).exp()).recip()
}

/// SiLU, if `slope` is 1.
pub(crate) fn swish(x: f32, slope: f32) -> f32 {
    x / (1.0 + (-slope * x).exp())
}

pub(crate) fn gelu(x: f32, form: Gelu) -> f32 {
    let step = match form {
        Gelu::Exact => libm::erff(x * FRAC_1_SQRT_2),
        Gelu::Tanh => (FRAC_2_PI.sqrt() * (x + 0.044715 * x * x * x)).tanh(),
    };
    0.5 * x * (1.0 + step)
}

/// An orthogonal transform that is its own inverse. The length must be a power of two.
pub(crate) fn walsh_hadamard(values: &mut [f32]) {
    for half in (0..values.len().ilog2()).map(|bit| 1 << bit) {
        for (lows, highs) in values.chunks_mut(2 * half).map(|run| run.split_at_mut(half)) {
            for (low, high) in lows.iter_mut().zip(highs) {
                (*low, *high) = ((*low + *high) * FRAC_1_SQRT_2, (*low - *high) * FRAC_1_SQRT_2);
            }
        }
    }
}

/// What FP8 leaves of rows of `width`.
pub(crate) fn round_inputs(input: &[f32], width: usize, scale: InputScale) -> Vec<f32> {
    let span = if scale == InputScale::Group { InputScale::GROUP_SIZE } else { width };
    let mut rounded = input.to_vec();
    for values in rounded.chunks_mut(width).flat_map(|row| row.chunks_mut(span)) {
        let scale = match scale {
            InputScale::Fixed(scale) => scale,
            InputScale::Token | InputScale::Group => {
                let largest = values.iter().map(|value| value.abs()).fold(0.0, f32::max);
                (largest / FP8_MAX).max(f32::MIN_POSITIVE)
            }
        };
        round_to_fp8(values, scale);
    }
    rounded
}

/// Rounds each value to E4M3, in units of `scale`.
pub(crate) fn round_to_fp8(values: &mut [f32], scale: f32) {
    values.iter_mut().for_each(|value| *value = round_to_e4m3(*value / scale) * scale);
}

/// The nearest E4M3 value, with ties to even. It saturates, and keeps NaN.
fn round_to_e4m3(value: f32) -> f32 {
    const LEAST_NORMAL: f32 = 1.0 / 64.0;
    const STEPS_IN_A_BINADE: f32 = 8.0;
    let value = value.clamp(-FP8_MAX, FP8_MAX);
    let binade = f32::from_bits(value.to_bits() & f32::INFINITY.to_bits());
    let step = binade.max(LEAST_NORMAL) / STEPS_IN_A_BINADE;
    (value / step).round_ties_even() * step
}

#[cfg(test)]
mod tests {
    use super::{InputScale, round_inputs, round_to_e4m3, softmax, walsh_hadamard};

    #[test]
    fn one_large_element_spreads_evenly_and_comes_back() {
        let mut values = [0.0, 0.0, 0.0, 8.0];
        for expected in [[4.0, -4.0, -4.0, 4.0], values] {
            walsh_hadamard(&mut values);
            assert_eq!(values.map(f32::round), expected);
        }
    }

    #[test]
    fn e4m3_rounds_to_even_and_saturates() {
        let least = 1.0 / 512.0;
        let values = [17.0, 19.0, -0.3, 470.0, f32::NEG_INFINITY, 0.5 * least, 1.5 * least];
        let rounded = [16.0, 20.0, -0.3125, 448.0, -448.0, 0.0, 2.0 * least];
        assert_eq!(values.map(round_to_e4m3), rounded);
        assert!(round_to_e4m3(f32::NAN).is_nan());
    }

    #[test]
    fn each_kind_of_input_scale_spans_its_own_columns() {
        // A row with a short second group, a row of zeros, and one with NaN.
        let (width, places) = (130, [0, 1, 128, 129]);
        let mut rows = vec![0.0; 3 * width];
        places.into_iter().zip([-896.0, 34.5, 21.0, 13.0]).for_each(|(at, it)| rows[at] = it);
        rows[2 * width] = f32::NAN;
        for (scale, expected) in [
            (InputScale::Fixed(0.5), [-224.0, 36.0, 20.0, 13.0]),
            (InputScale::Token, [-896.0, 36.0, 20.0, 13.0]),
            (InputScale::Group, [-896.0, 36.0, 21.0, 13.5]),
        ] {
            let rounded = round_inputs(&rows, width, scale);
            assert_eq!(places.map(|at| rounded[at]), expected, "{scale:?}");
            assert_eq!(rounded[width..2 * width], vec![0.0; width]);
            assert!(rounded[2 * width].is_nan());
        }
    }

    #[test]
    fn a_sink_takes_its_share_of_the_weight() {
        assert_eq!(softmax(vec![900.0; 2], None), [0.5; 2]);
        assert_eq!(softmax(vec![900.0; 3], Some(900.0)), [0.25; 3]);
        assert_eq!(softmax(vec![0.0], Some(900.0)), [0.0]);
    }
}
