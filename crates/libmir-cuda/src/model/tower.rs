use libmir_models::{Checkpoint, VisionSpec};
use mircuda::{DeviceBuffer, bf16};
use mircuda_ops::{Epilogue, NormWeight};

use super::{Layer, Loader, Projection, lower};
use crate::{CudaBackend, Error, Result};

/// A vision tower's weights on the device.
#[derive(Debug)]
pub(crate) struct Tower {
    pub spec: VisionSpec,
    /// Adds to the position embeddings.
    pub patch_projection: Projection,
    /// Only the rows that an image can reach.
    pub positions: [DeviceBuffer<bf16>; 2],
    pub layers: Vec<Layer>,
    pub standardization: Option<[DeviceBuffer<f32>; 2]>,
    pub final_norm: NormWeight,
    pub projection: Projection,
}

impl Tower {
    /// Loads a checkpoint's tower without its decoder.
    pub fn load(backend: &CudaBackend, checkpoint: &Checkpoint) -> Result<Self> {
        let (spec, mut progress) = (checkpoint.vision().ok_or(Error::TowerNotLoaded)?, |_, _| {});
        let mut loader = Loader::new(backend, checkpoint, None, &mut progress)?;
        let tower = Self::lower(&mut loader, spec)?;
        backend.synchronize()?;
        Ok(tower)
    }

    pub(super) fn lower<'a>(loader: &mut Loader<'a>, spec: &'a VisionSpec) -> Result<Self> {
        spec.layers.iter().try_for_each(lower::check)?;
        let ([across, down], side) = (&spec.positions, spec.max_tokens * spec.pool_size);
        let mut floats = |vector| loader.vector(vector, |value| value);
        let standardization = match &spec.standardization {
            Some(vectors) => Some([floats(&vectors.bias)?, floats(&vectors.scale)?]),
            None => None,
        };
        let layers = spec.layers.iter().map(|layer| lower::layer(loader, layer));
        Ok(Self {
            spec: spec.clone(),
            layers: layers.collect::<Result<_>>()?,
            patch_projection: loader
                .stacked([&spec.patch_projection], Epilogue::new().with_residual())?,
            positions: [loader.first_rows(across, side)?, loader.first_rows(down, side)?],
            standardization,
            final_norm: NormWeight::new(
                loader.upload(&vec![bf16::ONE; spec.hidden_size])?,
                spec.epsilon,
            )?,
            projection: loader.stacked([&spec.projection], Epilogue::new())?,
        })
    }

    /// The most patches of one image.
    pub fn max_patches(&self) -> usize {
        self.spec.max_tokens * self.spec.pool_size.pow(2)
    }
}
