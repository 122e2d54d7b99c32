//! Lists a decoder's tensors.

use std::collections::HashSet;

use super::{
    ChainEntry, ChainSpec, DecoderSpec, DraftingSpec, LayerSpec, MatrixSpec, MlpSpec, NormSpec,
    ProjectionSpec, VectorSpec, without_index,
};

/// What a matrix is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Embedding,
    /// Part of attention or of a dense MLP.
    Projection,
    /// It has a few outputs, which decide what a token takes: a router, or a gate.
    Router,
    Expert,
    /// It makes keys and values of a latent, and is used dense.
    Expansion,
    Head,
}

impl Role {
    /// Whether such matrices are the bulk of a model, which is worth quantizing.
    pub(crate) fn is_bulk(self) -> bool {
        matches!(self, Self::Projection | Self::Expert)
    }

    /// Whether every tool quantizes such matrices.
    pub(crate) fn is_quantized_by_tools(self) -> bool {
        self.is_bulk() || self == Self::Expansion
    }
}

impl DecoderSpec {
    /// Whether the embedding also serves as the head.
    pub fn has_tied_head(&self) -> bool {
        self.head == self.embedding
    }

    /// Its embedding, unless it is a drafter that takes its target's.
    pub fn own_embedding(&self) -> Option<&MatrixSpec> {
        self.drafting().is_none_or(|it| !it.borrows_embedding).then_some(&self.embedding)
    }

    /// Its head, unless that is its target's or its own embedding.
    pub fn own_head(&self) -> Option<&MatrixSpec> {
        let is_borrowed = self.drafting().is_some_and(|it| it.borrows_head);
        (!is_borrowed && self.own_embedding() != Some(&self.head)).then_some(&self.head)
    }

    /// Every matrix in the order of use. One that serves twice, such as a tied head, appears once.
    pub fn matrices(&self) -> impl Iterator<Item = &MatrixSpec> {
        self.matrices_with_roles().map(|(matrix, _)| matrix)
    }

    /// Every norm.
    pub fn norms(&self) -> impl Iterator<Item = &NormSpec> {
        let first = self.embedding_norm.iter().chain(self.layer_inputs.iter().map(|it| &it.norm));
        let first = first.chain(self.drafting.iter().flat_map(DraftingSpec::norms));
        first.chain(self.layers.iter().flat_map(LayerSpec::norms)).chain([&self.final_norm])
    }

    /// Every vector: biases, sinks, scales and the weights of norms.
    pub fn vectors(&self) -> impl Iterator<Item = &VectorSpec> {
        let biases = self.projections().filter_map(|projection| projection.bias.as_ref());
        let biases = biases.chain(self.layers.iter().filter_map(LayerSpec::router_biases));
        let sinks = self.layers.iter().filter_map(|layer| layer.attention()?.sinks.as_ref());
        let deltas = self.layers.iter().filter_map(LayerSpec::delta);
        let deltas = deltas.flat_map(|it| [&it.convolution, &it.log_rates, &it.step_biases]);
        let scales = self.layers.iter().flat_map(LayerSpec::scales);
        biases
            .chain(sinks)
            .chain(deltas)
            .chain(scales)
            .chain(self.drafting.iter().flat_map(DraftingSpec::convolutions).map(|it| &it.base))
            .chain(self.norms().flat_map(|norm| &norm.weight))
    }

    /// The elements of all matrices and vectors. A tied head counts once.
    pub fn parameter_count(&self) -> u64 {
        let vectors = self.vectors().map(|vector| vector.len as u64);
        self.matrices().map(MatrixSpec::elements).chain(vectors).sum()
    }

    /// The parameters that one token uses: all but those of the experts that it does not select.
    pub fn active_parameter_count(&self) -> u64 {
        let routed = self.layers.iter().filter_map(|layer| layer.feed_forward.routed());
        let idle = routed.flat_map(|routed| routed.experts.iter().skip(routed.router.selected));
        let elements = |ProjectionSpec { weight, bias, .. }: &ProjectionSpec| {
            weight.elements() + bias.as_ref().map_or(0, |bias| bias.len as u64)
        };
        self.parameter_count() - idle.flat_map(MlpSpec::distinct).map(elements).sum::<u64>()
    }

    /// The tensors that hold its matrices and vectors.
    pub(crate) fn stored_names(&self) -> HashSet<&str> {
        let matrices = self.matrices().map(|matrix| &matrix.name);
        let names = matrices.chain(self.vectors().map(|vector| &vector.name));
        names.map(|name| without_index(name)).collect()
    }

    pub(crate) fn matrices_with_roles(&self) -> impl Iterator<Item = (&MatrixSpec, Role)> {
        let inputs = self.layer_inputs.iter().flat_map(|inputs| {
            [(&inputs.table, Role::Embedding), (&inputs.projection.weight, Role::Projection)]
        });
        (self.own_embedding().map(|it| (it, Role::Embedding)).into_iter())
            .chain(inputs)
            .chain(self.drafting.iter().flat_map(DraftingSpec::matrices_with_roles))
            .chain(self.layers.iter().flat_map(LayerSpec::matrices_with_roles))
            .chain(self.own_head().map(|it| (it, Role::Head)))
    }

