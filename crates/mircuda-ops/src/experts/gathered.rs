//! Products with selected MXFP8 matrices that stay as a checkpoint has them.

use mircuda::{Compiler, DeviceBuffer, Stream, bf16};

use super::spec::{MAX_SELECTIONS, MAX_WIDTH};
use crate::check::{self, Operand};
use crate::linear::mxfp8::RowMajorWeight;
use crate::linear::plan::{Device, Vector, VectorShape};
use crate::linear::vector::{VectorKernel, VectorWork};
use crate::weight::Packing;
use crate::{NormWeight, Result, WeightLayout, embedded, params};

/// The checked geometry of an [`MxFp8Gathered`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MxFp8GatheredSpec {
    input_rows: u32,
    selections: u32,
    layout: WeightLayout,
}

impl MxFp8GatheredSpec {
    /// Each of `input_rows` rows selects up to 32 of `matrices` matrices. `input_features` is a
    /// multiple of 32, and `output_features` at most 2^24. Refuses zero and overflow.
    pub fn new_routed(
        input_rows: usize,
        selections_per_input: usize,
        matrices: usize,
        input_features: usize,
        output_features: usize,
    ) -> Result<Self> {
        check::count("rows times selections", input_rows.saturating_mul(selections_per_input))?;
        check::at_most("the number of selections", selections_per_input, MAX_SELECTIONS)?;
        check::at_most("the number of output features", output_features, MAX_WIDTH)?;
        let layout =
            RowMajorWeight::layout(input_features, output_features)?.with_matrices(matrices)?;
        Ok(Self { input_rows: input_rows as u32, selections: selections_per_input as u32, layout })
    }
}

/// The operands of [`MxFp8Gathered::execute`].
#[derive(Debug)]
pub struct MxFp8GatheredOperands<'a> {
    /// `[input_rows, input_features]`.
    pub input: &'a DeviceBuffer<bf16>,
    /// Words of four E4M3 values, `[matrices, output_features, input_features / 4]`.
    pub weight: &'a DeviceBuffer<u32>,
    /// E8M0, `[matrices, output_features, input_features / 32]`.
    pub scales: &'a DeviceBuffer<u8>,
    /// `[matrices, output_features]`.
    pub bias: Option<&'a DeviceBuffer<bf16>>,
    /// The matrix of each assignment, `[input_rows, selections_per_input]`.
    pub selected: &'a DeviceBuffer<u32>,
    /// A row for each assignment.
    pub output: &'a mut DeviceBuffer<bf16>,
}

/// Assignment `a` multiplies input row `a / selections_per_input` by matrix `selected[a]`.
///
/// Every assignment reads its matrix in place, which suits a few rows; for many, repack the matrices
/// into an [`ExpertBank`](crate::ExpertBank). A matrix number out of range is never read, and makes
/// the next synchronization fail.
#[derive(Clone, Debug)]
pub struct MxFp8Gathered {
    spec: MxFp8GatheredSpec,
    plan: Vector,
    kernel: VectorKernel,
}

impl MxFp8Gathered {
    /// Loads the kernel whose blocks have 8 warps.
    pub fn compile(compiler: &Compiler, spec: MxFp8GatheredSpec) -> Result<Self> {
        Self::compile_warps(compiler, spec, 8)
    }

    /// Loads the kernel whose blocks have 4 or 8 warps. Each warp takes 128 columns at a time.
    pub fn compile_warps(compiler: &Compiler, spec: MxFp8GatheredSpec, warps: u32) -> Result<Self> {
        check::require(matches!(warps, 4 | 8), "the number of warps", warps, "4 or 8")?;
        let tiles = spec.selections * spec.layout.rows().div_ceil(16);
        let shape = VectorShape::new(tiles, spec.layout.columns(), Packing::ROW_MAJOR_MXFP8);
        let shape = VectorShape { teams: spec.input_rows, warps, ..shape };
        let plan = Vector::new(Device::of(compiler.context()), shape).ok_or_else(|| {
            check::refusal("the number of rows", spec.input_rows, "one that a launch can take")
        })?;
        let symbol = format!("project_row_major_mxfp8_{warps}");
        Ok(Self {
            spec,
            plan,
            kernel: VectorKernel::load_in_order(compiler, &embedded::SELECTED_QUANTIZED, &symbol)?,
        })
    }

    /// Enqueues the products. `input` and `weight` must start at multiples of 16 bytes.
    pub fn execute(&self, stream: &Stream, operands: &mut MxFp8GatheredOperands) -> Result<()> {
        let MxFp8GatheredOperands { input, weight, scales, bias, selected, ref mut output } =
            *operands;
        let MxFp8GatheredSpec { input_rows, selections, layout } = self.spec;
        Operand("input", input).has_shape(input_rows, layout.columns())?.is_aligned()?;
        Operand("weight", weight).is_aligned()?;
        Operand("selected", selected).has_shape(input_rows, selections)?;
        let weight = RowMajorWeight { layout, codes: weight, scales, bias };
        let product = weight.product(stream, input, output, input_rows * selections)?;
        let assignments = params::Assignments {
            selected: stream.pointer(selected)?,
            weights: std::ptr::null(),
            fault: stream.context().fault_flag(),
            selections,
            experts: layout.matrices() as u32,
        };
        let work = VectorWork::new(product, NormWeight::NONE);
        // SAFETY: every operand has the spec's shape, for which the plan was made.
        unsafe {
            self.kernel.launch(
                stream,
                self.plan,
                VectorWork { assignments: Some(assignments), ..work },
            )
        }
    }
}
