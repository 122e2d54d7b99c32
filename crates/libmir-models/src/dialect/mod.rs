//! The dialects of quantized checkpoints. Each turns its tool's settings into an `Encoding`, and
//! its tool's tensors into a `Packed`.

mod awq;
mod compressed_tensors;
mod fp8;
mod ggml;
mod gptq;
mod inputs;
mod mlx;
mod modelopt;
mod module;
mod mxfp4;
mod patterns;
mod select;

use std::collections::HashMap;

pub(crate) use self::{ggml::block_matrices, modelopt::SIDE_FILE, select::select};
use self::{inputs::Inputs, module::Module};
use crate::{
    AffineOffset, DecoderSpec, Encoding, Error, MatrixSpec, Result,
    config::{Config, parse},
    quantized::{Layout, MIN_GROUP_SIZE, Packed, Quantized, SUPPORTED_BITS},
    spec::Role,
    weights::Tensors,
};

const MAX_GROUP_SIZE: usize = 1 << 20;

/// Quantized matrices by name.
pub(crate) type QuantizedMatrices = HashMap<String, Quantized>;

pub(crate) trait Dialect {
    /// What the settings say of a module. It is `Dense` where they leave the module out.
    fn encoding(&self, module: &Module) -> Result<Encoding>;

    /// Finds and checks the tensors of a quantized module.
    fn locate(&self, module: &Module, layout: Layout) -> Result<Packed>;

    /// What the settings say of the inputs of a module with FP8 weights.
    fn inputs(&self, _: &Module) -> Result<Option<Inputs>> {
        Ok(None)
    }

    /// Whether the tool quantizes such a module unasked. Stored tensors speak for themselves, so
    /// only random weights go by this.
    fn covers(&self, module: &Module) -> bool {
        module.role.is_quantized_by_tools()
    }
}

/// Finds the matrices that are stored quantized. One with plain values and no scales is dense,
/// whatever the settings say: ignore lists often omit modules, or spell their names another way.
pub(crate) fn stored_matrices<'a>(
    dialect: &dyn Dialect,
    specs: impl Iterator<Item = (&'a MatrixSpec, Role)>,
    tensors: &'a Tensors,
) -> Result<QuantizedMatrices> {
    let mut matrices = QuantizedMatrices::new();
    for module in Module::all(specs, tensors).filter(|module| !module.is_plain()) {
        let encoding = dialect.encoding(&module).map_err(|cause| module.blame(cause))?;
        if encoding == Encoding::Dense {
            module.refuse_codes()?;
            continue;
        }
        if !fits(encoding, &module) {
            let columns = module.spec.columns;
            return Err(module.contradiction(format!(
                "has {columns} columns, which are not whole groups of {encoding}"
            )));
        }
        module.refuse_transposed_codes()?;
        let packed = dialect.locate(&module, Layout::new(encoding, module.spec.columns))?;
        let matrix = Quantized::packed(module.spec, encoding, packed);
        let inputs = declared_inputs(dialect, &module, matrix.layout.encoding)?;
        let input_scale = inputs.map_or(Ok(None), |inputs| inputs.stored_scale(&module))?;
        matrices.insert(module.spec.name.clone(), matrix.with_input_scale(input_scale));
    }
    Ok(matrices)
}

/// Quantizes those of the random `tensors` that the dialect's tool would.
pub(crate) fn random_matrices(
    dialect: &dyn Dialect,
    spec: &DecoderSpec,
    tensors: &Tensors,
) -> Result<QuantizedMatrices> {
    let mut matrices = QuantizedMatrices::new();
    for module in
        Module::all(spec.matrices_with_roles(), tensors).filter(|module| dialect.covers(module))
    {
        let encoding = dialect.encoding(&module).map_err(|cause| module.blame(cause))?;
        if encoding != Encoding::Dense && fits(encoding, &module) {
            let matrix = Quantized::from_dense(module.spec, encoding, &tensors[&module.spec.name]);
            let input_scale =
                declared_inputs(dialect, &module, encoding)?.map(Inputs::implied_scale);
            matrices.insert(module.spec.name.clone(), matrix.with_input_scale(input_scale));
        }
    }
    Ok(matrices)
}

/// Adds to a refusal of the settings the first tensor that cannot be read without them.
pub(crate) fn blame_first_tensor(cause: Error, spec: &DecoderSpec, tensors: &Tensors) -> Error {
    match Module::all(spec.matrices_with_roles(), tensors).find(|module| !module.is_plain()) {
        Some(module) => module.blame(cause),
        None => cause,
    }
}

fn declared_inputs(
    dialect: &dyn Dialect,
    module: &Module,
    encoding: Encoding,
) -> Result<Option<Inputs>> {
    // A table has no inputs, and a latent's expansion is applied to queries and results, not to latents.
    let is_product = !matches!(module.role, Role::Embedding | Role::Expansion);
    if !is_product || !matches!(encoding, Encoding::Fp8 { .. }) {
        return Ok(None);
    }
    dialect.inputs(module).map_err(|cause| module.blame(cause))
}

fn fits(encoding: Encoding, module: &Module) -> bool {
    !encoding.has_scale_codes() || encoding.divides(module.spec.columns)
}

/// The affine encoding that `bits_key` and `group_size` describe.
fn affine(
    settings: &Config,
    bits_key: &str,
    module: &Module,
    offset: AffineOffset,
) -> Result<Encoding> {
    let bits = settings.required_size(bits_key, 32)?;
    if !SUPPORTED_BITS.contains(&bits) {
        return Err(settings.unsupported(bits_key, "widths: 2, 3, 4, 5, 6, 8"));
    }
    let columns = module.spec.columns;
    let group_size = match settings.get("group_size") {
        Some(size) if parse(size) != Some(-1) && parse(size) != Some(columns) => {
            group_size(settings)?.min(columns)
        }
        _ => columns,
    };
    Ok(Encoding::Affine { bits, group_size, offset })
}

fn group_size(settings: &Config) -> Result<usize> {
    let size = settings.required_size("group_size", MAX_GROUP_SIZE)?;
    if !is_group_size(size) {
        return Err(settings.unsupported("group_size", "a power of two from 32 up, or a whole row"));
    }
    Ok(size)
}

fn is_group_size(size: usize) -> bool {
    size.is_power_of_two() && (MIN_GROUP_SIZE..=MAX_GROUP_SIZE).contains(&size)
}

/// The rows and columns of a block that shares a scale.
fn block_size(settings: &Config, key: &str) -> Result<Option<[usize; 2]>> {
    let block = |value| match parse::<[usize; 2]>(value) {
        Some([rows, columns]) if rows > 0 && is_group_size(columns) => Ok([rows, columns]),
        _ => {
            Err(settings.unsupported(key, "[rows, columns], the columns a power of two from 32 up"))
        }
    };
    settings.get(key).map(block).transpose()
}

/// The offset of a dialect that says whether it is symmetric.
fn offset(symmetric: bool) -> AffineOffset {
    if symmetric { AffineOffset::Symmetric } else { AffineOffset::ZeroPoint }
}
