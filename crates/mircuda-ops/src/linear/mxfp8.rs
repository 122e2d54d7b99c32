//! A product on MXFP8 weights that stay as a checkpoint has them.

use std::ptr;

use mircuda::{Compiler, DeviceBuffer, Stream, bf16};

use super::kernels::{StreamingKernel, TileKernels};
use super::plan::{Device, Plan, Problem, Tiled};
use crate::check::{self, Operand};
use crate::weight::Packing;
use crate::{Epilogue, NormWeight, Result, WeightLayout, params};

const GROUP: u32 = 32;

/// Row-major MXFP8 matrices in the caller's buffers.
pub(crate) struct RowMajorWeight<'a> {
    pub layout: WeightLayout,
    pub codes: &'a DeviceBuffer<u32>,
    pub scales: &'a DeviceBuffer<u8>,
    pub bias: Option<&'a DeviceBuffer<bf16>>,
}

impl RowMajorWeight<'_> {
    pub fn layout(input_features: usize, output_features: usize) -> Result<WeightLayout> {
        let is_valid = input_features.is_multiple_of(GROUP as usize);
        check::require(
            is_valid,
            "the number of input features",
            input_features,
            "a multiple of 32",
        )?;
        WeightLayout::new(output_features, input_features)
    }

    /// Checks the weight, and an output of `rows` rows.
    pub fn product(
        &self,
        stream: &Stream,
        input: &DeviceBuffer<bf16>,
        output: &mut DeviceBuffer<bf16>,
        rows: u32,
    ) -> Result<params::Product> {
        let (layout, weight_rows) = (self.layout, self.layout.total_rows());
        Operand("weight", self.codes).has_shape(weight_rows, layout.columns() / 4)?;
        Operand("scales", self.scales).has_shape(weight_rows, layout.columns() / GROUP)?;
        if let Some(bias) = self.bias {
            Operand("bias", bias).has_shape(weight_rows, 1)?;
        }
        Operand("output", output)
            .has_shape(rows, layout.rows())?
            .is_apart_from(&Operand("input", input))?;
        Ok(params::Product {
            input: stream.pointer(input)?,
            weight: params::Matrix {
                values: stream.early_pointer(self.codes)?.cast(),
                records: stream.early_pointer(self.scales)?,
                ..layout.matrix(Packing::ROW_MAJOR_MXFP8)
            },
            epilogue: params::Epilogue {
                bias: params::early(stream, self.bias)?,
                ..Epilogue::new().params(stream.pointer_mut(output)?, rows, layout)
            },
            groups: ptr::null(),
            group_count: ptr::null(),
            follows_sort: 0,
        })
    }
}

/// The checked geometry of an [`MxFp8Matmul`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MxFp8Spec {
    tokens: u32,
    layout: WeightLayout,
}

impl MxFp8Spec {
    /// Up to `tokens` rows of `input_features`, a multiple of 32. Refuses zero and overflow.
    pub fn new(tokens: usize, input_features: usize, output_features: usize) -> Result<Self> {
        let layout = RowMajorWeight::layout(input_features, output_features)?;
        Ok(Self { tokens: check::count("the number of tokens", tokens)?, layout })
    }
}

/// The operands of [`MxFp8Matmul::execute`].
#[derive(Debug)]
pub struct MxFp8Operands<'a> {
    /// `[rows, input_features]`.
    pub input: &'a DeviceBuffer<bf16>,
    /// Words of four E4M3 values, `[output_features, input_features / 4]`.
    pub weight: &'a DeviceBuffer<u32>,
    /// E8M0, `[output_features, input_features / 32]`.
    pub scales: &'a DeviceBuffer<u8>,
    /// `[output_features]`.
    pub bias: Option<&'a DeviceBuffer<bf16>>,
    /// `[rows, output_features]`.
    pub output: &'a mut DeviceBuffer<bf16>,
}

/// Multiplies by row-major MXFP8 weights in place. A [`Linear`](crate::Linear) on a repacked
/// [`Weight`](crate::Weight) is faster.
#[derive(Clone, Debug)]
pub struct MxFp8Matmul {
    spec: MxFp8Spec,
    device: Device,
    streaming: StreamingKernel,
    tiles: TileKernels,
}

impl MxFp8Matmul {
    /// Loads the kernels.
    pub fn compile(compiler: &Compiler, spec: MxFp8Spec) -> Result<Self> {
        let device =
            Device { has_warpgroups: false, overlaps: false, ..Device::of(compiler.context()) };
        Ok(Self {
            spec,
            device,
            streaming: StreamingKernel::load_in_order(compiler)?,
            tiles: TileKernels::load(compiler, device, Packing::ROW_MAJOR_MXFP8)?,
        })
    }

    /// Enqueues the product.
    pub fn execute(&self, stream: &Stream, operands: &mut MxFp8Operands) -> Result<()> {
        let MxFp8Operands { input, weight, scales, bias, ref mut output } = *operands;
        let (layout, packing) = (self.spec.layout, Packing::ROW_MAJOR_MXFP8);
        let columns = layout.columns();
        let rows = Operand("input", input).rows(columns)?;
        check::at_most("the number of rows", rows as usize, self.spec.tokens as usize)?;
        let product = RowMajorWeight { layout, codes: weight, scales, bias }
            .product(stream, input, output, rows)?;

        let is_aligned = input.is_aligned_to(16) && weight.is_aligned_to(16);
        let problem = Problem { packing, ..Problem::new(rows, layout, is_aligned) };
        // SAFETY: every operand has the product's shape, and the plan is chosen for them.
        unsafe {
            match Plan::streaming(self.device, problem) {
                Some(plan) => {
                    self.streaming.launch(stream, plan, (product, NormWeight::NONE), false)
                }
                None => {
                    let plan = Tiled::choose(self.device, problem);
                    self.tiles.launch_portable(
                        stream,
                        plan,
                        (product, plan.division.params(ptr::null_mut())),
                    )
                }
            }
        }
    }
}