    fn projections(&self) -> impl Iterator<Item = &ProjectionSpec> {
        let inputs = self.layer_inputs.iter().map(|inputs| &inputs.projection);
        inputs.chain(self.layers.iter().flat_map(LayerSpec::projections))
    }
}

impl LayerSpec {
    /// The layer's projections, in the order of use. Of those that share a weight, the first stands for all.
    pub fn projections(&self) -> impl Iterator<Item = &ProjectionSpec> {
        self.projections_with_roles().map(|(projection, _)| projection)
    }

    /// The layer's norms, in the order of use.
    pub fn norms(&self) -> impl Iterator<Item = &NormSpec> {
        let routed = self.feed_forward.routed();
        let beside = routed.and_then(|routed| routed.beside.as_ref());
        [
            self.attention_norm.as_ref(),
            self.attention().and_then(|it| it.query_norm.as_ref()),
            self.attention().and_then(|it| it.key_norm.as_ref().filter(|_| it.shares.is_none())),
            self.latent().and_then(|it| it.query_expansion.as_ref()).map(|(norm, _)| norm),
            self.latent().map(|latent| &latent.latent_norm),
            self.delta().map(|delta| &delta.norm),
            self.attention_output_norm.as_ref(),
            self.feed_forward_norm.as_ref(),
            beside.map(|beside| &beside.mlp_output_norm),
            routed.and_then(|routed| routed.router.norm.as_ref()),
            beside.map(|beside| &beside.experts_norm),
            beside.map(|beside| &beside.experts_output_norm),
            self.feed_forward_output_norm.as_ref(),
            self.input_branch.as_ref().map(|branch| &branch.output_norm),
        ]
        .into_iter()
        .flatten()
    }

    /// The stored factors on the experts' weights and on the residual stream.
    pub(crate) fn scales(&self) -> impl Iterator<Item = &VectorSpec> {
        let router = self.feed_forward.routed().map(|routed| &routed.router);
        router.into_iter().flat_map(|router| &router.expert_scales).chain(&self.residual_scale)
    }

    pub(crate) fn router_biases(&self) -> Option<&VectorSpec> {
        Some(&self.feed_forward.routed()?.router.sigmoid.as_ref()?.biases)
    }

    fn matrices_with_roles(&self) -> impl Iterator<Item = (&MatrixSpec, Role)> {
        let expansion = self.latent().into_iter().flat_map(|latent| latent.expansion.matrices());
        (self.projections_with_roles().map(|(projection, role)| (&projection.weight, role)))
            .chain(expansion.map(|matrix| (matrix, Role::Expansion)))
    }

    fn projections_with_roles(&self) -> impl Iterator<Item = (&ProjectionSpec, Role)> {
        let routed = self.feed_forward.routed();
        let is_gate = |projection| {
            self.delta().is_some_and(|it| [&it.strength, &it.step].contains(&projection))
        };
        let role = |projection| if is_gate(projection) { Role::Router } else { Role::Projection };
        let queries = self.latent().and_then(|it| it.query_expansion.as_ref()).map(|(_, it)| it);
        let mixer = self.mixer.inputs().into_iter().chain(queries).chain([self.mixer.output()]);
        let last = self.input_branch.iter().flat_map(|branch| [&branch.gate, &branch.output]);
        let dense = self.feed_forward.dense().into_iter().flat_map(MlpSpec::projections);
        let mut own: Vec<(&ProjectionSpec, _)> = Vec::new();
        for projection in mixer.chain(dense).chain(last) {
            if own.iter().all(|(earlier, _)| earlier.weight != projection.weight) {
                own.push((projection, role(projection)));
            }
        }
        let gates = routed.into_iter().flat_map(|routed| {
            routed.shared.iter().flat_map(|shared| &shared.gate).chain([&routed.router.projection])
        });
        let experts = routed.into_iter().flat_map(|routed| &routed.experts);
        (own.into_iter().chain(gates.map(|gate| (gate, Role::Router))))
            .chain(experts.flat_map(MlpSpec::distinct).map(|expert| (expert, Role::Expert)))
    }
}

impl DraftingSpec {
    fn norms(&self) -> impl Iterator<Item = &NormSpec> {
        self.tap_norms.iter().chain(&self.feature_norm)
    }

    fn matrices_with_roles(&self) -> Vec<(&MatrixSpec, Role)> {
        let (mut large, mut small, mut tables) =
            (Vec::from_iter(&self.fusion), Vec::new(), Vec::new());
        if let Some(ChainSpec { entry, feedback, clusters, .. }) = self.chain() {
            large.extend(if let ChainEntry::Projected(entry) = entry { Some(entry) } else { None });
            large.extend(feedback);
            small.extend(clusters.iter().map(|clusters| &clusters.scores));
        }
        small.extend(self.convolutions().map(|convolution| &convolution.change));
        if let Some(selector) = self.block().and_then(|block| block.selector.as_ref()) {
            small.push(&selector.context);
            tables.extend([&selector.previous, &selector.next]);
        }
        (large.into_iter().map(|it| (&it.weight, Role::Projection)))
            .chain(small.into_iter().map(|it| (&it.weight, Role::Router)))
            .chain(tables.into_iter().map(|table| (table, Role::Embedding)))
            .collect()
    }
}
