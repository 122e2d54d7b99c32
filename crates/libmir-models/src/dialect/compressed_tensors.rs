//! compressed-tensors, which llm-compressor writes: groups of modules, each with its own scheme.

use safetensors::Dtype;

use super::{
    Dialect, Inputs, Module, Role, affine, block_size, group_size, offset, patterns::Patterns,
};
use crate::{
    AffineOffset, Encoding, InputScale, Result,
    config::{Config, parse},
    quantized::{Codes, Layout, Offsets, Packed, Scales, ZeroPoints},
};

const FORMATS: [&str; 8] = [
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "mixed-precision",
];
const STRATEGIES: [&str; 5] = ["tensor", "channel", "group", "tensor_group", "block"];

pub(super) struct CompressedTensors {
    groups: Vec<Group>,
    ignored: Patterns,
}

struct Group {
    /// Modules are targeted by name, by expression or by the name of their class.
    targets: Patterns,
    classes: Vec<String>,
    /// Whether integer codes are packed into words.
    is_packed: bool,
    weights: Config,
    inputs: Option<Config>,
}

impl CompressedTensors {
    pub(super) fn new(settings: &Config) -> Result<Self> {
        if settings.section("transform_config")?.is_some_and(|transforms| !transforms.is_empty()) {
            return Err(settings.unsupported("transform_config", "weights must not be rotated"));
        }
        let sparsity = settings.section("sparsity_config")?.unwrap_or_default();
        if sparsity.text("format")?.is_some_and(|format| format != "dense") {
            return Err(settings.unsupported("sparsity_config", "zeros must be stored"));
        }
        let sections = settings.section("config_groups")?.unwrap_or_default();
        let mut groups = Vec::new();
        for key in sections.keys() {
            groups.extend(Group::new(&sections.section(key)?.unwrap_or_default(), settings)?);
        }
        Ok(Self { groups, ignored: Patterns::read(settings, &["ignore"])? })
    }

    /// The group with the most specific target for a module.
    fn group(&self, module: &Module) -> Option<&Group> {
        let class = if module.role == Role::Embedding { "Embedding" } else { "Linear" };
        let groups = || self.groups.iter();
        (groups().find(|group| group.targets.matches_by_name(module)))
            .or_else(|| groups().find(|group| group.targets.matches_by_expression(module)))
            .or_else(|| {
                groups().find(|group| group.classes.iter().any(|name| name.ends_with(class)))
            })
            .filter(|_| !self.ignored.matches(module))
    }
}

impl Dialect for CompressedTensors {
    fn encoding(&self, module: &Module) -> Result<Encoding> {
        self.group(module).map_or(Ok(Encoding::Dense), |group| group.encoding(module))
    }

    fn locate(&self, module: &Module, layout: Layout) -> Result<Packed> {
        let group = self.group(module);
        group.ok_or_else(|| module.contradiction("is in no group".into()))?.locate(module, layout)
    }

    fn inputs(&self, module: &Module) -> Result<Option<Inputs>> {
        self.group(module).and_then(|group| group.inputs.as_ref()).map_or(Ok(None), fp8_inputs)
    }

    fn covers(&self, _: &Module) -> bool {
        true
    }
}

impl Group {
    /// A group that quantizes only activations is of no concern.
    fn new(group: &Config, settings: &Config) -> Result<Option<Self>> {
        let Some(weights) = group.section("weights")? else {
            return Ok(None);
        };
        let owner = if group.get("format").is_some() { group } else { settings };
        let format = owner.text("format")?.filter(|format| FORMATS.contains(format));
        let format = format.ok_or_else(|| {
            owner.unsupported("format", format!("formats: {}", FORMATS.join(", ")))
        })?;
        if weights.text("strategy")?.is_some_and(|name| !STRATEGIES.contains(&name)) {
            return Err(
                weights.unsupported("strategy", format!("strategies: {}", STRATEGIES.join(", ")))
            );
        }
        Ok(Some(Self {
            targets: Patterns::read(group, &["targets"])?,
            classes: group.texts("targets")?.into_iter().flatten().map(Into::into).collect(),
            is_packed: !["int-quantized", "naive-quantized"].contains(&format),
            weights,
            inputs: group.section("input_activations")?,
        }))
    }

