//! Refuses a description whose parts do not fit together. A back end may then rely on them.

use super::{
    AttentionSpec, DecoderSpec, DeltaShape, DeltaSpec, Expansion, FeedForwardSpec, LatentShape,
    LatentSpec, LayerSpec, MatrixSpec, Mixer, MlpSpec, NormSpec, ProjectionSpec, RoutedSpec,
    RowShare, VectorSpec,
};
use crate::{Error, Result, RopeSpec};

/// So that no product of two sizes overflows.
const MAX_SIZE: usize = 1 << 30;

/// The part that is wrong, and why.
type Checked = std::result::Result<(), String>;

impl DecoderSpec {
    pub(crate) fn check(&self) -> Result<()> {
        let blame = |place: String| move |reason| Error::InvalidSpec { place, reason };
        self.check_ends().map_err(blame("the decoder".into()))?;
        let mut layers = self.layers.iter().enumerate();
        layers.try_for_each(|(index, layer)| {
            self.check_layer(index, layer).map_err(blame(format!("layer {index}")))
        })
    }

    fn check_ends(&self) -> Checked {
        let Self { vocabulary, hidden_size: hidden, .. } = *self;
        require(self.drafting.is_none(), "a drafter runs only beside its target")?;
        require(self.part.is_none(), "a rank's part is made from a whole checkpoint")?;
        sizes(
            "the vocabulary, hidden size, context and layers",
            [vocabulary, hidden, self.max_context, self.layers.len()],
        )?;
        matrix(&self.embedding, [vocabulary, hidden])?;
        matrix(&self.head, [vocabulary, hidden])?;
        norms([self.embedding_norm.as_ref(), Some(&self.final_norm)], hidden)?;
        factors([self.embedding_scale, self.logit_scale, self.logit_softcap.unwrap_or(1.0)])?;
        let Some(inputs) = &self.layer_inputs else { return Ok(()) };
        let width = inputs.norm.size.saturating_mul(self.layers.len());
        matrix(&inputs.table, [inputs.table.rows.max(vocabulary), width])?;
        projection(&inputs.projection, [width, hidden])?;
        norms([Some(&inputs.norm)], inputs.norm.size)?;
        require((inputs.span_token as usize) < vocabulary, "`span_token` must be a token")
    }

    fn check_layer(&self, index: usize, layer: &LayerSpec) -> Checked {
        let hidden = self.hidden_size;
        let [before, after] = [&layer.attention_norm, &layer.attention_output_norm];
        norms(
            [before, after, &layer.feed_forward_norm, &layer.feed_forward_output_norm]
                .map(Option::as_ref),
            hidden,
        )?;
        vectors(&layer.residual_scale, 1)?;
        factors([layer.branch_scale])?;
        match &layer.mixer {
            Mixer::Attention(spec) => attention(spec, hidden, &self.layers[..index]),
            Mixer::Latent(spec) => latent(spec, hidden),
            Mixer::Delta(spec) => delta(spec, hidden),
        }?;
        match &layer.feed_forward {
            FeedForwardSpec::Dense(spec) => mlp(spec, hidden),
            FeedForwardSpec::Routed(spec) => routed(spec, hidden),
        }?;
        match (&layer.input_branch, &self.layer_inputs) {
            (Some(branch), Some(inputs)) => {
                projection(&branch.gate, [inputs.norm.size, hidden])?;
                projection(&branch.output, [hidden, inputs.norm.size])?;
                norms([Some(&branch.output_norm)], hidden)
            }
            (None, None) => Ok(()),
            _ => Err("an `input_branch` and `layer_inputs` need each other".into()),
        }
    }
}

