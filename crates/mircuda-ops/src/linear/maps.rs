//! The tensor maps through which the warpgroup kernel copies its operands.

use mircuda::{DeviceBuffer, Stream, Swizzle, TensorMap, bf16};

use super::LinearOutput;
use super::plan::{TILE_FEATURES, Warpgroup};
use super::rounding::Rounding;
use crate::weight::BLOCK_ROWS;
use crate::{Result, Weight, params};

/// One row of the 128-byte swizzle.
const OPERAND_COLUMNS: u32 = 64;

/// The buffers behind a product's pointers. `output` starts at the product's first column.
pub(crate) struct Buffers<'a, Out: LinearOutput> {
    pub input: &'a DeviceBuffer<bf16>,
    /// What `input` holds, if that is FP8.
    pub rounding: params::Rounding,
    pub weight: &'a Weight,
    pub output: &'a DeviceBuffer<Out>,
    pub partials: Option<&'a mut DeviceBuffer<f32>>,
}

impl<'a, Out: LinearOutput> Buffers<'a, Out> {
    /// A BF16 input, and no scratch.
    pub fn new(
        input: &'a DeviceBuffer<bf16>,
        weight: &'a Weight,
        output: &'a DeviceBuffer<Out>,
    ) -> Self {
        Self { input, rounding: Rounding::NONE, weight, output, partials: None }
    }
}

pub(super) fn warpgroup_params<Out: LinearOutput>(
    stream: &Stream,
    plan: Warpgroup,
    (product, split): (params::Product, params::TileSplit),
    Buffers { input, rounding, weight, output, .. }: Buffers<Out>,
) -> Result<params::WarpgroupParams> {
    let params::Matrix { rows: features, columns, .. } = product.weight;
    let packing = weight.layout().packing();
    let (mut record_map, mut output_map) = (TensorMap::zeroed(), TensorMap::zeroed());
    let weight_boxes = if packing.is_bf16() {
        operand_boxes(stream, &weight.values.cast()?, features, columns, TILE_FEATURES)?
    } else {
        if let Some(records) = &weight.records {
            record_map = tile_map(stream, records, features, packing.record_bytes(plan.columns))?;
        }
        let whole = tile_map(stream, &weight.values, features, packing.code_bytes(plan.columns))?;
        params::RowBoxes { whole, last: TensorMap::zeroed(), last_row: u32::MAX, last_rows: 0 }
    };
    if plan.is_staged() {
        let params::Epilogue { rows, output_features, output_stride, .. } = product.epilogue;
        let (width, swizzle) = if weight.layout().is_gated() {
            (32, Swizzle::Bytes64)
        } else {
            (64, Swizzle::Bytes128)
        };
        let shape = [output_features as usize, rows as usize];
        output_map =
            TensorMap::tiled(stream, output, shape, output_stride as usize, [width, 64], swizzle)?;
    }
    // Two FP8 codes are copied as one BF16 value.
    let input_columns = columns * plan.input.bytes() / 2;
    Ok(params::WarpgroupParams {
        weight_boxes,
        record_map,
        input_boxes: operand_boxes(
            stream,
            input,
            product.epilogue.rows,
            input_columns,
            plan.box_tokens(),
        )?,
        output_map,
        product,
        stages: plan.stages,
        split,
        input_scales: rounding.scales,
        scale_stride: rounding.stride,
        stages_in_flight: plan.stages_in_flight,
        later_in_flight: plan.later_in_flight(),
        is_regular: plan.is_regular.into(),
        is_read_once: plan.is_read_once.into(),
        cluster: plan.cluster,
        patch_tokens: plan.patch_tokens,
    })
}

/// Boxes that tensor cores read from shared memory.
fn operand_boxes(
    stream: &Stream,
    buffer: &DeviceBuffer<bf16>,
    rows: u32,
    columns: u32,
    box_rows: u32,
) -> Result<params::RowBoxes> {
    let map = |box_rows: u32| {
        let (shape, box_shape) = ([columns, rows], [OPERAND_COLUMNS, box_rows]);
        let [shape, box_shape] = [shape, box_shape].map(|sides| sides.map(|side| side as usize));
        TensorMap::tiled(stream, buffer, shape, columns as usize, box_shape, Swizzle::Bytes128)
    };
    let last_row = (rows - 1) / box_rows * box_rows;
    let (whole, last_rows) = (map(box_rows)?, rows - last_row);
    let last = if last_rows == box_rows { whole } else { map(last_rows)? };
    Ok(params::RowBoxes { whole, last, last_row, last_rows })
}

/// Sees blocks or records as 64-bit words, with a row for each tile of 16 features.
fn tile_map(
    stream: &Stream,
    bytes: &DeviceBuffer<u8>,
    features: u32,
    step_bytes: usize,
) -> Result<TensorMap> {
    let (words, tiles) = (bytes.cast::<u64>()?, features.div_ceil(BLOCK_ROWS) as usize);
    let (row, step) =
        (words.len() / tiles, [step_bytes / 8, (TILE_FEATURES / BLOCK_ROWS) as usize]);
    Ok(TensorMap::tiled(stream, &words, [row, tiles], row, step, Swizzle::None)?)
}
