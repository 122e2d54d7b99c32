use mircuda::{TensorMapElement, bf16};

use crate::{Result, WeightLayout, check, params};

/// How a gate value `g` and an up value `u` combine.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum GatedActivation {
    /// `g * sigmoid(g) * u`.
    Silu,
    /// `gelu(g) * u`, in the tanh approximation.
    GeluTanh,
    /// `g * sigmoid(alpha * g) * (u + 1)`, with `g` at most `limit` and `u` within `±limit`.
    Clamped {
        /// The sigmoid's slope: 1.702 in gpt-oss.
        alpha: f32,
        /// The bound: 7 in gpt-oss.
        limit: f32,
    },
}

impl GatedActivation {
    /// All three are one formula, since `(1 + tanh(x)) / 2` is `sigmoid(2 * x)`.
    fn params(self) -> params::Gate {
        let silu = params::Gate { linear: 1.0, cubic: 0.0, limit: f32::INFINITY, up_offset: 0.0 };
        match self {
            Self::Silu => silu,
            Self::GeluTanh => {
                let linear = (8.0 / std::f32::consts::PI).sqrt();
                params::Gate { linear, cubic: linear * 0.044715, ..silu }
            }
            Self::Clamped { alpha, limit } => {
                params::Gate { linear: alpha, limit, up_offset: 1.0, ..silu }
            }
        }
    }
}

/// What happens to a product after its bias, in this order: activation, softcap, residual.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Epilogue {
    activation: Option<GatedActivation>,
    softcap: Option<f32>,
    accumulates: bool,
}

impl Epilogue {
    /// Writes the product as it is.
    pub fn new() -> Self {
        Self::default()
    }

    /// Combines the halves of a gated weight. Such a weight needs this, and no other takes it.
    #[must_use]
    pub fn with_activation(self, activation: GatedActivation) -> Self {
        Self { activation: Some(activation), ..self }
    }

    /// Turns each value `x` into `cap * tanh(x / cap)`.
    #[must_use]
    pub fn with_softcap(self, cap: f32) -> Self {
        Self { softcap: Some(cap), ..self }
    }

    /// Adds to the output, which holds the residual stream.
    #[must_use]
    pub fn with_residual(self) -> Self {
        Self { accumulates: true, ..self }
    }

    pub(super) fn check(&self, layout: WeightLayout) -> Result<()> {
        let is_gated = self.activation.is_some();
        let expected = if is_gated { "gated, for an activation" } else { "given an activation" };
        check::require(layout.is_gated() == is_gated, "the weight", layout, expected)?;
        if let Some(GatedActivation::Clamped { alpha, limit }) = self.activation {
            check::positive("the gate's alpha", alpha)?;
            check::positive("the gate's limit", limit)?;
        }
        self.softcap.map_or(Ok(()), |cap| check::positive("the softcap", cap))
    }

    pub(super) fn has_softcap(&self) -> bool {
        self.softcap.is_some()
    }

    pub(super) fn params<Out: LinearOutput>(
        &self,
        output: *mut Out,
        bias: *const bf16,
        rows: u32,
        layout: WeightLayout,
    ) -> params::Epilogue {
        params::Epilogue {
            output: output.cast(),
            bias,
            rows,
            output_features: layout.outputs(),
            is_f32: Out::IS_F32.into(),
            is_gated: layout.is_gated().into(),
            gate: self.activation.unwrap_or(GatedActivation::Silu).params(),
            softcap: self.softcap.unwrap_or(0.0),
            scale: 1.0,
            keep: self.accumulates.into(),
        }
    }
}

/// The element type of a linear layer's output: `bf16` or `f32`.
pub trait LinearOutput: TensorMapElement + sealed::Sealed {}

impl LinearOutput for bf16 {}
impl LinearOutput for f32 {}

mod sealed {
    pub trait Sealed {
        const IS_F32: bool;
    }

    impl Sealed for mircuda::bf16 {
        const IS_F32: bool = false;
    }

    impl Sealed for f32 {
        const IS_F32: bool = true;
    }
}
