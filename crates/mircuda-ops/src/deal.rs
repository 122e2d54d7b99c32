use mircuda::{Compiler, DeviceBuffer, Stream, TypedKernel, bf16, cuda_export};

use crate::check::{self, Operand};
use crate::{NormWeight, Result, embedded, params};

cuda_export!(DealKernel = "deal_parts"(params: params::DealParams));

const WARPS: u32 = 8;

/// The operands of [`Dealer::execute`].
#[derive(Debug)]
pub struct DealOperands<'a> {
    /// `[rows, parts, features]`.
    pub projected: &'a DeviceBuffer<bf16>,
    /// Normalizes each part of those.
    pub norm: &'a NormWeight,
    /// `[rows, parts, features]`.
    pub added: &'a DeviceBuffer<bf16>,
    /// Multiplies the sum.
    pub scale: f32,
    /// The parts of a row.
    pub parts: usize,
    /// `[parts, rows, features]`.
    pub output: &'a mut DeviceBuffer<bf16>,
}

/// Makes a matrix of each part of wide rows, as a model does whose layers each have an input of their own.
#[derive(Clone, Debug)]
pub struct Dealer {
    kernel: TypedKernel<DealKernel>,
}

impl Dealer {
    /// Loads the kernel, which serves every shape.
    pub fn compile(compiler: &Compiler) -> Result<Self> {
        Ok(Self { kernel: embedded::load_dependent(compiler, &embedded::NORM, "deal_parts")? })
    }

    /// Enqueues `output = (norm(projected) + added) * scale`.
    pub fn execute(&self, stream: &Stream, operands: &mut DealOperands) -> Result<()> {
        let DealOperands { projected, norm, added, scale, parts, ref mut output } = *operands;
        let (features, source) = (norm.features(), Operand("projected", projected));
        let rows = source
            .rows(check::count("the width of a row", parts.saturating_mul(features as usize))?)?;
        let count = source.rows(features)?;
        Operand("output", output)
            .has_shape(count, features)?
            .is_apart_from(&source)?
            .is_apart_from(Operand("added", added).has_shape(count, features)?)?;
        let params = params::DealParams {
            projected: stream.pointer(projected)?,
            added: stream.pointer(added)?,
            output: stream.pointer_mut(output)?,
            norm: NormWeight::params(Some(norm), stream, features)?,
            rows,
            parts: parts as u32,
            features,
            scale,
        };
        let config = embedded::blocks(count.div_ceil(WARPS), WARPS * 32, 0);
        // SAFETY: a warp touches one part of each buffer, all of which have `count` parts.
        Ok(unsafe { self.kernel.launch(stream, config, (params,)) }?)
    }
}