    fn encoding(&self, module: &Module) -> Result<Encoding> {
        let weights = &self.weights;
        let symmetric = weights.flag("symmetric")?.unwrap_or(true);
        let is_integer = match weights.text("type")? {
            None | Some("int") => true,
            Some("float") => false,
            Some(_) => return Err(weights.unsupported("type", "types: int, float")),
        };
        if !(symmetric || is_integer && self.is_packed) {
            return Err(weights.unsupported("symmetric", "only pack-quantized has zero points"));
        }
        let bits = weights.required_size("num_bits", 32)?;
        let size = weights.get("group_size").and_then(parse::<u64>);
        Ok(match (bits, size) {
            _ if is_integer && (self.is_packed || bits == 8) => {
                affine(weights, "num_bits", module, offset(symmetric))?
            }
            (4, Some(16)) if !is_integer => Encoding::NvFp4,
            (4, Some(32)) if !is_integer => Encoding::MxFp4,
            (8, Some(32)) if self.has_byte_scales(module) => Encoding::MxFp8,
            (8, Some(_)) => Encoding::Fp8 { group_size: Some(group_size(weights)?) },
            (8, None) => Encoding::Fp8 { group_size: self.block()?.map(|[_, columns]| columns) },
            _ => {
                let supported = "8 bits, packed integers, or FP4 in groups of 16 or 32";
                return Err(weights.unsupported("num_bits", supported));
            }
        })
    }

    fn locate(&self, module: &Module, layout: Layout) -> Result<Packed> {
        let rows = module.rows();
        let codes = match layout.encoding {
            Encoding::Affine { .. } if self.is_packed => {
                Codes::ByRow(module.words("weight_packed", [rows, layout.words])?)
            }
            Encoding::Affine { .. } => {
                Codes::SignedBytes(module.tensor("weight", &[Dtype::I8], [rows, layout.columns])?)
            }
            Encoding::NvFp4 | Encoding::MxFp4 => Codes::ByRow(module.fp4_codes("weight_packed")?),
            _ => Codes::ByRow(module.fp8_codes()?),
        };
        let mut packed = Packed::new(codes, self.scales(module, layout)?);
        if let Encoding::Affine { offset: AffineOffset::ZeroPoint, .. } = layout.encoding {
            let shape = [(rows * layout.bits).div_ceil(32), layout.groups];
            let points = ZeroPoints::ByWord(module.words("weight_zero_point", shape)?);
            packed.offsets = Offsets::ZeroPoints(points);
        }
        // An index that was never filled in holds -1.
        let has_index = module
            .get("weight_g_idx")
            .is_some_and(|index| index.bytes().iter().any(|&byte| byte != u8::MAX));
        if has_index || self.weights.get("actorder").is_some_and(|order| order == "group") {
            packed.column_order = module.column_order("weight_g_idx", layout)?;
        }
        Ok(packed)
    }

    fn scales(&self, module: &Module, layout: Layout) -> Result<Scales> {
        const PART: &str = "weight_scale";
        let block_rows = match (self.block()?, self.weights.text("strategy")?) {
            (Some([rows, _]), _) => rows,
            (_, Some("tensor")) => module.rows(),
            _ => 1,
        };
        match layout.encoding {
            // The reciprocal of what ModelOpt stores.
            Encoding::NvFp4 => {
                module.scale_codes(PART, layout, module.scalar("weight_global_scale", f32::recip)?)
            }
            Encoding::MxFp4 | Encoding::MxFp8 => module.scale_codes(PART, layout, 1.0),
            Encoding::Fp8 { group_size: None } => {
                module.floats(PART, block_rows, 1).map(Scales::Rows)
            }
            _ => module.floats(PART, block_rows, layout.groups).map(Scales::Groups),
        }
    }

    fn block(&self) -> Result<Option<[usize; 2]>> {
        block_size(&self.weights, "block_structure")
    }

    fn has_byte_scales(&self, module: &Module) -> bool {
        match module.get("weight_scale") {
            Some(scales) => scales.dtype.bitsize() == 8,
            None => self.weights.get("scale_dtype").is_some_and(|name| name == "torch.uint8"),
        }
    }
}

/// Absent settings have the tool's defaults: 8 bits, integers, symmetric and static.
fn fp8_inputs(settings: &Config) -> Result<Option<Inputs>> {
    let is_fp8 = settings.text("type")? == Some("float")
        && settings.size("num_bits", 32)?.is_none_or(|bits| bits == 8)
        && settings.flag("symmetric")? != Some(false);
    // Scales of one byte are rounded themselves, as in MXFP8.
    let has_scale_codes = settings
        .text("scale_dtype")?
        .is_some_and(|name| name.contains("int8") || name.contains("float8"));
    if !is_fp8 || has_scale_codes {
        return Ok(None);
    }
    let size = settings.get("group_size").and_then(parse::<usize>);
    let implied = if settings.get("group_size").is_some() { "group" } else { "tensor" };
    // It may also be "local".
    let is_dynamic = settings.get("dynamic").map_or(Some(false), parse::<bool>);
    Ok(match (settings.text("strategy")?.unwrap_or(implied), is_dynamic) {
        ("tensor", Some(false)) => Some(Inputs::Static),
        ("token", Some(true)) => Some(Inputs::Token),
        ("group", Some(true)) if size == Some(InputScale::GROUP_SIZE) => Some(Inputs::Group),
        _ => None,
    })
}
