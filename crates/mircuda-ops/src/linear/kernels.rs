//! Launches a planned product.

use std::collections::HashMap;
use std::ptr;

use mircuda::{Compiler, KernelImage, KernelSignature, Stream, TypedKernel, cuda_export};

use super::LinearOutput;
use super::finish::{Ending, Finisher};
use super::maps::{Buffers, warpgroup_params};
use super::plan::{Device, Input, Streaming, Tiled, Tiles, Warpgroup};
use crate::weight::{Family, Packing};
use crate::{Result, embedded, params};

cuda_export!(StreamingSignature = "streaming_bf16"(params: params::StreamingParams));
cuda_export!(TiledSignature = "tiled_bf16_32"(params: params::TiledParams));
cuda_export!(WarpgroupSignature = "warpgroup_bf16_16"(params: params::WarpgroupParams));

/// Loads `name` for the packing's family, from one of three images.
pub(super) fn load_for_family<K: KernelSignature>(
    compiler: &Compiler,
    name: &str,
    [bf16, quantized, nested]: [&KernelImage; 3],
    packing: Packing,
) -> Result<TypedKernel<K>> {
    let family = Family::of(packing);
    let image = match family {
        Family::Bf16 => bf16,
        _ if family.is_nested() => nested,
        _ => quantized,
    };
    embedded::load_dependent(compiler, image, &format!("{name}_{}", family.name()))
}

#[derive(Clone, Debug)]
pub(crate) struct StreamingKernel(TypedKernel<StreamingSignature>);

impl StreamingKernel {
    pub fn load(compiler: &Compiler, packing: Packing) -> Result<Self> {
        let images =
            [&embedded::STREAMING, &embedded::STREAMING_QUANTIZED, &embedded::STREAMING_NESTED];
        load_for_family(compiler, "streaming", images, packing).map(Self)
    }

    /// Loads the one for row-major MXFP8. It never starts early, since any kernel may be writing those weights.
    pub fn load_in_order(compiler: &Compiler) -> Result<Self> {
        let module = compiler.load(&embedded::STREAMING_QUANTIZED)?;
        Ok(Self(module.kernel_named("streaming_row_major_mxfp8")?))
    }

    /// # Safety
    ///
    /// `product` must describe live, aligned buffers, in the packing that this kernel takes. The norm must
    /// have a weight for each column, or none. `plan` must have been made for both and this device.
    pub unsafe fn launch(
        &self,
        stream: &Stream,
        plan: Streaming,
        (product, norm): (params::Product, params::Norm),
        is_input_early: bool,
    ) -> Result<()> {
        let params = params::StreamingParams {
            product,
            norm,
            is_input_early: is_input_early.into(),
            carries_input: plan.carries_input.into(),
            team: plan.team,
            panel_slices: plan.panel_slices,
            stages: plan.stages,
        };
        let config = embedded::blocks(plan.blocks, Streaming::THREADS, plan.shared_bytes);
        // SAFETY: the kernel stays inside the product's shape, and has the shared memory that the plan laid out.
        Ok(unsafe { self.0.launch(stream, config, (params,)) }?)
    }
}

/// The kernels for many rows.
#[derive(Clone, Debug)]
pub(crate) struct TileKernels {
    /// One for each token tile.
    tiled: Vec<TypedKernel<TiledSignature>>,
    /// The same for each input that the weight can have, or none on the portable path.
    warpgroup: HashMap<Input, Vec<TypedKernel<WarpgroupSignature>>>,
    finisher: Finisher,
}

/// The kernels whose names end in these numbers of tokens.
fn load_tiles<K: KernelSignature>(
    compiler: &Compiler,
    (image, name): (&KernelImage, &str),
    tiles: &[u32],
) -> Result<Vec<TypedKernel<K>>> {
    let load = |tokens| embedded::load_dependent(compiler, image, &format!("{name}_{tokens}"));
    tiles.iter().map(load).collect()
}

