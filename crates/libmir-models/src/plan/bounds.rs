//! How large a layer's keys and values can be, so that FP8 pages can be scaled to hold them.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::spec::AttentionSpec;
use crate::weights::FLOAT_TYPES;

const LARGEST_FP8: f32 = 448.0;
const PROBE_ROWS: usize = 64;
/// Covers the error of a probe, and what a calibration did not meet. A floating format loses no
/// precision by it.
const MARGIN: f32 = 2.0;

/// What a checkpoint says of the size of one layer's keys and values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct KvBounds {
    /// The most that the norm of a key's head can be, and an element of a value.
    key: f32,
    value: f32,
    /// Whether norms decide those, whatever the projections give.
    is_normed: [bool; 2],
    head_size: usize,
    amplitude: f32,
}

impl Checkpoint {
    /// Reads any KV scales that a layer was calibrated with, and the norms of its heads.
    pub fn kv_bounds(&self, spec: &AttentionSpec) -> Result<KvBounds> {
        let (root, amplitude) = ((spec.head_size as f32).sqrt(), spec.rope.amplitude().max(1.0));
        let key_norm = spec.key_norm.as_ref().map(|norm| self.norm_weights(norm)).transpose()?;
        let normed_key = key_norm.map(|weights| root * largest(weights) * amplitude);
        let normed_value = spec.value_norm_epsilon.map(|_| root);
        // A calibration bounds single elements. Spreading can gather a whole head's in one.
        let calibrated_key = self.calibrated(spec, "k")?.map(|largest| root * largest);
        let least =
            |bounds: [Option<f32>; 2]| bounds.into_iter().flatten().fold(f32::MAX, f32::min);
        Ok(KvBounds {
            key: least([normed_key, calibrated_key]),
            value: least([normed_value, self.calibrated(spec, "v")?]),
            is_normed: [normed_key.is_some(), normed_value.is_some()],
            head_size: spec.head_size,
            amplitude,
        })
    }

    /// The largest element that the scale of `k` or `v` was made for, under any tool's name for it.
    fn calibrated(&self, spec: &AttentionSpec, role: &str) -> Result<Option<f32>> {
        let module = spec.key.weight.name.rsplitn(3, '.').last().unwrap_or_default();
        let names = [
            format!("{module}.{role}_scale"),
            format!("{module}.{role}_proj.{role}_scale"),
            format!("{module}.{role}_proj.output_scale"),
            format!("{module}.kv_scale"),
        ];
        for name in names {
            let Ok((_, tensor)) = self.find(&name) else { continue };
            tensor.check_type(&name, &FLOAT_TYPES)?;
            let mut scales = vec![0.0; tensor.shape.iter().product()];
            tensor.copy_f32(0, &mut scales);
            if !scales.iter().all(|scale| scale.is_finite()) {
                return Err(Error::Contradiction { name, reason: "is no finite KV scale".into() });
            }
            // A tool that did not calibrate leaves zeros or ones.
            let scale = Some(largest(scales)).filter(|&scale| scale != 0.0 && scale != 1.0);
            return Ok(scale.map(|scale| scale * LARGEST_FP8));
        }
        Ok(None)
    }
}

impl KvBounds {
    /// Rows of a residual stream for [`scales`](Self::scales): signs that are the same on every call.
    pub fn probe(hidden_size: usize) -> Vec<f32> {
        let hasher = BuildHasherDefault::<DefaultHasher>::default();
        let sign = |index| if hasher.hash_one(index) & 1 == 0 { 1.0 } else { -1.0 };
        (0..PROBE_ROWS * hidden_size).map(sign).collect()
    }

    /// The scales of the layer's FP8 keys and values: powers of two under which none saturates, unless
    /// it is far beyond the checkpoint's calibration. `keys` and `values` are what the layer's input
    /// norm and projections make of the [`probe`](Self::probe).
    ///
    /// A normed input has a fixed length, so no feature strays further from its bias than the length of
    /// its weights times that. Over random signs, a feature's deviation is the length of its weights.
    pub fn scales(&self, hidden_size: usize, keys: &[f32], values: &[f32]) -> [f32; 2] {
        let [keys, values] = [keys, values].map(|rows| feature_bounds(rows, hidden_size));
        let length = |head: &[f32]| head.iter().fold(0.0, |length, &bound| bound.hypot(length));
        let key = largest(keys.chunks(self.head_size).map(length)) * self.amplitude;
        let bounds = [(self.key, key), (self.value, largest(values))];
        [0, 1].map(|index| {
            let (known, probed) = bounds[index];
            let bound = if self.is_normed[index] { known } else { known.min(probed) };
            (bound / LARGEST_FP8 * MARGIN).log2().ceil().clamp(-60.0, 60.0).exp2()
        })
    }
}

fn feature_bounds(rows: &[f32], hidden_size: usize) -> Vec<f32> {
    let width = rows.len() / PROBE_ROWS;
    let bound = |feature| {
        let samples = || rows.iter().skip(feature).step_by(width).map(|&value| f64::from(value));
        let mean = samples().sum::<f64>() / PROBE_ROWS as f64;
        let variance =
            samples().map(|value| (value - mean).powi(2)).sum::<f64>() / PROBE_ROWS as f64;
        (mean.abs() + (variance * hidden_size as f64).sqrt()) as f32
    };
    (0..width).map(bound).collect()
}

fn largest(values: impl IntoIterator<Item = f32>) -> f32 {
    values.into_iter().map(f32::abs).fold(0.0, f32::max)
}
