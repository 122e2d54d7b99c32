//! Model families, each a small file of data on how it differs from Llama.

mod build;
mod delta;
mod experts;
mod gemma3;
mod gemma4;
mod gemma4_unified;
mod gpt_oss;
mod granite;
mod granite_moe;
mod llama;
mod mistral;
mod mistral3;
mod mixtral;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod qwen3_5_moe;
mod qwen3_moe;
mod qwen3_next;
mod select;
mod smollm3;
mod switch;

use serde_json::Value;

pub(crate) use self::{build::PROCESSOR_FILES, select::Architecture};
use self::{
    delta::{Delta, DeltaInputs},
    experts::{Beside, ExpertLayout, Experts, Fusion, PROJECTIONS, SharedExpert},
    switch::Switch,
};

/// Maps a family's settings and tensor names to a `DecoderSpec`. Names are relative to a layer.
struct Family {
    model_type: &'static str,
    /// The `model_type` of a checkpoint that nests this decoder in its `text_config`.
    multimodal_type: Option<&'static str>,
    /// What transformers assumes for the settings that a config leaves out.
    defaults: fn() -> Value,
    /// Settings of the family that must be off, each with the reason.
    refused: &'static [(&'static str, &'static str)],
    activation: Gate,
    query_key_value_bias: Switch,
    output_bias: Switch,
    mlp_bias: Switch,
    fused: Fused,
    norms: Norms,
    scales: Scales,
    /// Whether layers may have a sliding window, and which do when `layer_types` is absent.
    sliding: Option<(Switch, SlidingLayers)>,
    /// How layers without a window differ from the others.
    full_layers: Option<FullLayers>,
    sharing: Option<Sharing>,
    /// The setting that gives sliding layers their own, unscaled RoPE.
    local_theta: Option<&'static str>,
    unrotated: Option<Unrotated>,
    /// The tensor of attention sinks.
    sinks: Option<&'static str>,
    /// If each query head's rows go on with as many of a gate: the setting, which must not be off.
    attention_gate: Option<&'static str>,
    /// What takes the place of attention in some layers.
    delta: Option<Delta>,
    logit_softcap: Option<Softcap>,
    experts: Option<Experts>,
    tower: Option<&'static Tower>,
}

/// Maps a multimodal checkpoint's `vision_config` and tensor names to a `VisionSpec`.
struct Tower {
    /// Describes its layers. The defaults also cover the token ids and the budget.
    family: Family,
    /// Its module, and the weight that leads from it to the decoder.
    module: &'static str,
    projection: &'static str,
    /// These names are relative to `module`.
    patch_projection: &'static str,
    positions: &'static str,
    layers: &'static str,
    standardization: [&'static str; 2],
    /// What the name of a layer's matrix ends in, in the place of `.weight`.
    weight_suffix: &'static str,
}

/// Where the activation comes from.
#[derive(Clone, Copy)]
enum Gate {
    /// The setting that names it.
    Named(&'static str),
    /// `Activation::Clamped`, with the setting of its limit.
    Clamped { alpha: f32, limit: &'static str },
}

/// The modules that take the place of several projections, with all rows of each in turn.
struct Fused {
    query_key_value: Option<&'static str>,
    gate_up: Option<&'static str>,
}

/// The settings that say which layers have no RoPE.
struct Unrotated {
    /// A list with a zero for each.
    zeros: &'static str,
    /// Without that, the n by which every nth layer has none.
    every: &'static str,
}

/// The module names of a layer's norms.
struct Norms {
    attention: &'static str,
    attention_output: Option<&'static str>,
    feed_forward: &'static str,
    feed_forward_output: Option<&'static str>,
    query: Option<&'static str>,
    key: Option<&'static str>,
    /// Whether value heads have a norm, which has no weights.
    value: bool,
    /// Added to every stored weight.
    offset: f32,
}

/// The factors on a decoder's activations.
struct Scales {
    embedding: Factor,
    scores: Factor,
    branches: Factor,
    logits: Factor,
    /// The tensor that multiplies the residual stream at a layer's end.
    residual: Option<&'static str>,
}

#[derive(Clone, Copy)]
enum Factor {
    /// 1, except that scores are divided by the square root of the head size.
    Usual,
    Fixed(f32),
    /// A function of a setting, if that is set.
    Setting(&'static str, fn(f32) -> f32),
}

#[derive(Clone, Copy)]
enum SlidingLayers {
    All,
    /// The layers from the index in this setting on.
    From(&'static str),
    /// All but every nth layer, with n in this setting.
    ExceptEvery(&'static str),
    /// Those without RoPE.
    Unrotated,
}

/// The settings of layers without a window, of which the last layer is always one.
/// `per_layer_config` takes the place of the two sizes.
struct FullLayers {
    head_size: &'static str,
    /// Counts only where `keys_are_values` is on.
    kv_heads: &'static str,
    /// Whether the key projection also gives the values.
    keys_are_values: Switch,
    two_way_spans: bool,
}

/// The last layers may have no keys and values. Each then reads those of the last layer of its kind
/// that has.
struct Sharing {
    /// The setting of how many layers share.
    layers: &'static str,
    /// Whether their MLPs are twice as wide.
    double_mlp: Switch,
}

/// The setting that caps the logits.
#[derive(Clone, Copy)]
enum Softcap {
    Always(&'static str),
    /// The multimodal class of transformers leaves its decoder's cap out.
    TextOnly(&'static str),
}
