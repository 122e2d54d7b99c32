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

    /// Checks the side of the squares that are to fill it.
    pub(crate) fn square(self, size: usize) -> Result<u32> {
        let size = check::count("the size of a square", size)?;
        let divides = self.columns.is_multiple_of(size) && self.rows.is_multiple_of(size);
        let expected = format_args!("a divisor of {} and of {}", self.columns, self.rows);
        check::require(divides, "the size of a square", size, expected).map(|()| size)
    }
}

/// How a patch becomes numbers. They lie by frame, row and column.
#[derive(Clone, Copy, Debug)]
pub struct PatchNumbers {
    /// Pixels along its side.
    pub size: usize,
    /// How often it is repeated.
    pub frames: usize,
    /// Whether the channel comes before all those, and not after.
    pub is_planar: bool,
    /// For each channel, what multiplies a byte.
    pub factors: [f32; 3],
    /// What is then added.
    pub offsets: [f32; 3],
}

/// The embeddings of the patches' places.
#[derive(Debug)]
pub enum PatchPositions {
    /// The sum of a row for the column and one for the row. The tables may be longer than the grid.
    Axes([DeviceBuffer<bf16>; 2]),
    /// A square of rows, stretched over the grid and interpolated bilinearly.
    Square(DeviceBuffer<bf16>),
}

impl PatchPositions {
    /// The tables, and the side of a square one.
    fn tables(
        &self,
        grid: PatchGrid,
        features: u32,
    ) -> Result<([Option<&DeviceBuffer<bf16>>; 2], u32)> {
        let rows = |table| Operand("position table", table).rows(features).map(|it| it as usize);
        match self {
            Self::Axes([across, down]) => {
                check::at_most("the number of columns", grid.columns as usize, rows(across)?)?;
                check::at_most("the number of rows", grid.rows as usize, rows(down)?)?;
                Ok(([Some(across), Some(down)], 0))
            }
            Self::Square(table) => Ok(([Some(table), None], rows(table)?.isqrt() as u32)),
        }
    }
}

/// The operands of [`Patches::cut`].
#[derive(Debug)]
pub struct CutOperands<'a> {
    /// `[rows * size, columns * size, 3]`.
    pub pixels: &'a DeviceBuffer<u8>,
    /// What becomes of them.
    pub numbers: PatchNumbers,
    /// Where `positions` come from.
    pub embeddings: &'a PatchPositions,
    /// The numbers of each patch.
    pub patches: &'a mut DeviceBuffer<bf16>,
    /// `[patches, features]`.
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
        let CutOperands { pixels, numbers, embeddings, patches, positions } = operands;
        let PatchNumbers { size, frames, is_planar, factors, offsets } = *numbers;
        let bytes = check::count("a patch's bytes", size.saturating_pow(2).saturating_mul(3))?;
        let width = check::count("a patch's numbers", frames.saturating_mul(bytes as usize))?;
        let (count, image) = (grid.patches(), Operand("pixels", pixels));
        let outputs = [Operand("patches", patches), Operand("positions", positions)];
        let features = outputs[1].rows(count)?;
        let (tables, table_side) = embeddings.tables(grid, features)?;
        outputs[0].has_shape(count, width)?.is_apart_from(&outputs[1])?;
        for output in outputs {
            output.is_apart_from(image.has_shape(count, bytes)?)?;
        }
        let params = params::CutParams {
            pixels: stream.pointer(pixels)?,
            tables: [params::optional(stream, tables[0])?, params::optional(stream, tables[1])?],
            patches: stream.pointer_mut(patches)?,
            positions: stream.pointer_mut(positions)?,
            columns: grid.columns,
            patch_size: size as u32,
            features,
            table_side,
            frames: frames as u32,
            is_planar: is_planar.into(),
            factors,
            offsets,
        };
        // SAFETY: block p reads patch p of the pixels, and rows that the tables have. It writes row p
        // of both outputs.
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
        let size = grid.square(*size)?;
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
