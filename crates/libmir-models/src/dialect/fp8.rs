//! FP8 as DeepSeek and Qwen publish it: `weight` with a `weight_scale_inv` for each block, which
//! multiplies despite its name. Without blocks, one scale serves the matrix.

use super::{Dialect, Module, block_size, patterns::Patterns};
use crate::{
    Encoding, Result,
    config::Config,
    quantized::{Codes, Layout, Packed, Scales},
};

pub(super) struct Fp8 {
    block: Option<[usize; 2]>,
    ignored: Patterns,
}

impl Fp8 {
    pub(super) fn new(settings: &Config) -> Result<Self> {
        if settings.text("fmt")?.is_some_and(|format| format != "e4m3") {
            return Err(settings.unsupported("fmt", "FP8 must be e4m3"));
        }
        Ok(Self {
            block: block_size(settings, "weight_block_size")?,
            ignored: Patterns::read(settings, &["modules_to_not_convert", "ignored_layers"])?,
        })
    }
}

impl Dialect for Fp8 {
    fn encoding(&self, module: &Module) -> Result<Encoding> {
        if self.ignored.matches(module) {
            return Ok(Encoding::Dense);
        }
        Ok(Encoding::Fp8 { group_size: self.block.map(|[_, columns]| columns) })
    }

    fn locate(&self, module: &Module, layout: Layout) -> Result<Packed> {
        let codes = Codes::ByRow(module.fp8_codes()?);
        let part =
            if module.get("weight_scale").is_some() { "weight_scale" } else { "weight_scale_inv" };
        let scales = match self.block {
            Some([rows, _]) => Scales::Groups(module.floats(part, rows, layout.groups)?),
            None => Scales::Rows(module.floats(part, module.rows(), 1)?),
        };
        Ok(Packed::new(codes, scales))
    }
}
