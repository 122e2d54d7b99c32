//! Launches a planned product.

use mircuda::{Compiler, Stream, TypedKernel, cuda_export};

use super::LinearOutput;
use super::maps::{Buffers, warpgroup_params};
use super::plan::{Device, Plan, Streaming, Tiled, Warpgroup};
use crate::weight::Packing;
use crate::{Result, images, params};

cuda_export!(StreamingKernel = "streaming_bf16"(params: params::StreamingParams));
cuda_export!(TiledKernel = "tiled_bf16"(product: params::Product));
cuda_export!(WarpgroupKernel = "warpgroup_bf16_16"(params: params::WarpgroupParams));

#[derive(Clone, Debug)]
pub(super) struct Kernels {
    streaming: TypedKernel<StreamingKernel>,
    tiled: TypedKernel<TiledKernel>,
    /// One for each token tile, or none on the portable path.
    warpgroup: Vec<TypedKernel<WarpgroupKernel>>,
}

impl Kernels {
    pub fn load(compiler: &Compiler, device: Device, packing: Packing) -> Result<Self> {
        let (kind, [streaming, tiled, warpgroup]) = if packing.is_bf16() {
            ("bf16", [&images::STREAMING, &images::TILED, &images::WARPGROUP])
        } else {
            (
                "quantized",
                [
                    &images::STREAMING_QUANTIZED,
                    &images::TILED_QUANTIZED,
                    &images::WARPGROUP_QUANTIZED,
                ],
            )
        };
        let streaming = if packing == Packing::ROW_MAJOR_MXFP8 {
            // It may not start early: its weight is a plain buffer, which any kernel may be writing.
            compiler.load(streaming)?.kernel_named("streaming_row_major_mxfp8")?
        } else {
            images::load_dependent(compiler, streaming, &format!("streaming_{kind}"))?
        };
        let width = match packing.bits {
            16 => "bf16",
            4 => "4bit",
            8 => "8bit",
            _ => "other",
        };
        let tiles = Warpgroup::TOKEN_TILES.iter().filter(|_| device.has_warpgroups);
        let warpgroup = tiles.map(|tokens| {
            images::load_dependent(compiler, warpgroup, &format!("warpgroup_{width}_{tokens}"))
        });
        Ok(Self {
            streaming,
            tiled: images::load_dependent(compiler, tiled, &format!("tiled_{kind}"))?,
            warpgroup: warpgroup.collect::<Result<_>>()?,
        })
    }

    /// Only the streaming kernel applies `norm`, and only the warpgroup kernel needs `buffers`.
    ///
    /// # Safety
    ///
    /// `product` must describe live buffers, with the packing that the kernels were loaded for.
    /// `norm` must have a weight for each column or none. `plan` must have been chosen for these
    /// operands and this device.
    pub unsafe fn launch<Out: LinearOutput>(
        &self,
        stream: &Stream,
        plan: Plan,
        product: params::Product,
        norm: params::Norm,
        buffers: Option<Buffers<Out>>,
    ) -> Result<()> {
        match (plan, buffers) {
            (Plan::Streaming(Streaming { blocks, panel_rounds, stages, shared_bytes }), _) => {
                let params = params::StreamingParams { product, norm, panel_rounds, stages };
                let config = images::blocks(blocks, Streaming::THREADS, shared_bytes);
                // SAFETY: the kernel stays inside the product's shape, and the plan sized its panel.
                unsafe { self.streaming.launch(stream, config, (params,)) }?;
            }
            (Plan::Warpgroup(plan), Some(buffers)) => {
                let params = warpgroup_params(stream, plan, product, buffers)?;
                let config = images::blocks(plan.blocks, plan.threads(), plan.shared_bytes);
                let mut kernel = self.warpgroup[(plan.tokens / 16).ilog2() as usize].clone();
                if plan.splits > 1 {
                    kernel = kernel.with_cluster((plan.splits, 1, 1));
                }
                // SAFETY: tensor maps bound the bulk copies, whose boxes are the plan's stages.
                // Other stores stay inside the product's shape.
                unsafe { kernel.launch(stream, config, (params,)) }?;
            }
            _ => {
                let blocks = Tiled::blocks(product.epilogue.rows, product.weight.features);
                let config = images::blocks(blocks, Tiled::THREADS, Tiled::SHARED_BYTES);
                // SAFETY: the kernel stays inside the product's shape, at any alignment.
                unsafe { self.tiled.launch(stream, config, (product,)) }?;
            }
        }
        Ok(())
    }
}
