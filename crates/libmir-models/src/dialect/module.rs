//! The tensors of one linear layer or embedding, each checked as it is asked for.
//!
//! Where a tensor stacks all experts, a module gives one expert's entry.

use safetensors::Dtype;

use crate::{
    Encoding, Error, MatrixSpec, Result,
    files::WEIGHTS,
    quantized::{Floats, Layout, Scales},
    spec::{Role, sibling_name},
    weights::{FLOAT_TYPES, Tensor, Tensors},
};

/// What the dialects call a module's values or codes, and its scales.
const SCALES: [&str; 3] = ["scales", "weight_scale", "weight_scale_inv"];
/// A multimodal decoder's prefix in the layouts of transformers 4 and 5. Tools write settings
/// with one and tensors with the other.
const RENAMED: [[&str; 2]; 2] =
    [["language_model.model.", "model.language_model."], ["language_model.lm_head", "lm_head"]];

pub(crate) struct Module<'a> {
    pub(super) spec: &'a MatrixSpec,
    pub(super) role: Role,
    path: &'a str,
    tensors: &'a Tensors,
}

impl<'a> Module<'a> {
    pub(super) fn all(
        matrices: impl Iterator<Item = (&'a MatrixSpec, Role)>,
        tensors: &'a Tensors,
    ) -> impl Iterator<Item = Self> {
        matrices.map(move |(spec, role)| {
            let name = spec.stored_name();
            Self { spec, role, path: name.strip_suffix(".weight").unwrap_or(name), tensors }
        })
    }

    /// The stored rows, which are twice the matrix's where gate and up share their tensors.
    pub(super) fn rows(&self) -> usize {
        self.spec.outputs().stored
    }

    /// The names by which settings may know the module, the checkpoint's own first.
    pub(super) fn names(&self) -> impl Iterator<Item = String> {
        let pairs = RENAMED.into_iter().flat_map(|[old, new]| [(old, new), (new, old)]);
        let renamed =
            pairs.filter_map(|(from, to)| Some([to, self.path.strip_prefix(from)?].concat()));
        [self.path.to_owned()].into_iter().chain(renamed)
    }

    /// Whether the module has floating-point values and no scales.
    pub(super) fn is_plain(&self) -> bool {
        self.has_values() && SCALES.iter().all(|part| self.get(part).is_none())
    }

    /// Checks a module that the settings leave unquantized.
    pub(super) fn refuse_codes(&self) -> Result<()> {
        match self.weights() {
            Some((name, tensor)) if !self.has_values() => Err(Error::Contradiction {
                name,
                reason: format!(
                    "holds {} codes, but the settings leave its module unquantized",
                    tensor.dtype
                ),
            }),
            _ => Ok(()),
        }
    }

    /// Only blocks are known to turn transposed experts around, and a square matrix would hide it.
    pub(super) fn refuse_transposed_codes(&self) -> Result<()> {
        if self.spec.slice.is_some_and(|slice| slice.transposed) && self.get("weight").is_some() {
            let reason = "stacks transposed experts, which can be quantized only as MXFP4 blocks";
            return Err(self.contradiction(reason.into()));
        }
        Ok(())
    }

    pub(super) fn get(&self, part: &str) -> Option<&'a Tensor> {
        self.tensors.get(&self.name(part))
    }

    /// A tensor of one of `types`. Its shape may lack dimensions of size 1, if it is no matrix.
    pub(super) fn tensor<const RANK: usize>(
        &self,
        part: &str,
        types: &[Dtype],
        shape: [usize; RANK],
    ) -> Result<Tensor> {
        let name = self.name(part);
        let Some(stored) = self.tensors.get(&name) else {
            return Err(Error::MissingTensor { name });
        };
        stored.check_type(&name, types)?;
        let fits = |actual: &[usize]| match *actual {
            [] => shape[..] == [1, 1],
            [len] => shape[..] == [len, 1],
            _ => actual == shape,
        };
        let is_one_number = |actual: &[usize]| actual.iter().all(|&len| len == 1);
        let mut tensor = match (self.spec.slice, &stored.shape[..]) {
            (None, actual) if fits(actual) => stored.clone(),
            (Some(slice), [experts, actual @ ..]) if *experts == slice.experts && fits(actual) => {
                stored.entry(slice.expert)
            }
            (Some(_), actual) if is_one_number(actual) && fits(actual) => stored.clone(),
            (slice, actual) => {
                let expected = slice.map(|slice| slice.experts).into_iter().chain(shape).collect();
                return Err(Error::TensorShape { name, expected, actual: actual.into() });
            }
        };
        tensor.shape = shape.into();
        Ok(tensor)
    }

