//! What a built-in family says of itself.

use serde_json::Value;

use super::{
    delta::Delta,
    experts::Experts,
    switch::{Factor, Switch},
};

/// Maps a family's settings and tensor names to a `DecoderSpec`. Names are relative to a layer.
pub(super) struct Blueprint {
    pub(super) model_type: &'static str,
    /// The `model_type` of a checkpoint that nests this decoder in its `text_config`.
    pub(super) multimodal_type: Option<&'static str>,
    /// What transformers assumes for the settings that a config leaves out.
    pub(super) defaults: fn() -> Value,
    /// Settings of the family that must be off, each with the reason.
    pub(super) refused: &'static [(&'static str, &'static str)],
    /// Settings that, if they are there, must have this value.
    pub(super) fixed: &'static [(&'static str, &'static str)],
    pub(super) activation: Gate,
    pub(super) query_key_value_bias: Switch,
    pub(super) output_bias: Switch,
    pub(super) mlp_bias: Switch,
    pub(super) fused: Fused,
    pub(super) norms: Norms,
    pub(super) scales: Scales,
    /// Whether layers may have a sliding window, and which do when `layer_types` is absent.
    pub(super) sliding: Option<(Switch, SlidingLayers)>,
    /// How layers without a window differ from the others.
    pub(super) full_layers: Option<FullLayers>,
    pub(super) sharing: Option<Sharing>,
    pub(super) rotation: Rotation,
    /// The tensor of attention sinks.
    pub(super) sinks: Option<&'static str>,
    pub(super) attention_gate: Option<AttentionGate>,
    /// Whether attention keeps latents.
    pub(super) is_latent: bool,
    /// What takes the place of attention in some layers.
    pub(super) delta: Option<Delta>,
    /// The setting of the width of each layer's own input, which may be 0.
    pub(super) layer_inputs: Option<&'static str>,
    pub(super) logit_softcap: Option<Softcap>,
    pub(super) experts: Option<Experts>,
    pub(super) tower: Option<&'static Tower>,
    pub(super) draft_head: Option<DraftHead>,
}

/// The modules of a head for multi-token prediction, whose layer is like the last one with attention.
#[derive(Clone, Copy)]
pub(super) struct DraftHead {
    /// Its own module, which holds `layers.0`. Without one it is the layer after the decoder's last.
    pub(super) module: Option<&'static str>,
    pub(super) embedding_norm: &'static str,
    pub(super) feature_norm: &'static str,
    pub(super) entry: &'static str,
    pub(super) final_norm: &'static str,
}

