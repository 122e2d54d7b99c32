//! A product on MXFP8 weights that stay as a checkpoint has them.

use mircuda::{Compiler, DeviceBuffer, Stream, bf16};

use super::kernels::Kernels;
use super::plan::{Device, Plan, Problem};
use crate::check::{self, Operand};
use crate::weight::Packing;
use crate::{Epilogue, NormWeight, Result, WeightLayout, params};

const GROUP: u32 = 32;

/// The checked geometry of an [`MxFp8Matmul`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MxFp8Spec {
    tokens: u32,
    layout: WeightLayout,
}

impl MxFp8Spec {
    /// Up to `tokens` rows of `input_features`, a multiple of 32. Refuses zero and overflow.
    pub fn new(tokens: usize, input_features: usize, output_features: usize) -> Result<Self> {
        let layout = WeightLayout::new(output_features, input_features)?;
        let is_valid = layout.columns().is_multiple_of(GROUP);
        check::require(
            is_valid,
            "the number of input features",
            input_features,
            "a multiple of 32",
        )?;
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
    kernels: Kernels,
}

impl MxFp8Matmul {
    /// Loads the kernels.
    pub fn compile(compiler: &Compiler, spec: MxFp8Spec) -> Result<Self> {
        let device = Device { has_warpgroups: false, ..Device::of(compiler.context()) };
        Ok(Self {
            spec,
            device,
            kernels: Kernels::load(compiler, device, Packing::ROW_MAJOR_MXFP8)?,
        })
    }

    /// Enqueues the product.
    pub fn execute(&self, stream: &Stream, operands: &mut MxFp8Operands) -> Result<()> {
        let MxFp8Operands { input, weight, scales, bias, output } = operands;
        let (layout, packing) = (self.spec.layout, Packing::ROW_MAJOR_MXFP8);
        let (features, columns, source) =
            (layout.rows(), layout.columns(), Operand("input", input));
        let rows = source.rows(columns)?;
        check::at_most("the number of rows", rows as usize, self.spec.tokens as usize)?;
        Operand("weight", weight).has_shape(features, columns / 4)?;
        Operand("scales", scales).has_shape(features, columns / GROUP)?;
        if let Some(bias) = bias {
            Operand("bias", bias).has_shape(features, 1)?;
        }
        Operand("output", output).has_shape(rows, features)?.is_apart_from(&source)?;

        let is_aligned = input.is_aligned_to(16) && weight.is_aligned_to(16);
        let plan = Plan::choose(
            self.device,
            Problem { rows, features, columns, packing, is_aligned, can_stage: false },
        );
        let product = params::Product {
            input: stream.pointer(input)?,
            weight: params::Matrix {
                values: stream.pointer(weight)?.cast(),
                records: stream.pointer(scales)?,
                ..packing.matrix(features, columns)
            },
            epilogue: params::Epilogue {
                bias: params::optional(stream, *bias)?,
                ..Epilogue::new().params(stream.pointer_mut(output)?, rows, layout)
            },
        };
        let norm = NormWeight::params(None, stream, columns)?;
        // SAFETY: every operand has the product's shape, and the plan was chosen for them.
        unsafe { self.kernels.launch::<bf16>(stream, plan, product, norm, None) }
    }
}
