use mircuda::{Compiler, DeviceBuffer, Stream, TypedKernel, bf16, cuda_export};

use crate::check::{self, Operand};
use crate::{Result, embedded, params};

cuda_export!(CutKernel = "cut_patches"(params: params::CutParams));
cuda_export!(PoolKernel = "pool_patches"(params: params::PoolParams));

/// The checked columns and rows of an image's patches, which lie in reading order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PatchGrid {
    pub(crate) columns: u32,
    rows: u32,
}

impl PatchGrid {
    /// At least one patch, and at most 2^30.
    pub fn new(columns: usize, rows: usize) -> Result<Self> {
        check::count("the number of patches", columns.saturating_mul(rows))?;
        Ok(Self { columns: columns as u32, rows: rows as u32 })
    }

    pub(crate) fn patches(self) -> u32 {
        self.columns * self.rows
    }
}

/// The operands of [`Patches::cut`].
#[derive(Debug)]
pub struct CutOperands<'a> {
    /// `[rows * patch_size, columns * patch_size, 3]`.
    pub pixels: &'a DeviceBuffer<u8>,
    /// Pixels along the side of a patch.
    pub patch_size: usize,
    /// `[columns, features]` and `[rows, features]`.
    pub embeddings: [&'a DeviceBuffer<bf16>; 2],
    /// `[patches, patch_size, patch_size, 3]`: the bytes, mapped to [-1, 1].
    pub patches: &'a mut DeviceBuffer<bf16>,
    /// `[patches, features]`: the sum of the embeddings of each patch's column and row.
    pub positions: &'a mut DeviceBuffer<bf16>,
}

/// The operands of [`Patches::pool`].
#[derive(Debug)]
pub struct PoolOperands<'a> {
    /// `[patches, features]`.
    pub input: &'a DeviceBuffer<bf16>,
    /// Patches along the side of a square. It must divide both sides of the grid.
    pub size: usize,
    /// Multiplies each average.
    pub scale: f32,
    /// For each feature, what is then subtracted, and what multiplies the difference.
    pub standardization: Option<[&'a DeviceBuffer<f32>; 2]>,
    /// `[squares, features]`, in reading order.
    pub output: &'a mut DeviceBuffer<bf16>,
}

/// The way into a vision tower's layers, and the way out.
#[derive(Clone, Debug)]
pub struct Patches {
    cut: TypedKernel<CutKernel>,
    pool: TypedKernel<PoolKernel>,
}

impl Patches {
    /// Loads the kernels, which serve every shape.
    pub fn compile(compiler: &Compiler) -> Result<Self> {
        Ok(Self {
            cut: embedded::load_dependent(compiler, &embedded::VISION, "cut_patches")?,
            pool: embedded::load_dependent(compiler, &embedded::VISION, "pool_patches")?,
        })
    }

    /// Enqueues the cutting of an image into patches.
    pub fn cut(&self, stream: &Stream, grid: PatchGrid, operands: &mut CutOperands) -> Result<()> {
        let CutOperands { pixels, patch_size, embeddings: [across, down], patches, positions } =
            operands;
        let bytes =
            check::count("a patch's bytes", patch_size.saturating_pow(2).saturating_mul(3))?;
        let (count, image) = (grid.patches(), Operand("pixels", pixels));
        let (across, down) =
            (Operand("column embeddings", across), Operand("row embeddings", down));
        let features = across.rows(grid.columns)?;
        down.has_shape(grid.rows, features)?;
        image.has_shape(count, bytes)?;
        let outputs = [Operand("patches", patches), Operand("positions", positions)];
        outputs[0].has_shape(count, bytes)?.is_apart_from(&outputs[1])?;
        outputs[1].has_shape(count, features)?;
        for output in outputs {
            output.is_apart_from(&image)?.is_apart_from(&across)?.is_apart_from(&down)?;
        }
        let params = params::CutParams {
            pixels: stream.pointer(pixels)?,
            column_embeddings: stream.pointer(across.1)?,
            row_embeddings: stream.pointer(down.1)?,
            patches: stream.pointer_mut(patches)?,
            positions: stream.pointer_mut(positions)?,
            columns: grid.columns,
            patch_size: *patch_size as u32,
            features,
        };
        // SAFETY: block p reads patch p of the pixels, and the embeddings of its column and row. It
        // writes row p of both outputs.
        Ok(unsafe { self.cut.launch(stream, embedded::blocks(count, 256, 0), (params,)) }?)
    }

    /// Enqueues the averaging of squares of patches, in `f32`.
    pub fn pool(
        &self,
        stream: &Stream,
        grid: PatchGrid,
        operands: &mut PoolOperands,
    ) -> Result<()> {
        let PoolOperands { input, size, scale, standardization, output } = operands;
        let size = check::count("the size of a square", *size)?;
        let divides = grid.columns.is_multiple_of(size) && grid.rows.is_multiple_of(size);
        let expected = format_args!("a divisor of {} and of {}", grid.columns, grid.rows);
        check::require(divides, "the size of a square", size, expected)?;
        let (source, squares) = (Operand("input", input), grid.patches() / (size * size));
        let features = source.rows(grid.patches())?;
        Operand("output", output).has_shape(squares, features)?.is_apart_from(&source)?;
        for vector in standardization.iter().flatten() {
            Operand("standardization", vector).has_shape(1, features)?;
        }
        let params = params::PoolParams {
            input: stream.pointer(input)?,
            bias: params::optional(stream, standardization.map(|[bias, _]| bias))?,
            scale: params::optional(stream, standardization.map(|[_, scale]| scale))?,
            output: stream.pointer_mut(output)?,
            columns: grid.columns,
            size,
            features,
            factor: *scale / (size * size) as f32,
        };
        // SAFETY: block s reads the rows of square s, which lies in the grid, and writes row s.
        Ok(unsafe { self.pool.launch(stream, embedded::blocks(squares, 256, 0), (params,)) }?)
    }
}
