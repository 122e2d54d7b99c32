//! GPTQ: `qweight`, `qzeros` and `scales` with the rows last, and each column's group in `g_idx`.

use serde_json::json;

use super::{Dialect, Module, Role, affine, offset, patterns::Patterns};
use crate::{
    Encoding, Result,
    config::Config,
    quantized::{Codes, Layout, Offsets, Packed, ZeroPoints},
};

pub(super) struct Gptq {
    settings: Config,
    /// GPTQModel's `dynamic` rules, of which the first match counts. Without settings, a rule
    /// leaves its modules dense.
    overrides: Vec<(Patterns, Option<Config>)>,
    /// What the stored zero points lack: 1 in the first version of the format.
    added: u64,
}

impl Gptq {
    pub(super) fn new(settings: Config) -> Result<Self> {
        let settings = settings.with_defaults(json!({ "group_size": 128 }));
        let key = if settings.get("checkpoint_format").is_some() {
            "checkpoint_format"
        } else {
            "format"
        };
        let added = match settings.text(key)? {
            None | Some("gptq") => 1,
            Some("gptq_v2") => 0,
            Some(_) => return Err(settings.unsupported(key, "formats: gptq, gptq_v2")),
        };
        if settings.flag("is_marlin_format")? == Some(true) {
            return Err(settings.unsupported("is_marlin_format", "formats: gptq, gptq_v2"));
        }
        Ok(Self { overrides: overrides(&settings)?, added, settings })
    }

    fn settings(&self, module: &Module) -> Option<&Config> {
        let rule = self.overrides.iter().find(|(patterns, _)| patterns.matches(module));
        rule.map_or(Some(&self.settings), |(_, settings)| settings.as_ref())
    }
}

impl Dialect for Gptq {
    fn encoding(&self, module: &Module) -> Result<Encoding> {
        let Some(settings) = self.settings(module) else {
            return Ok(Encoding::Dense);
        };
        affine(settings, "bits", module, offset(settings.flag("sym")?.unwrap_or(true)))
    }

    fn locate(&self, module: &Module, layout: Layout) -> Result<Packed> {
        let rows = module.rows();
        let codes = Codes::ByWord(module.words("qweight", [layout.words, rows])?);
        let scales = module.transposed_scales(layout)?;
        let tensor = module.words("qzeros", [layout.groups, (rows * layout.bits).div_ceil(32)])?;
        let offsets = Offsets::ZeroPoints(ZeroPoints::ByGroup { tensor, added: self.added });
        let is_reordered = self.settings(module).unwrap_or(&self.settings).flag("desc_act")?;
        let column_order = if is_reordered == Some(true) || module.get("g_idx").is_some() {
            module.column_order("g_idx", layout)?
        } else {
            None
        };
        Ok(Packed { codes, scales, offsets, column_order })
    }

    fn covers(&self, module: &Module) -> bool {
        let has_head = self.settings.get("lm_head").is_some_and(|flag| flag == true);
        module.role.is_quantized_by_tools() || module.role == Role::Head && has_head
    }
}

fn overrides(settings: &Config) -> Result<Vec<(Patterns, Option<Config>)>> {
    let rules = settings.section("dynamic")?.unwrap_or_default();
    let inherited = settings.only(&["bits", "group_size", "sym", "desc_act"]);
    let rule = |key: &str| {
        if let Some(expression) = key.strip_prefix("-:") {
            return Ok((Patterns::expression(settings, "dynamic", expression)?, None));
        }
        let expression = key.strip_prefix("+:").unwrap_or(key);
        let own = rules.section(key)?.unwrap_or_default().with_defaults(inherited.clone().into());
        Ok((Patterns::expression(settings, "dynamic", expression)?, Some(own)))
    };
    rules.keys().map(rule).collect()
}
