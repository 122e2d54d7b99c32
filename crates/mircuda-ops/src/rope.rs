use std::ptr;

use mircuda::{Compiler, DeviceBuffer, MemoryPool, Stream, TypedKernel, bf16, cuda_export};

use crate::check::MAX_HEAD_SIZE;
use crate::check::{self, Operand};
use crate::{Result, embedded, params};

cuda_export!(RopeKernel = "rope"(params: params::RopeParams));

/// Rotary frequencies on the device.
///
/// With `n` frequencies, element `i` of a head turns with element `i + n`, by the position times
/// frequency `i`. Elements from `2 * n` on pass through.
#[derive(Debug)]
pub struct RopeTable {
    frequencies: DeviceBuffer<f32>,
    amplitude: f32,
    is_interleaved: bool,
    axes: Option<DeviceBuffer<u8>>,
}

impl RopeTable {
    const NONE: params::Rotation = params::Rotation {
        frequencies: ptr::null(),
        axes: ptr::null(),
        coordinates: ptr::null(),
        pairs: 0,
        amplitude: 1.0,
        is_interleaved: 0,
    };

    /// Uploads the frequencies. `amplitude` multiplies the elements that turn.
    pub fn new(
        pool: &MemoryPool,
        stream: &Stream,
        frequencies: &[f32],
        amplitude: f32,
    ) -> Result<Self> {
        check::positive("the RoPE amplitude", amplitude)?;
        let frequencies = pool.upload(stream, frequencies)?;
        Ok(Self { frequencies, amplitude, is_interleaved: false, axes: None })
    }

    /// Sets whether frequency `i` turns elements `2 * i` and `2 * i + 1` instead.
    #[must_use]
    pub fn with_interleaved(self, is_interleaved: bool) -> Self {
        Self { is_interleaved, ..self }
    }

    /// Gives each frequency an axis, from 0 to 2. In a batch [with coordinates](crate::Batch::set_coordinates),
    /// its pair turns by a row's coordinate on that axis, and not by its position.
    pub fn with_axes(self, pool: &MemoryPool, stream: &Stream, axes: &[u8]) -> Result<Self> {
        let pairs = self.frequencies.len();
        check::require(axes.len() == pairs, "the number of axes", axes.len(), pairs)?;
        axes.iter().try_for_each(|&axis| check::at_most("an axis", axis.into(), 2))?;
        Ok(Self { axes: Some(pool.upload(stream, axes)?), ..self })
    }

    /// The parameters of a rotation of heads of `head_size`, or of none.
    pub(crate) fn params(
        table: Option<&Self>,
        stream: &Stream,
        head_size: u32,
    ) -> Result<params::Rotation> {
        let Some(Self { frequencies, amplitude, is_interleaved, .. }) = table else {
            return Ok(Self::NONE);
        };
        check_pairs(frequencies.len(), head_size as usize)?;
        Ok(params::Rotation {
            frequencies: stream.early_pointer(frequencies)?,
            pairs: frequencies.len() as u32,
            amplitude: *amplitude,
            is_interleaved: (*is_interleaved).into(),
            ..Self::NONE
        })
    }

    pub(crate) fn axes(&self) -> Option<&DeviceBuffer<u8>> {
        self.axes.as_ref()
    }
}

fn check_pairs(frequencies: usize, head_size: usize) -> Result<()> {
    check::at_most("the number of RoPE frequencies", frequencies, head_size / 2)
}

/// The checked geometry and frequencies of a [`Rope`].
#[derive(Clone, Debug, PartialEq)]
pub struct RopeSpec {
    heads: u32,
    head_size: u32,
    frequencies: Vec<f32>,
    amplitude: f32,
}

impl RopeSpec {
    /// Rows of `heads` heads, of an even size up to 512. They turn as [`RopeTable`] describes.
    pub fn new(heads: usize, head_size: usize, frequencies: Vec<f32>) -> Result<Self> {
        let is_valid = (2..=MAX_HEAD_SIZE).contains(&head_size) && head_size.is_multiple_of(2);
        check::require(is_valid, "the head size", head_size, "even, from 2 to 512")?;
        check::count("the width of a row of heads", heads.saturating_mul(head_size))?;
        check_pairs(frequencies.len(), head_size)?;
        Ok(Self { heads: heads as u32, head_size: head_size as u32, frequencies, amplitude: 1.0 })
    }

    /// Multiplies the elements that turn, as YaRN does.
    #[must_use]
    pub fn with_amplitude(self, amplitude: f32) -> Self {
        Self { amplitude, ..self }
    }
}

/// Rotates heads by their position. [`Attention`](crate::Attention) can do this to its own inputs.
#[derive(Debug)]
pub struct Rope {
    kernel: TypedKernel<RopeKernel>,
    table: RopeTable,
    heads: u32,
    head_size: u32,
}

impl Rope {
    /// Loads the kernel and uploads the frequencies.
    pub fn prepare(
        compiler: &Compiler,
        pool: &MemoryPool,
        stream: &Stream,
        spec: &RopeSpec,
    ) -> Result<Self> {
        Ok(Self {
            kernel: embedded::load_dependent(compiler, &embedded::APPEND, "rope")?,
            table: RopeTable::new(pool, stream, &spec.frequencies, spec.amplitude)?,
            heads: spec.heads,
            head_size: spec.head_size,
        })
    }

    /// Enqueues the rotation of `input` `[rows, heads, head_size]`, with one position a row.
    pub fn execute(
        &self,
        stream: &Stream,
        input: &DeviceBuffer<bf16>,
        positions: &DeviceBuffer<u32>,
        output: &mut DeviceBuffer<bf16>,
    ) -> Result<()> {
        let (source, width) = (Operand("input", input), self.heads * self.head_size);
        let rows = source.rows(width)?;
        Operand("positions", positions).has_shape(rows, 1)?;
        Operand("output", output).has_shape(rows, width)?.is_apart_from(&source)?;
        let params = params::RopeParams {
            input: stream.pointer(input)?,
            output: stream.pointer_mut(output)?,
            positions: stream.pointer(positions)?,
            rotation: RopeTable::params(Some(&self.table), stream, self.head_size)?,
            heads: self.heads,
            head_size: self.head_size,
        };
        // SAFETY: block r touches row r of three buffers that have `rows` rows, and every pair of
        // the table lies inside a head.
        Ok(unsafe { self.kernel.launch(stream, embedded::blocks(rows, 256, 0), (params,)) }?)
    }
}
