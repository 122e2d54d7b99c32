//! What a vision tower computes, as plain data.

use super::{AttentionSpec, LayerSpec, MatrixSpec, NormSpec, ProjectionSpec, Role, VectorSpec};

/// Turns an [`Image`](crate::Image) into rows of the decoder's residual stream.
///
/// 1. The image is cut into square patches, in reading order. Each is flattened as row, column and
///    channel, with its bytes mapped to [-1, 1].
/// 2. `patch_projection` maps each patch, and a row of each table of `positions` is added.
/// 3. The `layers` run, with each patch seeing all others.
/// 4. Square blocks of patches are averaged, multiplied by `pooled_scale` and standardized.
/// 5. An RMSNorm without weights and `projection` give a row for each block, in reading order.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct VisionSpec {
    /// Pixels along the side of a patch.
    pub patch_size: usize,
    /// Patches along the side of a block, which becomes one token.
    pub pool_size: usize,
    /// The most tokens of one image.
    pub max_tokens: usize,
    /// Width of the tower's residual stream.
    pub hidden_size: usize,
    /// Embeds a patch.
    pub patch_projection: ProjectionSpec,
    /// A row for each column of patches, and one for each row of them. Each has at least
    /// `max_tokens * pool_size` rows.
    pub positions: [MatrixSpec; 2],
    /// At least one, all dense and with the same heads. Their `rope` describes half a head: the
    /// first half turns with the patch's column, and the second with its row.
    pub layers: Vec<LayerSpec>,
    /// Multiplies the averages.
    pub pooled_scale: f32,
    /// Follows that factor.
    pub standardization: Option<StandardizationSpec>,
    /// The epsilon of the norm before `projection`.
    pub epsilon: f32,
    /// Maps a block to the decoder's hidden size.
    pub projection: ProjectionSpec,
    /// The tokens that stand for an image in a prompt.
    pub tokens: ImageTokens,
    /// Whether an image's rows form a two-way span in the decoder.
    pub is_two_way: bool,
}

/// `(x - bias) * scale`, for each feature.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StandardizationSpec {
    /// Subtracted first.
    pub bias: VectorSpec,
    /// Multiplies the difference.
    pub scale: VectorSpec,
}

/// An image is `begin`, a `placeholder` for each of its rows, and `end`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ImageTokens {
    /// Comes before the rows.
    pub begin: u32,
    /// Lies under each row.
    pub placeholder: u32,
    /// Comes after the rows.
    pub end: u32,
}

impl VisionSpec {
    /// Pixels along the side of a block.
    pub fn block_size(&self) -> usize {
        self.patch_size * self.pool_size
    }

    /// The elements of all matrices and vectors.
    pub fn parameter_count(&self) -> u64 {
        let vectors = self.vectors().map(|vector| vector.len as u64);
        self.matrices().map(MatrixSpec::elements).chain(vectors).sum()
    }

    /// Every matrix.
    pub fn matrices(&self) -> impl Iterator<Item = &MatrixSpec> {
        self.projections().map(|(matrix, _)| matrix).chain(&self.positions)
    }

    pub(crate) fn projections(&self) -> impl Iterator<Item = (&MatrixSpec, Role)> {
        let layers = self.layers.iter().flat_map(LayerSpec::projections);
        let all = [&self.patch_projection].into_iter().chain(layers).chain([&self.projection]);
        all.map(|projection| (&projection.weight, Role::Projection))
    }

    pub(crate) fn norms(&self) -> impl Iterator<Item = &NormSpec> {
        self.layers.iter().flat_map(LayerSpec::norms)
    }

    /// Every vector: the weights of norms, and any standardization.
    pub fn vectors(&self) -> impl Iterator<Item = &VectorSpec> {
        let standardization =
            self.standardization.iter().flat_map(|spec| [&spec.bias, &spec.scale]);
        self.norms().map(|norm| &norm.weight).chain(standardization)
    }
}

impl VisionSpec {
    /// The attention of each layer. A tower has no other mixer.
    pub fn attention(&self) -> impl Iterator<Item = &AttentionSpec> {
        self.layers.iter().filter_map(LayerSpec::attention)
    }
}
