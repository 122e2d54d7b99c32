//! The tensor maps through which the warpgroup kernel copies its operands.

use mircuda::{DeviceBuffer, Stream, Swizzle, TensorMap, bf16};

use super::LinearOutput;
use super::plan::Warpgroup;
use crate::weight::BLOCK_ROWS;
use crate::{Result, Weight, params};

/// The buffers behind a product's pointers. `output` starts at the product's first column.
pub(crate) struct Buffers<'a, Out: LinearOutput> {
    pub input: &'a DeviceBuffer<bf16>,
    pub weight: &'a Weight,
    pub output: &'a DeviceBuffer<Out>,
}

pub(super) fn warpgroup_params<Out: LinearOutput>(
    stream: &Stream,
    plan: Warpgroup,
    product: params::Product,
    Buffers { input, weight, output }: Buffers<Out>,
) -> Result<params::WarpgroupParams> {
    let params::Matrix { rows: features, columns, .. } = product.weight;
    let packing = weight.layout().packing();
    let (mut record_map, mut output_map) = (TensorMap::zeroed(), TensorMap::zeroed());
    let weight_map = if packing.is_bf16() {
        operand_map(stream, &weight.values.cast()?, features, columns, Warpgroup::FEATURES)?
    } else {
        if let Some(records) = &weight.records {
            record_map =
                tile_map(stream, records, features, packing.record_bytes(Warpgroup::COLUMNS))?;
        }
        tile_map(stream, &weight.values, features, packing.code_bytes(Warpgroup::COLUMNS))?
    };
    if plan.is_staged {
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
    Ok(params::WarpgroupParams {
        weight_map,
        record_map,
        input_map: operand_map(stream, input, product.epilogue.rows, columns, plan.tokens)?,
        output_map,
        product,
        stages: plan.stages,
        splits: plan.splits,
        is_staged: plan.is_staged.into(),
    })
}

/// Boxes that tensor cores read from shared memory.
fn operand_map(
    stream: &Stream,
    buffer: &DeviceBuffer<bf16>,
    rows: u32,
    columns: u32,
    box_rows: u32,
) -> Result<TensorMap> {
    let [rows, columns, box_rows, box_columns] =
        [rows, columns, box_rows, Warpgroup::COLUMNS].map(|side| side as usize);
    Ok(TensorMap::tiled(
        stream,
        buffer,
        [columns, rows],
        columns,
        [box_columns, box_rows],
        Swizzle::Bytes128,
    )?)
}

/// Sees blocks or records as words, with a row for each tile of 16 features.
fn tile_map(
    stream: &Stream,
    bytes: &DeviceBuffer<u8>,
    features: u32,
    step_bytes: usize,
) -> Result<TensorMap> {
    let (words, tiles) = (bytes.cast::<u32>()?, features.div_ceil(BLOCK_ROWS) as usize);
    let (row, step) =
        (words.len() / tiles, [step_bytes / 4, (Warpgroup::FEATURES / BLOCK_ROWS) as usize]);
    Ok(TensorMap::tiled(stream, &words, [row, tiles], row, step, Swizzle::None)?)
}