fn attention(spec: &AttentionSpec, hidden: usize, earlier: &[LayerSpec]) -> Checked {
    let AttentionSpec { query_heads, kv_heads, head_size, window, .. } = *spec;
    sizes(
        "the heads, their size and the window",
        [query_heads, kv_heads, head_size, window.unwrap_or(1)],
    )?;
    require(query_heads.is_multiple_of(kv_heads), "`kv_heads` must divide `query_heads`")?;
    let (queries, keys) = (query_heads * head_size, kv_heads * head_size);
    [&spec.query]
        .into_iter()
        .chain(&spec.gate)
        .try_for_each(|it| projection(it, [queries, hidden]))?;
    [&spec.key, &spec.value].into_iter().try_for_each(|it| projection(it, [keys, hidden]))?;
    projection(&spec.output, [hidden, queries])?;
    for (norm, all) in [(&spec.query_norm, queries), (&spec.key_norm, keys)] {
        let is_whole = norm.as_ref().is_some_and(|norm| norm.size == all);
        norms([norm.as_ref()], if is_whole { all } else { head_size })?;
    }
    vectors(&spec.sinks, query_heads)?;
    factors([spec.scale])?;
    rope(&spec.rope, head_size)?;
    let can_lend = |layer: &LayerSpec| {
        let sizes = |it: &AttentionSpec| (it.kv_heads, it.head_size, it.window);
        layer.attention().is_some_and(|it| it.shares.is_none() && sizes(it) == sizes(spec))
    };
    let is_lent = spec.shares.is_none_or(|lender| earlier.get(lender).is_some_and(can_lend));
    require(is_lent, "`shares` must name an earlier layer with the same KV heads and window")
}

fn latent(spec: &LatentSpec, hidden: usize) -> Checked {
    let LatentShape { heads, latent_size, plain_size, rotary_size, value_size } = spec.shape;
    sizes("the heads and their sizes", [heads, latent_size, plain_size, rotary_size, value_size])?;
    let mut width = heads * spec.shape.key_size();
    if let Some((norm, expansion)) = &spec.query_expansion {
        projection(expansion, [width, norm.size])?;
        norms([Some(norm)], norm.size)?;
        width = norm.size;
    }
    projection(&spec.query, [width, hidden])?;
    projection(&spec.latent, [spec.shape.kept_size(), hidden])?;
    norms([Some(&spec.latent_norm)], latent_size)?;
    projection(&spec.output, [hidden, heads * value_size])?;
    factors([spec.scale])?;
    rope(&spec.rope, rotary_size)?;
    let RopeSpec { rotary_size: turned, sections, query_growth, .. } = spec.rope;
    let is_plain = turned == rotary_size && sections.is_none() && query_growth.is_none();
    require(
        is_plain,
        "a latent's RoPE must turn `rotary_size` elements, with no sections or growth",
    )?;
    match &spec.expansion {
        Expansion::Joined(joined) => {
            matrix(joined, [heads * (plain_size + value_size), latent_size])
        }
        Expansion::ByHead(all) => {
            require(all.len() == heads, "the expansion must have matrices for each head")?;
            all.iter().try_for_each(|[key, value]| {
                matrix(key, [latent_size, plain_size]).and(matrix(value, [value_size, latent_size]))
            })
        }
    }
}

fn delta(spec: &DeltaSpec, hidden: usize) -> Checked {
    let DeltaShape { key_heads, value_heads: heads, key_size, value_size } = spec.shape;
    sizes("the heads and their sizes", [key_heads, heads, key_size, value_size])?;
    require(heads.is_multiple_of(key_heads), "`key_heads` must divide `value_heads`")?;
    let (keys, values) = (spec.shape.key_width(), spec.shape.value_width());
    let inputs = [&spec.query, &spec.key, &spec.value, &spec.gate, &spec.strength, &spec.step];
    let mut inputs = inputs.into_iter().zip([keys, keys, values, values, heads, heads]);
    inputs.try_for_each(|(input, width)| projection(input, [width, hidden]))?;
    projection(&spec.output, [hidden, values])?;
    let taps = spec.taps().clamp(2, DeltaShape::MAX_TAPS);
    vectors([&spec.convolution], spec.shape.channels() * taps)?;
    vectors([&spec.log_rates, &spec.step_biases], heads)?;
    norms([Some(&spec.norm)], value_size)
}

fn mlp(spec: &MlpSpec, hidden: usize) -> Checked {
    let width = spec.down.weight.columns;
    projection(&spec.down, [hidden, width])?;
    projection(&spec.gate, [width, hidden]).and(projection(&spec.up, [width, hidden]))
}

