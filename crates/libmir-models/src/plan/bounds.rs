//! How large a layer's keys and values can be, so that FP8 pages can be scaled to hold them.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::Range;

use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::spec::{AttentionSpec, DecoderSpec, LatentSpec, Mixer, NormSpec};
use crate::weights::FLOAT_TYPES;

const LARGEST_FP8: f32 = 448.0;
const PROBE_ROWS: usize = 64;
/// Covers the error of a probe, and what a calibration did not meet. A floating format loses no
/// precision by it.
const MARGIN: f32 = 2.0;

/// What a checkpoint says of the size of one layer's keys and values. Of latent attention, the turned
/// part counts as the key, and the latent as the value.
#[derive(Clone, Debug, PartialEq)]
pub struct KvBounds {
    key: Bound,
    value: Bound,
    head_size: usize,
    amplitude: f32,
    /// The square of the length of the layer's input.
    input_squares: f32,
}

/// The most that the norm of a key's head can be, or an element of a value.
#[derive(Clone, Debug, PartialEq)]
struct Bound {
    /// Their place among the outputs of the mixer's inputs.
    features: Range<usize>,
    /// What a norm allows, whatever the projection gives.
    normed: Option<f32>,
    calibrated: Option<f32>,
}

impl Checkpoint {
    /// Reads any KV scales that layer number `index` was calibrated with, and the norms of its heads. A
    /// layer that writes no keys has no bounds.
    pub fn kv_bounds(&self, index: usize) -> Result<Option<KvBounds>> {
        let Some(layer) = self.spec().layers.get(index) else { return Ok(None) };
        let amplitude = layer.mixer.rope().map_or(1.0, |rope| rope.amplitude().max(1.0));
        let first = layer.mixer.inputs()[0].output_features();
        let (key, value, head_size) = match &layer.mixer {
            Mixer::Attention(spec) if spec.shares.is_none() => {
                let (root, width) = ((spec.head_size as f32).sqrt(), spec.key.output_features());
                let normed = spec.key_norm.as_ref().map(|norm| self.normed(norm)).transpose()?;
                let key = Bound {
                    features: first..first + width,
                    normed: normed.map(|bound| bound * amplitude),
                    // A calibration bounds single elements. Spreading can gather a whole head's in one.
                    calibrated: self.calibrated(spec, "k")?.map(|largest| root * largest),
                };
                let value = Bound {
                    features: first + width..first + 2 * width,
                    normed: spec.value_norm_epsilon.map(|_| root),
                    calibrated: self.calibrated(spec, "v")?,
                };
                (key, value, spec.head_size)
            }
            Mixer::Latent(LatentSpec { shape, latent_norm, .. }) => {
                let bound = |features, normed| Bound { features, normed, calibrated: None };
                let (middle, end) = (first + shape.latent_size, first + shape.kept_size());
                let value = bound(first..middle, Some(self.normed(latent_norm)?));
                (bound(middle..end, None), value, shape.rotary_size)
            }
            _ => return Ok(None),
        };
        let input_squares = self.input_squares(index)?;
        Ok(Some(KvBounds { key, value, head_size, amplitude, input_squares }))
    }

    /// The longest output of a norm.
    fn normed(&self, norm: &NormSpec) -> Result<f32> {
        Ok(((norm.size * norm.ranks()) as f32).sqrt() * largest(self.norm_weights(norm)?))
    }

    /// Without a norm, a layer's input is the embedding and all earlier branches. Their squares add up,
    /// as those of unrelated vectors do, and a bound by the length leaves room for related ones.
    fn input_squares(&self, index: usize) -> Result<f32> {
        let DecoderSpec { layers, hidden_size, embedding, embedding_scale, .. } = self.spec();
        if layers[index].attention_norm.is_some() {
            return Ok(*hidden_size as f32);
        }
        let squares = |values: &[f32]| values.iter().map(|value| value * value).sum::<f32>();
        let (mut row, mut total) = (vec![0.0; *hidden_size], 0.0_f32);
        for token in (0..embedding.rows).step_by(embedding.rows.div_ceil(PROBE_ROWS)) {
            self.matrix(embedding)?.read_f32(token..token + 1, 0..*hidden_size, &mut row)?;
            total = total.max(squares(&row) * embedding_scale * embedding_scale);
        }
        let exits = layers[..index]
            .iter()
            .map(|it| [&it.attention_output_norm, &it.feed_forward_output_norm]);
        for norm in exits.flatten() {
            let weights = norm.as_ref().map(|norm| self.norm_weights(norm)).transpose()?;
            total += weights.map_or(*hidden_size as f32, |weights| squares(&weights));
        }
        Ok(total)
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
    /// it is far beyond the checkpoint's calibration. `projected` is what the layer's input norm and
    /// its mixer's [inputs](Mixer::inputs), side by side, make of the [`probe`](Self::probe).
    ///
    /// A normed input has a fixed length, so no feature strays further from its bias than the length of
    /// its weights times that. Over random signs, a feature's deviation is the length of its weights.
    pub fn scales(&self, projected: &[f32]) -> [f32; 2] {
        let [keys, values] = [&self.key, &self.value].map(|bound| {
            bound
                .features
                .clone()
                .map(|feature| self.probed(projected, feature))
                .collect::<Vec<_>>()
        });
        let length = |head: &[f32]| head.iter().fold(0.0, |length, &bound| bound.hypot(length));
        let key = largest(keys.chunks(self.head_size).map(length)) * self.amplitude;
        [(&self.key, key), (&self.value, largest(values))].map(|(known, probed)| {
            let bound = known.normed.unwrap_or(probed).min(known.calibrated.unwrap_or(f32::MAX));
            (bound / LARGEST_FP8 * MARGIN).log2().ceil().clamp(-60.0, 60.0).exp2()
        })
    }

    fn probed(&self, rows: &[f32], feature: usize) -> f32 {
        let width = (rows.len() / PROBE_ROWS).max(1);
        let samples = || rows.iter().skip(feature).step_by(width).map(|&value| f64::from(value));
        let mean = samples().sum::<f64>() / PROBE_ROWS as f64;
        let variance =
            samples().map(|value| (value - mean).powi(2)).sum::<f64>() / PROBE_ROWS as f64;
        (mean.abs() + (variance * f64::from(self.input_squares)).sqrt()) as f32
    }
}

fn largest(values: impl IntoIterator<Item = f32>) -> f32 {
    values.into_iter().map(f32::abs).fold(0.0, f32::max)
}