    /// A bit stream in 32-bit words.
    pub(super) fn words(&self, part: &str, shape: [usize; 2]) -> Result<Tensor> {
        self.tensor(part, &[Dtype::I32, Dtype::U32], shape)
    }

    /// One FP8 code for each weight.
    pub(super) fn fp8_codes(&self) -> Result<Tensor> {
        self.tensor("weight", &[Dtype::F8_E4M3], [self.rows(), self.spec.columns])
    }

    /// Two FP4 codes in each byte.
    pub(super) fn fp4_codes(&self, part: &str) -> Result<Tensor> {
        self.tensor(part, &[Dtype::U8], [self.rows(), self.spec.columns / 2])
    }

    /// `groups` numbers for each block of `block_rows` rows.
    pub(super) fn floats(&self, part: &str, block_rows: usize, groups: usize) -> Result<Floats> {
        let shape = [self.rows().div_ceil(block_rows), groups];
        Ok(Floats::ByRow { tensor: self.tensor(part, &FLOAT_TYPES, shape)?, block_rows })
    }

    /// The `[groups, rows]` scales of AWQ and GPTQ.
    pub(super) fn transposed_scales(&self, layout: Layout) -> Result<Scales> {
        let tensor = self.tensor("scales", &FLOAT_TYPES, [layout.groups, self.rows()])?;
        Ok(Scales::Groups(Floats::ByGroup(tensor)))
    }

    /// One-byte scales, under a scale for the whole matrix.
    pub(super) fn scale_codes(&self, part: &str, layout: Layout, global: f32) -> Result<Scales> {
        let typed =
            if layout.encoding == Encoding::NvFp4 { Dtype::F8_E4M3 } else { Dtype::F8_E8M0 };
        let tensor = self.tensor(part, &[typed, Dtype::U8], [self.rows(), layout.groups])?;
        Ok(Scales::Codes { tensor, global })
    }

    /// The factor that `convert` makes of a stored number.
    pub(super) fn scalar(&self, part: &str, convert: fn(f32) -> f32) -> Result<f32> {
        let stored = self.number(part)?;
        Some(convert(stored)).filter(|factor| factor.is_finite()).ok_or_else(|| {
            let reason = format!("is {stored}, which leaves no weight finite");
            Error::Contradiction { name: self.name(part), reason }
        })
    }

    /// A stored number by which values are divided.
    pub(super) fn positive(&self, part: &str) -> Result<f32> {
        let stored = self.number(part)?;
        Some(stored).filter(|scale| scale.is_finite() && *scale > 0.0).ok_or_else(|| {
            let reason = format!("is {stored}, but a scale must be finite and positive");
            Error::Contradiction { name: self.name(part), reason }
        })
    }

    /// The input features sorted by the groups that `part` lists, unless they are in order.
    pub(super) fn column_order(&self, part: &str, layout: Layout) -> Result<Option<Vec<u32>>> {
        let tensor = self.words(part, [layout.columns, 1])?;
        let group = |feature: u32| u32::from_le_bytes(tensor.words()[feature as usize]) as usize;
        let mut order: Vec<u32> = (0..).take(layout.columns).collect();
        order.sort_by_cached_key(|&feature| group(feature));
        let size = layout.group_size;
        if order.iter().enumerate().any(|(column, &feature)| group(feature) != column / size) {
            let reason = format!("does not put {} columns in groups of {size}", layout.columns);
            return Err(Error::Contradiction { name: self.name(part), reason });
        }
        Ok((!order.is_sorted()).then_some(order))
    }

    pub(super) fn contradiction(&self, reason: String) -> Error {
        Error::Contradiction { name: self.stored_name(), reason }
    }

    /// Names the module's tensor in an error of its settings.
    pub(super) fn blame(&self, cause: Error) -> Error {
        Error::TensorSettings { name: self.stored_name(), cause: cause.into() }
    }

    fn number(&self, part: &str) -> Result<f32> {
        let mut stored = [0.0];
        self.tensor(part, &FLOAT_TYPES, [1, 1])?.copy_f32(0, &mut stored);
        Ok(stored[0])
    }

    fn has_values(&self) -> bool {
        self.get("weight").is_some_and(|weight| FLOAT_TYPES.contains(&weight.dtype))
    }

    fn weights(&self) -> Option<(String, &'a Tensor)> {
        WEIGHTS.iter().find_map(|part| Some((self.name(part), self.get(part)?)))
    }

    fn stored_name(&self) -> String {
        self.weights().map_or_else(|| self.spec.stored_name().into(), |(name, _)| name)
    }

    fn name(&self, part: &str) -> String {
        sibling_name(self.spec.stored_name(), part)
    }
}
