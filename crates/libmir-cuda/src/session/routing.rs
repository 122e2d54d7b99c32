use mircuda::{DeviceBuffer, Stream};
use mircuda_ops::{
    BranchOutput, ExpertChoice, ExpertMlpOperands, Experts, ExpertsSpec, NormedOutput,
    RouterOperands,
};

use super::activations::Activations;
use crate::model::{Entrance, Layer, Merge, Routed, Weights};
use crate::{CudaBackend, Result};

/// What the routed layers of a step share, and each one's choice of experts.
#[derive(Debug)]
pub(super) struct Dispatcher {
    experts: Experts,
    logits: DeviceBuffer<f32>,
    weights: DeviceBuffer<f32>,
    /// One for each layer. A dense layer's is empty.
    selected: Vec<DeviceBuffer<u32>>,
}

fn largest(weights: &Weights, size: fn(&Routed) -> usize) -> usize {
    weights.layers.iter().filter_map(Layer::routed).map(size).max().unwrap_or(0)
}

fn selections(layer: &Layer) -> usize {
    layer.routed().map_or(0, |routed| routed.settings.selections)
}

impl Dispatcher {
    /// The capacity for steps of `rows`, unless the model has no experts.
    pub fn spec(weights: &Weights, rows: usize) -> Result<Option<ExpertsSpec>> {
        let experts = largest(weights, |routed| routed.down.layout().matrices());
        let width = largest(weights, |routed| routed.down.layout().input_features())
            .max(weights.spec.hidden_size);
        let selections = largest(weights, |routed| routed.settings.selections);
        Ok((experts > 0).then(|| ExpertsSpec::new(rows, selections, experts, width)).transpose()?)
    }

    pub fn new(
        backend: &CudaBackend,
        weights: &Weights,
        rows: usize,
        spec: ExpertsSpec,
        is_deterministic: bool,
    ) -> Result<Self> {
        let (compiler, pool, stream) = (backend.compiler(), backend.pool(), backend.stream());
        let selected =
            weights.layers.iter().map(|layer| pool.allocate(stream, rows * selections(layer)));
        Ok(Self {
            experts: Experts::prepare(compiler, pool, stream, spec)?
                .with_deterministic(is_deterministic),
            logits: pool.allocate(
                stream,
                rows * largest(weights, |routed| routed.router.output_features),
            )?,
            weights: pool
                .allocate(stream, rows * largest(weights, |routed| routed.settings.selections))?,
            selected: selected.collect::<Result<_, _>>()?,
        })
    }

    /// The views of a step's choice of experts, and of their weights.
    fn choices(
        &self,
        layer: usize,
        routed: &Routed,
        rows: usize,
    ) -> Result<(DeviceBuffer<u32>, DeviceBuffer<f32>)> {
        let assignments = rows * routed.settings.selections;
        Ok((self.selected[layer].view(..assignments)?, self.weights.view(..assignments)?))
    }

    fn logits(&self, routed: &Routed, rows: usize) -> Result<DeviceBuffer<f32>> {
        Ok(self.logits.view(..rows * routed.router.output_features)?)
    }

    /// Enqueues the router's product.
    pub fn score(
        &mut self,
        stream: &Stream,
        activations: &mut Activations,
        routed: &Routed,
        rows: usize,
    ) -> Result<()> {
        let router_norm = routed.router_norm.as_ref().unwrap_or(&routed.input_norm);
        let entrance = Entrance { norm: router_norm, projection: &routed.router };
        activations.project(stream, entrance, rows, &mut self.logits(routed, rows)?)
    }

    /// Enqueues the best experts of layer number `layer`, and adds them to the residual stream. `next` belongs to the
    /// next layer.
    pub fn run(
        &mut self,
        stream: &Stream,
        activations: &mut Activations,
        layer: usize,
        routed: &Routed,
        rows: usize,
        next: Option<Entrance>,
    ) -> Result<()> {
        let (mut selected, mut weights) = self.choices(layer, routed, rows)?;
        let is_direct = matches!(routed.merge, Merge::Directly);
        let (input, norm) = activations.input(&routed.input_norm, rows)?;
        let mut output =
            if is_direct { activations.residual(rows)? } else { activations.unnormed(rows)? };
        let mut ahead = activations.norm_ahead(next.filter(|_| is_direct), rows)?;
        let router = RouterOperands {
            logits: &self.logits(routed, rows)?,
            settings: &routed.settings,
            selected: &mut selected,
            weights: &mut weights,
        };
        // An MLP beside the experts has run since the router.
        let choice = match routed.merge {
            Merge::Beside { .. } => ExpertChoice::FromEarlierLogits(router),
            _ => ExpertChoice::FromLogits(router),
        };
        let mut operands = ExpertMlpOperands {
            input: &input,
            norm,
            choice,
            gate_up: &routed.gate_up,
            activation: routed.activation,
            down: &routed.down,
            epilogue: routed.epilogue,
            output: &mut output,
            normed: ahead.as_mut().map(|(norm, values)| NormedOutput { norm, values }),
        };
        self.experts.mlp(stream, &mut operands)?;

        let beside;
        let (branch, norm) = match &routed.merge {
            Merge::Directly => return Ok(()),
            Merge::Normed(norm) => (BranchOutput::Single(&output), norm),
            Merge::Beside { mlp_norm, experts_norm, norm, .. } => {
                beside = activations.beside(rows)?;
                (BranchOutput::NormedSum([(&beside, mlp_norm), (&output, experts_norm)]), norm)
            }
        };
        activations.join(stream, branch, norm, rows, next)
    }

    /// Waits for the experts that the first `rows(layer)` rows chose, in each routed layer.
    pub fn read(
        &self,
        stream: &Stream,
        weights: &Weights,
        rows: impl Fn(usize) -> usize,
    ) -> Result<Vec<Vec<u32>>> {
        let layers =
            weights.layers.iter().enumerate().filter(|(_, layer)| layer.routed().is_some());
        let read = |(index, layer)| {
            let selected: &DeviceBuffer<u32> = &self.selected[index];
            Ok(stream.read(&selected.view(..rows(index) * selections(layer))?)?)
        };
        layers.map(read).collect()
    }
}