impl TileKernels {
    pub fn load(compiler: &Compiler, device: Device, packing: Packing) -> Result<Self> {
        let family = Family::of(packing);
        let (tiled, image) = match family {
            Family::Bf16 => (&embedded::TILED, &embedded::WARPGROUP),
            Family::Biased4 | Family::Fp4 => (&embedded::TILED_4BIT, &embedded::WARPGROUP_4BIT),
            Family::Compact | Family::Fp8 => {
                (&embedded::TILED_WIDE_CODES, &embedded::WARPGROUP_WIDE_CODES)
            }
            _ if family.is_nested() => (&embedded::TILED_NESTED, &embedded::WARPGROUP_NESTED),
            _ => (&embedded::TILED_QUANTIZED, &embedded::WARPGROUP_QUANTIZED),
        };
        let mut inputs = vec![(Input::Bf16, image, family.name())];
        if family == Family::Fp8 {
            inputs.push((Input::WholeRows, &embedded::WARPGROUP_FP8, "whole_rows"));
            inputs.push((Input::ScaledSteps, &embedded::WARPGROUP_FP8, "scaled_steps"));
        }
        let warpgroup =
            inputs.into_iter().filter(|_| device.has_warpgroups).map(|(input, image, name)| {
                let [narrow @ .., widest] = Warpgroup::TOKEN_TILES;
                let name = format!("warpgroup_{name}");
                let mut kernels = load_tiles(compiler, (image, &name), &narrow)?;
                let name = name + family.widest_suffix(packing);
                kernels.extend(load_tiles(compiler, (image, &name), &[widest])?);
                Ok((input, kernels))
            });
        Ok(Self {
            tiled: load_tiles(
                compiler,
                (tiled, &format!("tiled_{}", family.name())),
                &Tiled::TOKEN_TILES,
            )?,
            warpgroup: warpgroup.collect::<Result<_>>()?,
            finisher: Finisher::load(compiler, device)?,
        })
    }

    /// # Safety
    ///
    /// `product` must describe `buffers`, in the packing that the kernels were loaded for. Any
    /// groups must lie inside its rows and its bank, and fit the plan's tiles. `plan` must have been
    /// made for that product, its scratch and this device. A sequel must have been checked
    /// against whole rows of the product's, be aligned, and suit [`Finisher::can_norm`].
    pub unsafe fn launch<Out: LinearOutput>(
        &self,
        stream: &Stream,
        plan: Tiles,
        product: params::Product,
        mut buffers: Buffers<Out>,
        ending: Ending,
    ) -> Result<()> {
        let division = plan.division();
        let partials = buffers.partials.take().filter(|_| division.partials_len() > 0);
        let split =
            division.params(partials.map_or(Ok(ptr::null_mut()), |it| stream.pointer_mut(it))?);
        match plan {
            Tiles::Portable(plan) => {
                // SAFETY: the caller's promises cover this kernel's.
                unsafe { self.launch_portable(stream, plan, (product, split)) }?
            }
            Tiles::Warpgroup(plan) => {
                let params = warpgroup_params(stream, plan, (product, split), buffers)?;
                let config = embedded::blocks(division.blocks, plan.threads(), plan.shared_bytes);
                let kernel = &self.warpgroup[&plan.input][(division.tokens / 16).ilog2() as usize];
                // SAFETY: tensor maps bound the bulk copies, whose boxes are the plan's stages. Other
                // accesses stay inside the product's shape, or the scratch that the plan counted on.
                unsafe {
                    kernel.clone().with_cluster((plan.cluster, 1, 1)).launch(
                        stream,
                        config,
                        (params,),
                    )
                }?;
            }
        }
        if !plan.needs_finish() {
            return Ok(());
        }
        // SAFETY: that launch was the plan's, and the caller vouches for any sequel.
        unsafe { self.finisher.launch(stream, plan, (product, split), ending) }
    }

    /// # Safety
    ///
    /// `product` must describe live buffers, in the packing that the kernels were loaded for. Any
    /// groups must lie inside its rows and its bank. `split` must be the plan's, with the scratch that it needs.
    pub unsafe fn launch_portable(
        &self,
        stream: &Stream,
        Tiled { division, stages, shared_bytes, is_regular }: Tiled,
        (product, split): (params::Product, params::TileSplit),
    ) -> Result<()> {
        let config = embedded::blocks(division.blocks, Tiled::THREADS, shared_bytes);
        let kernel = &self.tiled[(division.tokens / 32).ilog2() as usize];
        let params = params::TiledParams { product, split, stages, is_regular: is_regular.into() };
        // SAFETY: the kernel stays inside the product's shape, at any alignment that the plan knew of.
        Ok(unsafe { kernel.launch(stream, config, (params,)) }?)
    }
}
