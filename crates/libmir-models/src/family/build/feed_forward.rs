//! Each layer's MLP, or its router and experts.

use super::{Layer, MAX_LAYERS, stored_or_first};
use crate::{
    Activation, DenseBesideSpec, ExpertGroups, FeedForwardSpec, MlpSpec, NormSpec, ProjectionSpec,
    Result, RoutedSpec, RouterSpec, SharedExpertSpec, SigmoidSpec, Weighting,
    family::{
        Beside, DenseLayers, ExpertLayout, Experts, Fusion, Gate, PROJECTIONS, SharedExpert,
        SharedWidth, Sigmoid, Switch,
    },
    spec::{BankSlice, Outputs},
};

const MAX_MLP_WIDTH: usize = 1 << 20;
const MAX_EXPERTS: usize = 1 << 10;

/// What all experts of a layer have in common.
#[derive(Clone, Copy)]
struct Bank {
    count: usize,
    width: usize,
    has_bias: bool,
    activation: Activation,
}

impl Layer<'_> {
    pub(super) fn feed_forward(&self) -> Result<FeedForwardSpec> {
        match &self.model.family.experts {
            Some(experts) if self.is_routed(experts)? => {
                self.routed(experts).map(FeedForwardSpec::Routed)
            }
            _ => self.mlp().map(FeedForwardSpec::Dense),
        }
    }

    fn mlp(&self) -> Result<MlpSpec> {
        let factor = self.mlp_factor()?;
        let width =
            self.model.config.required_size("intermediate_size", MAX_MLP_WIDTH / factor)? * factor;
        let has_bias = self.model.is_on(self.model.family.mlp_bias)?;
        let [mut gate, mut up, down] =
            self.projections(&self.name("mlp"), PROJECTIONS, width, has_bias);
        if let Some(module) = self.model.family.fused.gate_up {
            let shape = [2 * width, self.hidden_size];
            [gate, up] =
                self.projection(module, shape, self.model.family.mlp_bias)?.split([width; 2]);
        }
        Ok(MlpSpec::new([gate, up, down], self.activation()?))
    }

    pub(super) fn activation(&self) -> Result<Activation> {
        let config = &self.model.config;
        match self.model.family.activation {
            Gate::Clamped { alpha, limit } => {
                Ok(Activation::Clamped { alpha, limit: config.required_positive(limit)? })
            }
            Gate::Named(key) => match config.text(key)? {
                Some("silu" | "swish") => Ok(Activation::Silu),
                Some("gelu_pytorch_tanh" | "gelu_new" | "gelu_fast") => Ok(Activation::GeluTanh),
                _ => Err(config.unsupported(key, "activations: silu, gelu_pytorch_tanh")),
            },
        }
    }

    fn is_routed(&self, experts: &Experts) -> Result<bool> {
        let (config, index) = (&self.model.config, self.index);
        let is_dense = match experts.dense_layers {
            DenseLayers::None => false,
            DenseLayers::Listed(every, listed) => {
                config.indices(listed)?.unwrap_or_default().contains(&index)
                    | !(index + 1).is_multiple_of(config.size(every, MAX_LAYERS)?.unwrap_or(1))
            }
            DenseLayers::First(key) => index < config.whole(key, 0, MAX_LAYERS)?.unwrap_or(0),
            DenseLayers::Typed(key) => match config
                .texts(key)?
                .map(|types| types.get(index).copied())
            {
                None => index == 0,
                Some(Some(kind @ ("dense" | "sparse"))) => kind == "dense",
                Some(_) => return Err(config.invalid(key, "`dense` or `sparse` for each layer")),
            },
        };
        Ok(self.model.is_on(experts.enabled)? && !is_dense)
    }

    fn routed(&self, experts: &Experts) -> Result<RoutedSpec> {
        let config = &self.model.config;
        let [count, usual_count] = experts.count;
        let count = if config.get(count).is_some() { count } else { usual_count };
        let bank = Bank {
            count: config.required_size(count, MAX_EXPERTS)?,
            width: config.required_size(experts.width, MAX_MLP_WIDTH)?,
            has_bias: self.model.is_on(experts.bias)?,
            activation: self.activation()?,
        };
        let layout = stored_or_first(experts.layouts, |layout| {
            let first = self.expert(layout, bank, 0);
            first.projections().iter().any(|part| (self.is_stored)(part.weight.stored_name()))
        });
        Ok(RoutedSpec {
            router: self.router(experts, bank.count)?,
            experts: (0..bank.count).map(|expert| self.expert(layout, bank, expert)).collect(),
            beside: experts.beside.as_ref().map(|norms| self.beside(norms)).transpose()?,
            shared: experts.shared.as_ref().map_or(Ok(None), |shared| self.shared(shared, bank))?,
            first_expert: 0,
        })
    }

    fn router(&self, experts: &Experts, count: usize) -> Result<RouterSpec> {
        let Self { model, hidden_size, .. } = *self;
        let module = stored_or_first(experts.routers, |module| {
            (self.is_stored)(&format!("{}.weight", self.name(module)))
        });
        let epsilon = model.epsilon()?;
        let norm = experts.router_norm.map(|it| NormSpec::new(self.name(it), hidden_size, epsilon));
        let selected = model.config.required_size(experts.selected, count)?;
        let renormalized = model.is_on(experts.renormalized)?;
        Ok(RouterSpec {
            projection: self.projection(module, [count, hidden_size], experts.bias)?,
            logit_scale: if norm.is_some() { (hidden_size as f32).sqrt().recip() } else { 1.0 },
            norm,
            selected,
            weighting: if renormalized { Weighting::AmongSelected } else { Weighting::AmongAll },
            sigmoid: experts
                .sigmoid
                .as_ref()
                .map(|it| self.sigmoid(it, count, selected))
                .transpose()?,
            weight_scale: model.factor(experts.weight_scale, 1.0)?,
            expert_scales: experts.expert_scales.map(|tensor| self.vector(tensor, count)),
        })
    }

    fn sigmoid(&self, sigmoid: &Sigmoid, experts: usize, selected: usize) -> Result<SigmoidSpec> {
        let (config, mut groups) = (&self.model.config, ExpertGroups::ONE);
        if let Some([count, kept]) = sigmoid.groups {
            groups.count = config.size(count, experts)?.unwrap_or(1);
            groups.kept = config.size(kept, groups.count)?.unwrap_or(groups.count);
            if !groups.suit(experts, selected) {
                let expected = format!(
                    "a divisor of {experts} that leaves {selected} experts in `{kept}` groups of two or more"
                );
                return Err(config.invalid(count, expected));
            }
        }
        let biases = stored_or_first(sigmoid.biases, |tensor| (self.is_stored)(&self.name(tensor)));
        Ok(SigmoidSpec { biases: self.vector(biases, experts), groups })
    }

    fn beside(&self, norms: &Beside) -> Result<DenseBesideSpec> {
        Ok(DenseBesideSpec {
            mlp: self.mlp()?,
            mlp_output_norm: self.norm(norms.mlp_output)?,
            experts_norm: self.norm(norms.experts)?,
            experts_output_norm: self.norm(norms.experts_output)?,
        })
    }

    fn shared(&self, shared: &SharedExpert, bank: Bank) -> Result<Option<SharedExpertSpec>> {
        let config = &self.model.config;
        let width = match shared.width {
            SharedWidth::Features(key) => config.required_size(key, MAX_MLP_WIDTH)?,
            SharedWidth::Experts(key) => match config.whole(key, 0, MAX_MLP_WIDTH / bank.width)? {
                None | Some(0) => return Ok(None),
                Some(count) => count * bank.width,
            },
        };
        let projections =
            self.projections(&self.name(shared.module), PROJECTIONS, width, bank.has_bias);
        let gate = |module| self.projection(module, [1, self.hidden_size], Switch::Off);
        Ok(Some(SharedExpertSpec {
            mlp: MlpSpec::new(projections, bank.activation),
            gate: shared.gate.map(gate).transpose()?,
        }))
    }

    fn expert(&self, layout: ExpertLayout, bank: Bank, expert: usize) -> MlpSpec {
        let (hidden_size, width) = (self.hidden_size, bank.width);
        let slice =
            |outputs, transposed| BankSlice { experts: bank.count, expert, outputs, transposed };
        let projections = match layout {
            ExpertLayout::Separate(module, names) => {
                let module = format!("{}.{expert}", self.name(module));
                self.projections(&module, names, width, bank.has_bias)
            }
            ExpertLayout::Stacked(module) => self
                .projections(&self.name(module), PROJECTIONS, width, bank.has_bias)
                .map(|whole| whole.of_stack(expert, bank.count)),
            ExpertLayout::Fused(module, [gate_up, down], fusion) => {
                let transposed = fusion == Fusion::InterleavedColumns;
                let part = |tensor, shape, outputs| {
                    let weight = format!("{}.{tensor}", self.name(module));
                    ProjectionSpec::new(weight, shape, bank.has_bias)
                        .sliced(slice(outputs, transposed))
                };
                let (first_up, step) = if transposed { (1, 2) } else { (width, 1) };
                let fused = |first| Outputs { stored: 2 * width, first, step };
                [
                    part(gate_up, [width, hidden_size], fused(0)),
                    part(gate_up, [width, hidden_size], fused(first_up)),
                    part(down, [hidden_size, width], Outputs::all(hidden_size)),
                ]
            }
        };
        MlpSpec::new(projections, bank.activation)
    }

    /// Gate, up and down, as modules under `parent`.
    fn projections(
        &self,
        parent: &str,
        [gate, up, down]: [&str; 3],
        width: usize,
        has_bias: bool,
    ) -> [ProjectionSpec; 3] {
        let (widening, narrowing) = ([width, self.hidden_size], [self.hidden_size, width]);
        [(gate, widening), (up, widening), (down, narrowing)].map(|(module, shape)| {
            ProjectionSpec::new(format!("{parent}.{module}.weight"), shape, has_bias)
        })
    }
}
