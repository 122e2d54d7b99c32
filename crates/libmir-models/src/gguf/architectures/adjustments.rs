//! The settings that are no copy of a key: a file implies them, or leaves them to its architecture.

use serde_json::json;

use crate::gguf::rope;
use crate::gguf::settings::Settings;
use crate::{Error, Result};

const FULL: &str = "full_attention";
const LOG_MULTIPLIER: &str = "rope.scaling.yarn_log_multiplier";

/// Mistral and Mixtral go by this name too, and lose their window.
pub(super) fn llama(settings: &mut Settings) -> Result<()> {
    if settings.size("expert_count")?.is_some() {
        settings.set("model_type", "mixtral");
    }
    settings.rope(json!({}))
}

pub(super) fn ministral3(settings: &mut Settings) -> Result<()> {
    settings.rope(json!({
        "mscale": 1,
        "mscale_all_dim": settings.number(LOG_MULTIPLIER)?,
        "llama_4_scaling_beta": settings.number("attention.temperature_scale")?,
    }))
}

pub(super) fn granite(settings: &mut Settings) -> Result<()> {
    // Granite gives this key a meaning of its own.
    const TURNS: &str = "rope.scaling.finetuned";
    if settings.flag(TURNS)? == Some(false) {
        return Err(settings.unsupported(TURNS, "Granite must have RoPE"));
    }
    settings.rope(json!({}))
}

/// OLMo 3 is OLMo 2 with a window.
pub(super) fn olmo(settings: &mut Settings) -> Result<()> {
    if windows(settings)? {
        settings.set("model_type", "olmo3");
        let theta = settings.theta("rope.freq_base")?;
        settings.set("rope_theta", settings.number("rope.freq_base_swa")?.unwrap_or(theta));
    }
    settings.rope(json!({}))
}

pub(super) fn qwen3_moe(settings: &mut Settings) -> Result<()> {
    settings.set("norm_topk_prob", true);
    settings.rope(json!({}))
}

pub(super) fn hybrid(settings: &mut Settings) -> Result<()> {
    let kind = |layer| if settings.layer_has(layer, "ssm_a") { "linear_attention" } else { FULL };
    settings.set("layer_types", Vec::from_iter((0..settings.layers).map(kind)));
    let heads = settings.required_size("ssm.time_step_rank")?;
    settings.set("linear_value_head_dim", settings.required_size("ssm.inner_size")? / heads);
    settings.rope(json!({}))
}

pub(super) fn gemma3(settings: &mut Settings) -> Result<()> {
    /// Only the 27B model scales its scores by another size than its heads'.
    const LAYERS_OF_27B: usize = 62;
    let Settings { layers, hidden_size, heads, head_size, .. } = *settings;
    let scalar = if layers == LAYERS_OF_27B { hidden_size / heads } else { head_size };
    settings.set("query_pre_attn_scalar", scalar);
    settings.set("rope_local_base_freq", settings.theta("rope.freq_base_swa")?);
    windows(settings)?;
    settings.rope(json!({}))
}

/// Its keys for each layer differ only between sliding layers and full ones, or where layers share.
pub(super) fn gemma4(settings: &mut Settings) -> Result<()> {
    windows(settings)?;
    let kv_heads = settings.by_layer("attention.head_count_kv")?;
    settings.set("num_global_key_value_heads", kv_heads.and_then(|mut heads| heads.pop()));
    settings.set("global_head_dim", settings.head_size);
    let lacks_values = |layer| {
        settings.layer_has(layer, "attn_k.weight") && !settings.layer_has(layer, "attn_v.weight")
    };
    settings.set("attention_k_eq_v", (0..settings.layers).any(lacks_values));
    let widths = settings.by_layer("feed_forward_length")?;
    settings.set("use_double_wide_mlp", widths.is_some_and(|it| it.first() != it.last()));
    settings.set("vocab_size_per_layer_input", ());
    settings.set("enable_moe_block", settings.size("expert_count")?.is_some());
    let rope = json!({
        "sliding_attention": { "rope_theta": settings.theta("rope.freq_base_swa")? },
        FULL: {
            "rope_type": "proportional",
            "rope_theta": settings.theta("rope.freq_base")?,
            "partial_rotary_factor": turning_share(settings)?,
        },
    });
    settings.set("rope_parameters", rope);
    Ok(())
}

