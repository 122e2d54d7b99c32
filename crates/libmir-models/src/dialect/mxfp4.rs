//! MXFP4 as gpt-oss is published: the experts alone, in `*_blocks` and `*_scales`.

use safetensors::Dtype;

use super::{Dialect, Module, Role, patterns::Patterns};
use crate::{
    Encoding, Result,
    config::Config,
    quantized::{Codes, Layout, Packed},
};

pub(super) struct MxFp4 {
    ignored: Patterns,
}

impl MxFp4 {
    pub(super) fn new(settings: &Config) -> Result<Self> {
        Ok(Self { ignored: Patterns::read(settings, &["modules_to_not_convert"])? })
    }
}

impl Dialect for MxFp4 {
    fn encoding(&self, module: &Module) -> Result<Encoding> {
        let is_quantized = module.role == Role::Expert && !self.ignored.matches(module);
        Ok(if is_quantized { Encoding::MxFp4 } else { Encoding::Dense })
    }

    fn locate(&self, module: &Module, layout: Layout) -> Result<Packed> {
        let shape = [module.rows(), layout.groups, layout.group_size / 2];
        let codes = Codes::ByRow(module.tensor("blocks", &[Dtype::U8], shape)?);
        Ok(Packed::new(codes, module.scale_codes("scales", layout, 1.0)?))
    }
}
