//! FP8 as DeepSeek and Qwen publish it: `weight` with a `weight_scale_inv` for each block, which
//! multiplies despite its name. Without blocks, one scale serves the matrix.

use super::{Dialect, Inputs, Module, block_size, patterns::Patterns};
use crate::{
    Encoding, InputScale, Result,
    config::{Config, parse},
    quantized::{Codes, Layout, Packed, Scales},
};

pub(super) struct Fp8 {
    block: Option<[usize; 2]>,
    inputs: Option<Inputs>,
    ignored: Patterns,
}

impl Fp8 {
    pub(super) fn new(settings: &Config) -> Result<Self> {
        if settings.text("fmt")?.is_some_and(|format| format != "e4m3") {
            return Err(settings.unsupported("fmt", "FP8 must be e4m3"));
        }
        let block = block_size(settings, "weight_block_size")?;
        Ok(Self {
            block,
            inputs: fp8_inputs(settings, block)?,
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

    fn inputs(&self, _: &Module) -> Result<Option<Inputs>> {
        Ok(self.inputs)
    }
}

/// Dynamic scales span the columns of a block of weights, or else a row. AutoRound writes a scheme even
/// where it leaves activations alone, and says what it means in settings of its own.
fn fp8_inputs(settings: &Config, block: Option<[usize; 2]>) -> Result<Option<Inputs>> {
    const ROW: i64 = -1;
    const GROUP: i64 = InputScale::GROUP_SIZE as i64;
    if settings.get("act_bits").is_some_and(|bits| parse(bits) != Some(8)) {
        return Ok(None);
    }
    let implied = block.map_or(ROW, |[_, columns]| columns as i64);
    let span = settings.get("act_group_size").map_or(Some(implied), parse);
    let scheme = settings.text("activation_scheme")?.map(str::to_ascii_lowercase);
    Ok(match (scheme.as_deref(), span) {
        (Some("static"), _) => Some(Inputs::Static),
        (Some("dynamic"), Some(ROW)) => Some(Inputs::Token),
        (Some("dynamic"), Some(GROUP)) => Some(Inputs::Group),
        _ => None,
    })
}