pub(super) fn gpt_oss(settings: &mut Settings) -> Result<()> {
    windows(settings)?;
    settings.rope(json!({ "truncate": false }))
}

pub(super) fn glm4(settings: &mut Settings) -> Result<()> {
    const SECTIONS: &str = "rope.dimension_sections";
    if settings.has(SECTIONS) {
        return Err(settings.unsupported(SECTIONS, "GLM's models of text alone"));
    }
    settings.rope(json!({}))
}

pub(super) fn glm4_moe(settings: &mut Settings) -> Result<()> {
    sigmoid_router(settings)?;
    settings.set("use_qk_norm", settings.has_tensor("attn_q_norm.weight"));
    settings.rope(json!({}))
}

/// The usual keys describe the latent as one head, and those of the real heads end in `_mla`.
pub(super) fn deepseek(settings: &mut Settings) -> Result<()> {
    const GROWTH: &str = "attention.temperature_scale";
    if settings.number(GROWTH)?.is_some() {
        return Err(settings.unsupported(GROWTH, "latent attention's queries do not grow"));
    }
    sigmoid_router(settings)?;
    settings.copy(&[
        ("attention.q_lora_rank", "q_lora_rank"),
        ("attention.kv_lora_rank", "kv_lora_rank"),
        ("attention.value_length_mla", "v_head_dim"),
    ])?;
    let turned = settings.required_size("rope.dimension_count")?;
    let key_size = settings.required_size("attention.key_length_mla")?;
    settings.set("qk_rope_head_dim", turned);
    settings.set("qk_nope_head_dim", key_size.saturating_sub(turned));
    settings.head_size = turned;
    let gain = settings.number(LOG_MULTIPLIER)?.map(|tenth| 10.0 * tenth);
    settings.rope(json!({ "mscale": gain, "mscale_all_dim": gain }))
}

pub(super) fn minimax(settings: &mut Settings) -> Result<()> {
    sigmoid_router(settings)?;
    settings.rope(json!({}))
}

/// Sets the window and its layers, and says whether there is one. Without a pattern, the family's holds.
fn windows(settings: &mut Settings) -> Result<bool> {
    const PATTERN: &str = "attention.sliding_window_pattern";
    let window = settings.size("attention.sliding_window")?;
    settings.set("sliding_window", window);
    if window.is_none() {
        settings.set("sliding_window_pattern", 1);
    } else if let Some(slides) = settings.by_layer(PATTERN)? {
        let kind = |slides| if slides == 0.0 { FULL } else { "sliding_attention" };
        settings.set("layer_types", Vec::from_iter(slides.into_iter().map(kind)));
    } else if let Some(period) = settings.size(PATTERN)? {
        settings.set("sliding_window_pattern", period);
    }
    Ok(window.is_some())
}

fn sigmoid_router(settings: &mut Settings) -> Result<()> {
    const KEY: &str = "expert_gating_func";
    const SIGMOID: usize = 2;
    // Some files leave the key out, but only such a router has biases.
    let has_biases = settings.layer_has(settings.layers - 1, "exp_probs_b.bias");
    if settings.size(KEY)?.map_or(!has_biases, |function| function != SIGMOID) {
        return Err(settings.unsupported(KEY, "only 2, the sigmoid"));
    }
    settings.set("norm_topk_prob", settings.flag("expert_weights_norm")?);
    Ok(())
}

/// The share of pairs that turn. The others have a factor so large that it stops them.
fn turning_share(settings: &Settings) -> Result<f64> {
    const STOPPED: f32 = 1e20;
    let name = String::from(rope::FACTORS);
    let Some(factors) = settings.factors(&name)? else { return Err(Error::MissingTensor { name }) };
    let turning = factors.iter().take_while(|&&factor| factor == 1.0).count();
    if !factors[turning..].iter().all(|&factor| factor > STOPPED) {
        return Err(Error::Contradiction { name, reason: "is not proportional RoPE".into() });
    }
    // The quarter keeps the share from being rounded down to the size before.
    Ok((turning as f64 + 0.25) / factors.len() as f64)
}
