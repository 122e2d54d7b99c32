//! What a vision tower computes, as plain data.

use super::{
    AttentionSpec, LayerSpec, MatrixSpec, PlainLayerSpec, PlainMlpSpec, ProjectionSpec, VectorSpec,
};

/// Turns an [`Image`](crate::Image) into rows of the decoder's residual stream.
///
/// 1. The image is cut into square patches, in reading order, and each is flattened as `pixels` says.
/// 2. `patch_projection` maps each patch, and its row of `positions` is added.
/// 3. The `layers` run, with each patch seeing all others.
/// 4. The `merger` makes a row of each square block of patches, in reading order.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct VisionSpec {
    /// Pixels along the side of a patch.
    pub patch_size: usize,
    /// Patches along the side of a block, which becomes one token.
    pub pool_size: usize,
    /// The most tokens of one image.
    pub max_tokens: usize,
    /// With the fewest and the most pixels, a picture keeps its size between them. Without, every
    /// picture is resized to fill `max_tokens`.
    pub kept_pixels: Option<[usize; 2]>,
    /// Width of the tower's residual stream.
    pub hidden_size: usize,
    /// How a patch becomes numbers.
    pub pixels: PixelLayout,
    /// Embeds a patch.
    pub patch_projection: ProjectionSpec,
    /// Embeds its place.
    pub positions: PositionTables,
    /// At least one, all with the same heads.
    pub layers: TowerLayers,
    /// Leads to the decoder's hidden size.
    pub merger: Merger,
    /// The tokens that stand for an image in a prompt.
    pub tokens: ImageTokens,
    /// Whether an image's rows form a two-way span in the decoder.
    pub is_two_way: bool,
    /// Whether the decoder turns them by their lines and columns.
    pub is_grid: bool,
}

/// A patch's numbers lie by frame, row and column, with the channel before all those or after them.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct PixelLayout {
    /// How often the picture is repeated, as if it were a video.
    pub frames: usize,
    /// Whether the channel comes first.
    pub is_planar: bool,
    /// For each channel, what is taken from a value between 0 and 1.
    pub means: [f32; 3],
    /// What then divides it.
    pub deviations: [f32; 3],
}

/// Where the embedding of a patch's place comes from.
#[derive(Clone, Debug, PartialEq)]
pub enum PositionTables {
    /// The sum of a row for its column and one for its row. Each table has at least
    /// `max_tokens * pool_size` rows.
    Axes([MatrixSpec; 2]),
    /// The rows are a square in reading order, which is stretched from corner to corner of the image
    /// and interpolated bilinearly.
    Square(MatrixSpec),
}

/// A tower's layers. Their `rope` has the frequencies of one axis, for a quarter of a head.
#[derive(Clone, Debug, PartialEq)]
pub enum TowerLayers {
    /// Dense layers as a decoder has them. Each half of a head turns as a head of its own would: the
    /// first with the patch's column, and the second with its row.
    Gated(Vec<LayerSpec>),
    /// The halves of a head turn with each other: the first pairs with the patch's row, and the others
    /// with its column.
    Plain(Vec<PlainLayerSpec>),
}

/// How a block of patches becomes one row.
#[derive(Clone, Debug, PartialEq)]
#[allow(clippy::large_enum_variant, reason = "a model has one")]
pub enum Merger {
    /// They are averaged.
    Average(AverageSpec),
    /// Each is normalized alone, and the MLP takes them side by side, in reading order.
    Mlp(PlainMlpSpec),
}

/// The average times `scale` is standardized, passes an RMSNorm without weights, and is projected.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct AverageSpec {
    /// Multiplies the averages.
    pub scale: f32,
    /// Follows that factor.
    pub standardization: Option<StandardizationSpec>,
    /// That of the norm.
    pub epsilon: f32,
    /// Maps a block to the decoder's hidden size.
    pub projection: ProjectionSpec,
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
    /// Whether a chat template writes `begin` and `end` itself.
    pub are_in_template: bool,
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
        self.projections().map(|projection| &projection.weight).chain(self.positions.tables())
    }

    /// Every vector: biases, the weights of norms, and any standardization.
    pub fn vectors(&self) -> impl Iterator<Item = &VectorSpec> {
        let (gated, plain) = self.layers.both();
        let mut norms: Vec<_> =
            plain.iter().flat_map(|it| [&it.attention_norm, &it.mlp.norm]).collect();
        let mut vectors: Vec<_> = self.projections().flat_map(|it| &it.bias).collect();
        vectors.extend(gated.iter().flat_map(LayerSpec::norms).flat_map(|norm| &norm.weight));
        match &self.merger {
            Merger::Average(it) => {
                vectors.extend(it.standardization.iter().flat_map(|it| [&it.bias, &it.scale]))
            }
            Merger::Mlp(mlp) => norms.push(&mlp.norm),
        }
        vectors.into_iter().chain(norms.into_iter().flat_map(|norm| [&norm.weight, &norm.bias]))
    }

    /// The attention of each layer. A tower has no other mixer.
    pub fn attention(&self) -> impl Iterator<Item = &AttentionSpec> {
        let (gated, plain) = self.layers.both();
        gated.iter().filter_map(LayerSpec::attention).chain(plain.iter().map(|it| &it.attention))
    }

    pub(crate) fn projections(&self) -> impl Iterator<Item = &ProjectionSpec> {
        let (gated, plain) = self.layers.both();
        let last = match &self.merger {
            Merger::Average(average) => vec![&average.projection],
            Merger::Mlp(mlp) => vec![&mlp.up, &mlp.down],
        };
        ([&self.patch_projection].into_iter())
            .chain(gated.iter().flat_map(LayerSpec::projections))
            .chain(plain.iter().flat_map(PlainLayerSpec::projections))
            .chain(last)
    }
}

impl PositionTables {
    /// Its one table or two.
    pub fn tables(&self) -> &[MatrixSpec] {
        match self {
            Self::Axes(tables) => tables,
            Self::Square(table) => std::slice::from_ref(table),
        }
    }
}

impl TowerLayers {
    /// The layers of each kind. One list is empty.
    pub fn both(&self) -> (&[LayerSpec], &[PlainLayerSpec]) {
        match self {
            Self::Gated(layers) => (layers, &[]),
            Self::Plain(layers) => (&[], layers),
        }
    }
}