fn routed(spec: &RoutedSpec, hidden: usize) -> Checked {
    let RoutedSpec { router, experts, beside, shared, .. } = spec;
    let count = experts.len();
    require((1..=count).contains(&router.selected), "`selected` must be from 1 to all experts")?;
    experts.iter().try_for_each(|expert| mlp(expert, hidden))?;
    let kind = |expert: &MlpSpec| (expert.down.weight.columns, expert.activation);
    let are_alike = experts.iter().all(|expert| kind(expert) == kind(&experts[0]));
    require(are_alike, "all experts must have one width and one activation")?;
    projection(&router.projection, [count, hidden])?;
    norms([router.norm.as_ref()], hidden)?;
    vectors(router.expert_scales.iter().chain(router.sigmoid.iter().map(|it| &it.biases)), count)?;
    factors([router.logit_scale, router.weight_scale])?;
    let can_group = router.sigmoid.as_ref().is_none_or(|it| it.groups.suit(count, router.selected));
    require(can_group, "groups must divide the experts, and the kept ones must hold the selected")?;
    require(beside.is_none() || shared.is_none(), "`beside` and `shared` exclude each other")?;
    if let Some(it) = beside {
        mlp(&it.mlp, hidden)?;
        norms([&it.mlp_output_norm, &it.experts_norm, &it.experts_output_norm].map(Some), hidden)?;
    }
    shared.iter().try_for_each(|shared| {
        shared.gate.iter().try_for_each(|gate| projection(gate, [1, hidden]))?;
        mlp(&shared.mlp, hidden)
    })
}

fn rope(spec: &RopeSpec, head_size: usize) -> Checked {
    let fits = spec.rotary_size <= head_size && spec.rotary_size.is_multiple_of(2);
    require(fits, "`rotary_size` must be even, and within a head")?;
    sizes(
        "`rotary_size` and any growth's period",
        [spec.rotary_size, spec.query_growth.map_or(1, |it| it.period)],
    )?;
    factors([spec.theta, spec.amplitude()])
}

fn projection(spec: &ProjectionSpec, [outputs, inputs]: [usize; 2]) -> Checked {
    let ProjectionSpec { weight, bias, share, .. } = spec;
    if let Some(RowShare { block, rows }) = share {
        let fits = !rows.is_empty() && rows.end <= *block && weight.rows.is_multiple_of(*block);
        require(fits, &format!("the parts of `{}` must divide its rows", weight.name))?;
    }
    matrix(weight, [weight.rows, weight.columns])?;
    shape(&weight.name, &[spec.output_features(), weight.columns], &[outputs, inputs])?;
    vectors(bias, weight.rows)
}

fn matrix(spec: &MatrixSpec, expected: [usize; 2]) -> Checked {
    shape(&spec.name, &[spec.rows, spec.columns], &expected)?;
    let is_inside = spec.slice.is_none_or(|slice| slice.expert < slice.experts);
    let is_sized = expected.iter().all(|size| (1..=MAX_SIZE).contains(size));
    match is_inside && is_sized {
        true => Ok(()),
        false => Err(format!("`{}` is empty, too large, or outside its stack", spec.name)),
    }
}

fn vectors<'a>(specs: impl IntoIterator<Item = &'a VectorSpec>, len: usize) -> Checked {
    specs.into_iter().try_for_each(|spec| shape(&spec.name, &[spec.len], &[len]))
}

fn norms<'a>(specs: impl IntoIterator<Item = Option<&'a NormSpec>>, size: usize) -> Checked {
    specs.into_iter().flatten().try_for_each(|spec| {
        vectors(&spec.weight, size)?;
        shape("a norm", &[spec.size], &[size])?;
        require(spec.epsilon.is_finite() && spec.epsilon >= 0.0, "an epsilon must be 0 or more")
    })
}

fn shape(name: &str, actual: &[usize], expected: &[usize]) -> Checked {
    match actual == expected {
        true => Ok(()),
        false => Err(format!("`{name}` is {actual:?}, where {expected:?} is needed")),
    }
}

fn sizes<const N: usize>(names: &str, sizes: [usize; N]) -> Checked {
    let are_valid = sizes.iter().all(|size| (1..=MAX_SIZE).contains(size));
    require(are_valid, &format!("{names} must be from 1 to 2^30, but are {sizes:?}"))
}

fn factors<const N: usize>(factors: [f32; N]) -> Checked {
    let are_valid = factors.iter().all(|factor| factor.is_finite() && *factor > 0.0);
    require(are_valid, "scales, caps and RoPE's base must be positive")
}

fn require(holds: bool, rule: &str) -> Checked {
    if holds { Ok(()) } else { Err(rule.into()) }
}
