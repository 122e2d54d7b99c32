//! Launches a planned product.

use mircuda::{Compiler, DeviceBuffer, Stream, Swizzle, TensorMap, TypedKernel, bf16, cuda_export};

use super::LinearOutput;
use super::plan::{Device, Plan, Streaming, Tiled, Warpgroup};
use crate::{Result, Weight, images, params};

cuda_export!(StreamingKernel = "streaming_bf16"(params: params::StreamingParams));
cuda_export!(TiledKernel = "tiled_bf16"(product: params::Product));
cuda_export!(WarpgroupKernel = "warpgroup_bf16_16"(params: params::WarpgroupParams));

/// The buffers behind a product's pointers, of which the warpgroup kernel needs tensor maps.
pub(super) struct Buffers<'a, Out: LinearOutput> {
    pub input: &'a DeviceBuffer<bf16>,
    pub weight: &'a Weight,
    pub output: &'a DeviceBuffer<Out>,
}

#[derive(Clone, Debug)]
pub(super) struct Kernels {
    streaming: TypedKernel<StreamingKernel>,
    tiled: TypedKernel<TiledKernel>,
    /// One for each token tile, or none on the portable path.
    warpgroup: Vec<TypedKernel<WarpgroupKernel>>,
}

impl Kernels {
    pub fn load(compiler: &Compiler, device: Device) -> Result<Self> {
        let tiles = Warpgroup::TOKEN_TILES.iter().filter(|_| device.has_warpgroups);
        let warpgroup = tiles.map(|tokens| {
            images::load_dependent(
                compiler,
                &images::WARPGROUP,
                &format!("warpgroup_bf16_{tokens}"),
            )
        });
        Ok(Self {
            streaming: images::load_dependent(compiler, &images::STREAMING, "streaming_bf16")?,
            tiled: images::load_dependent(compiler, &images::TILED, "tiled_bf16")?,
            warpgroup: warpgroup.collect::<Result<_>>()?,
        })
    }

    /// Only the streaming kernel applies `norm`.
    ///
    /// # Safety
    ///
    /// `product` must describe `buffers`, `norm` must have a weight for each column or none, and
    /// `plan` must have been chosen for these operands and this device.
    pub unsafe fn launch<Out: LinearOutput>(
        &self,
        stream: &Stream,
        plan: Plan,
        product: params::Product,
        norm: params::Norm,
        buffers: Buffers<Out>,
    ) -> Result<()> {
        match plan {
            Plan::Streaming(Streaming { blocks, panel_rounds, shared_bytes }) => {
                let params = params::StreamingParams { product, norm, panel_rounds };
                let config = images::blocks(blocks, Streaming::THREADS, shared_bytes);
                // SAFETY: the kernel stays inside the product's shape, and the plan sized its panel.
                unsafe { self.streaming.launch(stream, config, (params,)) }?;
            }
            Plan::Tiled(Tiled { blocks }) => {
                let config = images::blocks(blocks, Tiled::THREADS, Tiled::SHARED_BYTES);
                // SAFETY: the kernel stays inside the product's shape, at any alignment.
                unsafe { self.tiled.launch(stream, config, (product,)) }?;
            }
            Plan::Warpgroup(plan) => {
                let params = warpgroup_params(stream, plan, product, buffers)?;
                let config = images::blocks(plan.blocks, Warpgroup::THREADS, plan.shared_bytes);
                let mut kernel = self.warpgroup[(plan.tokens / 16).ilog2() as usize].clone();
                if plan.splits > 1 {
                    kernel = kernel.with_cluster((plan.splits, 1, 1));
                }
                // SAFETY: tensor maps bound the bulk copies, whose boxes are the plan's stages.
                // Other stores stay inside the product's shape.
                unsafe { kernel.launch(stream, config, (params,)) }?;
            }
        }
        Ok(())
    }
}

fn warpgroup_params<Out: LinearOutput>(
    stream: &Stream,
    plan: Warpgroup,
    product: params::Product,
    Buffers { input, weight, output }: Buffers<Out>,
) -> Result<params::WarpgroupParams> {
    let (rows, layout) = (product.epilogue.rows as usize, weight.layout());
    let operand_map = |buffer, rows, box_rows: u32| {
        let (columns, shape) =
            (layout.input_features(), [Warpgroup::COLUMNS as usize, box_rows as usize]);
        TensorMap::tiled(stream, buffer, [columns, rows], columns, shape, Swizzle::Bytes128)
    };
    let output_map = if plan.is_staged {
        let features = layout.output_features();
        let (width, swizzle) =
            if layout.is_gated() { (32, Swizzle::Bytes64) } else { (64, Swizzle::Bytes128) };
        TensorMap::tiled(stream, output, [features, rows], features, [width, 64], swizzle)?
    } else {
        TensorMap::zeroed()
    };
    Ok(params::WarpgroupParams {
        weight_map: operand_map(weight.values(), layout.rows() as usize, Warpgroup::FEATURES)?,
        input_map: operand_map(input, rows, plan.tokens)?,
        output_map,
        product,
        stages: plan.stages,
        splits: plan.splits,
        is_staged: plan.is_staged.into(),
    })
}
