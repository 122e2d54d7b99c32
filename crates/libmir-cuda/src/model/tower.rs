use libmir_models::{Checkpoint, VisionSpec};
use mircuda::{DeviceBuffer, bf16};
use mircuda_ops::NormWeight;

use super::layer::Layer;
use super::loader::Loader;
use super::lower;
use super::projection::Projection;
use crate::backend::CudaBackend;
use crate::error::{Error, Result};
use crate::plan::TowerPlan;
use crate::plan::sizes::TowerSizes;

/// A vision tower's weights on the device.
#[derive(Debug)]
pub(crate) struct Tower {
    pub spec: VisionSpec,
    pub sizes: TowerSizes,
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
        let plan = TowerPlan::new(checkpoint, spec)?;
        backend.check_room(plan.bytes())?;
        let mut loader = Loader::new(backend, checkpoint, spec.parameter_count(), &mut progress);
        let tower = Self::lower(&mut loader, &plan)?;
        backend.synchronize()?;
        Ok(tower)
    }

    pub(super) fn lower(loader: &mut Loader, plan: &TowerPlan) -> Result<Self> {
        let (spec, rows) = (plan.spec, plan.position_rows());
        let ([across, down], standardization) = (&spec.positions, spec.standardization.as_ref());
        let bias = loader.optional_floats(standardization.map(|vectors| &vectors.bias))?;
        let scale = loader.optional_floats(standardization.map(|vectors| &vectors.scale))?;
        let ones = loader.upload(&vec![bf16::ONE; spec.hidden_size])?;
        Ok(Self {
            spec: spec.clone(),
            sizes: plan.sizes,
            layers: lower::layers(loader, &plan.layers)?,
            patch_projection: loader.projection(&plan.patch_projection)?,
            positions: [loader.first_rows(across, rows)?, loader.first_rows(down, rows)?],
            standardization: bias.zip(scale).map(Into::into),
            final_norm: NormWeight::new(ones, spec.epsilon)?,
            projection: loader.projection(&plan.projection)?,
        })
    }
}