/// Where the activation comes from.
#[derive(Clone, Copy)]
pub(super) enum Gate {
    /// The setting that names it.
    Named(&'static str),
    /// `Activation::Clamped`, with the setting of its limit.
    Clamped { alpha: f32, limit: &'static str },
}

/// The modules that take the place of several projections, with all rows of each in turn.
pub(super) struct Fused {
    pub(super) query_key_value: Option<&'static str>,
    pub(super) gate_up: Option<&'static str>,
}

/// Where the gates on attention's output come from.
#[derive(Clone, Copy)]
pub(super) enum AttentionGate {
    /// They follow each query head's rows. The setting must not be off.
    AmongQueries(&'static str),
    Module(&'static str),
}

/// What a family's RoPE has beyond the usual settings.
pub(super) struct Rotation {
    /// The setting that gives sliding layers their own, unscaled RoPE.
    pub(super) local_theta: Option<&'static str>,
    pub(super) unrotated: Option<Unrotated>,
    pub(super) interleaved: Switch,
    /// The setting of how many elements turn, for a config without `partial_rotary_factor`.
    pub(super) size: Option<&'static str>,
    /// Among RoPE's own settings, that of the pairs of each axis, with its default.
    pub(super) sections: Option<(&'static str, [usize; 3])>,
    /// Among them, that of the rate at which queries grow.
    pub(super) query_growth: Option<&'static str>,
}

/// Some of the layers.
#[derive(Clone, Copy)]
pub(super) enum Every {
    /// Every nth, with n in this setting.
    Nth(&'static str),
    /// The last, and each that lies a multiple of this many before it.
    FromLast(usize),
}

/// The settings that say which layers have no RoPE.
pub(super) struct Unrotated {
    /// A list with a zero for each.
    pub(super) zeros: &'static str,
    /// Those that have none without that.
    pub(super) every: Every,
}

/// The module names of a layer's norms.
pub(super) struct Norms {
    pub(super) attention: Option<&'static str>,
    pub(super) attention_output: Option<&'static str>,
    pub(super) feed_forward: Option<&'static str>,
    pub(super) feed_forward_output: Option<&'static str>,
    /// The setting of the two output norms' epsilon.
    pub(super) output_epsilon: &'static str,
    pub(super) heads: HeadNorms,
    /// Whether the embedding has a norm, which has no weights.
    pub(super) embedding: bool,
    /// Whether value heads have a norm, which has no weights.
    pub(super) value: bool,
    /// Added to every stored weight.
    pub(super) offset: f32,
    /// Whether the final norm's weights go without that.
    pub(super) plain_final: bool,
}

/// The norms of queries and keys.
#[derive(Clone, Copy)]
pub(super) enum HeadNorms {
    EachHead(Switch),
    AllHeads,
    /// Each head has one, with no weights.
    Weightless,
}

/// The factors on a decoder's activations.
pub(super) struct Scales {
    pub(super) embedding: Factor,
    pub(super) scores: Factor,
    pub(super) branches: Factor,
    pub(super) logits: Factor,
    /// The tensor that multiplies the residual stream at a layer's end.
    pub(super) residual: Option<&'static str>,
}

#[derive(Clone, Copy)]
pub(super) enum SlidingLayers {
    All,
    /// The layers from the index in this setting on.
    From(&'static str),
    Except(Every),
    /// Those without RoPE.
    Unrotated,
}

/// The settings of layers without a window, of which the last layer is always one.
/// `per_layer_config` takes the place of the two sizes.
pub(super) struct FullLayers {
    pub(super) head_size: &'static str,
    /// Counts only where `keys_are_values` is on.
    pub(super) kv_heads: &'static str,
    /// Whether the key projection also gives the values.
    pub(super) keys_are_values: Switch,
    pub(super) two_way_spans: bool,
}

/// The last layers may have no keys and values. Each then reads those of the last layer of its kind
/// that has.
pub(super) struct Sharing {
    /// The setting of how many layers share.
    pub(super) layers: &'static str,
    /// Whether their MLPs are twice as wide.
    pub(super) double_mlp: Switch,
}

/// The setting that caps the logits.
#[derive(Clone, Copy)]
pub(super) enum Softcap {
    Always(&'static str),
    /// The multimodal class of transformers leaves its decoder's cap out.
    TextOnly(&'static str),
}

/// Maps a multimodal checkpoint's `vision_config` and tensor names to a `VisionSpec`.
#[allow(clippy::large_enum_variant, reason = "each is a constant")]
pub(super) enum Tower {
    Gated(GatedTower),
    Plain(PlainTower),
}

/// A tower whose layers are like a decoder's, and whose blocks are averaged.
pub(super) struct GatedTower {
    /// Describes its layers. The defaults also cover the token ids and the budget.
    pub(super) family: Blueprint,
    /// Its module, and the weight that leads from it to the decoder.
    pub(super) module: &'static str,
    pub(super) projection: &'static str,
    /// These names are relative to `module`.
    pub(super) patch_projection: &'static str,
    pub(super) positions: &'static str,
    pub(super) layers: &'static str,
    pub(super) standardization: [&'static str; 2],
    /// What the name of a layer's matrix ends in, in the place of `.weight`.
    pub(super) weight_suffix: &'static str,
}

/// A tower of plain layers, with an MLP for its blocks.
pub(super) struct PlainTower {
    /// They also cover the token ids and the processor.
    pub(super) defaults: fn() -> Value,
    /// Its module, under each name that tools give it. The published one comes first.
    pub(super) modules: &'static [&'static str],
    /// These modules are relative to that.
    pub(super) patch_projection: &'static str,
    pub(super) positions: &'static str,
    pub(super) layers: &'static str,
    /// The norm, up and down.
    pub(super) merger: [&'static str; 3],
    /// Relative to a layer: the norm, the fused input and the output.
    pub(super) attention: [&'static str; 3],
    pub(super) mlp: [&'static str; 3],
}
