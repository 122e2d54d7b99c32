//! Model families, each a small file of data on how it differs from Llama.

mod decoder;
mod gemma3;
mod llama;
mod mistral;
mod qwen2;
mod qwen3;
mod select;

use serde_json::Value;

pub(crate) use self::select::Architecture;

const FAMILIES: [&Family; 5] =
    [&llama::LLAMA, &mistral::MISTRAL, &qwen2::QWEN2, &qwen3::QWEN3, &gemma3::GEMMA3];

/// Maps a family's settings and tensor names to a `DecoderSpec`.
struct Family {
    model_type: &'static str,
    /// The `model_type` of a checkpoint that nests this decoder in its `text_config`.
    multimodal_type: Option<&'static str>,
    /// What transformers assumes for the settings that a config leaves out.
    defaults: fn() -> Value,
    /// The setting that names the activation.
    activation: &'static str,
    query_key_value_bias: Switch,
    output_bias: Switch,
    mlp_bias: Switch,
    norms: Norms,
    /// Whether layers may have a sliding window, and which do when `layer_types` is absent.
    sliding: Option<(Switch, SlidingLayers)>,
    /// The setting that gives sliding layers their own, unscaled RoPE.
    local_theta: Option<&'static str>,
    /// The setting that takes the place of the head size in the scale of the scores.
    score_divisor: Option<&'static str>,
    /// Whether embeddings are multiplied by the square root of the hidden size.
    scales_embedding: bool,
    /// The setting that caps the logits.
    logit_softcap: Option<&'static str>,
}

/// Whether a family has a feature.
#[derive(Clone, Copy)]
enum Switch {
    Off,
    On,
    Setting(&'static str),
}

/// The module names of a layer's norms.
struct Norms {
    attention: &'static str,
    attention_output: Option<&'static str>,
    feed_forward: &'static str,
    feed_forward_output: Option<&'static str>,
    query: Option<&'static str>,
    key: Option<&'static str>,
    /// Added to every stored weight.
    offset: f32,
}

#[derive(Clone, Copy)]
enum SlidingLayers {
    All,
    /// The layers from the index in this setting on.
    From(&'static str),
    /// All but every nth layer, with n in this setting.
    ExceptEvery(&'static str),
}
