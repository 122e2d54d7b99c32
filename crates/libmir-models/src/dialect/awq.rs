//! AWQ in its GEMM layout: `qweight`, `qzeros` and `scales`, all with the rows last.

use serde_json::json;

use super::{Dialect, Module, affine, patterns::Patterns};
use crate::{
    AffineOffset, Encoding, Result,
    config::Config,
    quantized::{Codes, Layout, Offsets, Packed, ZeroPoints},
};

pub(super) struct Awq {
    settings: Config,
    ignored: Patterns,
}

impl Awq {
    pub(super) fn new(settings: Config) -> Result<Self> {
        let settings = settings.with_defaults(json!({ "bits": 4, "group_size": 128 }));
        for key in ["version", "format"] {
            if settings.text(key)?.is_some_and(|layout| !layout.eq_ignore_ascii_case("gemm")) {
                return Err(settings.unsupported(key, "AWQ must be in the gemm layout"));
            }
        }
        if settings.required_size("bits", 32)? != 4 {
            return Err(settings.unsupported("bits", "AWQ must have 4 bits"));
        }
        Ok(Self { ignored: Patterns::read(&settings, &["modules_to_not_convert"])?, settings })
    }
}

impl Dialect for Awq {
    fn encoding(&self, module: &Module) -> Result<Encoding> {
        if self.ignored.matches(module) {
            return Ok(Encoding::Dense);
        }
        affine(&self.settings, "bits", module, AffineOffset::ZeroPoint)
    }

    fn locate(&self, module: &Module, layout: Layout) -> Result<Packed> {
        let words = module.rows().div_ceil(8);
        let codes = Codes::Awq(module.words("qweight", [layout.columns, words])?);
        let scales = module.transposed_scales(layout)?;
        let points = ZeroPoints::Awq(module.words("qzeros", [layout.groups, words])?);
        Ok(Packed { offsets: Offsets::ZeroPoints(points), ..Packed::new(codes, scales) })
    }
}
