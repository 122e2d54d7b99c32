use libmir_models::{Checkpoint, Gelu, Merger, NormSpec, PositionTables, VisionSpec};
use mircuda::DeviceBuffer;
use mircuda_ops::{AttentionSettings, HeadTransform, LayerNormWeight, NormWeight, PatchPositions};

use super::layer::{Branch, Layer};
use super::loader::Loader;
use super::lower;
use super::projection::Projection;
use crate::backend::CudaBackend;
use crate::error::{Error, Result};
use crate::plan::{PlainLayerPlan, Role, TowerPlan, TowerSizes};

/// A vision tower's weights on the device.
#[derive(Debug)]
pub(crate) struct Tower {
    pub spec: VisionSpec,
    pub sizes: TowerSizes,
    /// Adds to the position embeddings.
    pub patch_projection: Projection,
    /// Only the rows that an image can reach.
    pub positions: PatchPositions,
    /// One of these lists is empty.
    pub gated: Vec<Layer>,
    pub plain: Vec<PlainLayer>,
    pub merging: Merging,
    /// Takes what that makes of a block.
    pub projection: Projection,
}

#[derive(Debug)]
pub(crate) struct PlainLayer {
    pub attention: (LayerNormWeight, Branch),
    pub heads: (HeadTransform, AttentionSettings),
    pub mlp: (LayerNormWeight, Branch),
    pub gelu: Gelu,
}

/// What happens to a block of patches before the tower's last projection.
#[derive(Debug)]
pub(crate) enum Merging {
    Average { scale: f32, standardization: Option<[DeviceBuffer<f32>; 2]>, norm: NormWeight },
    Mlp { norm: LayerNormWeight, up: Projection, gelu: Gelu },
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
        let mut table = |spec| loader.first_rows(spec, plan.position_rows());
        Ok(Self {
            spec: plan.spec.clone(),
            sizes: plan.sizes()?,
            positions: match &plan.spec.positions {
                PositionTables::Axes([across, down]) => {
                    PatchPositions::Axes([table(across)?, table(down)?])
                }
                PositionTables::Square(square) => PatchPositions::Square(table(square)?),
            },
            patch_projection: loader.projection(&plan.patch_projection)?,
            gated: lower::layers(loader, &plan.gated)?,
            plain: plan.plain.iter().map(|it| plain_layer(loader, it)).collect::<Result<_>>()?,
            merging: merging(loader, plan)?,
            projection: loader.projection(&plan.projection)?,
        })
    }
}

fn plain_layer(
    loader: &mut Loader,
    PlainLayerPlan { spec, attention, mlp }: &PlainLayerPlan,
) -> Result<PlainLayer> {
    Ok(PlainLayer {
        attention: (
            loader.layer_norm(&spec.attention_norm)?,
            lower::branch(loader, None, attention, None)?,
        ),
        heads: lower::head_settings(loader, &spec.attention, Role::Model)?,
        mlp: (loader.layer_norm(&spec.mlp.norm)?, lower::branch(loader, None, mlp, None)?),
        gelu: spec.mlp.gelu,
    })
}

fn merging(loader: &mut Loader, plan: &TowerPlan) -> Result<Merging> {
    match (&plan.spec.merger, loader.optional_projection(plan.widening.as_ref())?) {
        (Merger::Mlp(mlp), Some(up)) => {
            Ok(Merging::Mlp { norm: loader.layer_norm(&mlp.norm)?, up, gelu: mlp.gelu })
        }
        (Merger::Average(average), None) => {
            let vectors = average.standardization.as_ref();
            let bias = loader.optional_floats(vectors.map(|vectors| &vectors.bias))?;
            let scale = loader.optional_floats(vectors.map(|vectors| &vectors.scale))?;
            let norm =
                loader.norm(&NormSpec::weightless(plan.spec.hidden_size, average.epsilon))?;
            Ok(Merging::Average {
                scale: average.scale,
                standardization: bias.zip(scale).map(Into::into),
                norm,
            })
        }
        _ => unreachable!("the plan follows the merger"),
    }
}
