//! Picks a config's family, and refuses what no family implements.

use std::collections::BTreeSet;

use serde_json::Value;

use super::{
    Blueprint, Switch, deepseek_v3, gemma3, gemma4, gemma4_unified, glm4, glm4_moe, glm4_moe_lite,
    gpt_oss, granite, granite_moe, llama, minimax_m2, ministral3, mistral, mistral3, mixtral,
    muse_glimmer, olmo2, olmo3, phi3, qwen2, qwen3, qwen3_5, qwen3_5_moe, qwen3_moe, qwen3_next,
    smollm3,
};
use crate::{Result, config::Config};

const FAMILIES: &[&Blueprint] = &[
    &llama::LLAMA,
    &mistral::MISTRAL,
    &qwen2::QWEN2,
    &qwen3::QWEN3,
    &gemma3::GEMMA3,
    &gemma4::GEMMA4,
    &gpt_oss::GPT_OSS,
    &granite_moe::GRANITE_MOE,
    &mixtral::MIXTRAL,
    &qwen3_moe::QWEN3_MOE,
    &qwen3_5::QWEN3_5,
    &qwen3_5_moe::QWEN3_5_MOE,
    &qwen3_next::QWEN3_NEXT,
    &gemma4_unified::GEMMA4_UNIFIED,
    &granite::GRANITE,
    &ministral3::MINISTRAL3,
    &mistral3::MISTRAL3,
    &mistral3::MISTRAL3_MINISTRAL,
    &phi3::PHI3,
    &smollm3::SMOLLM3,
    &olmo2::OLMO2,
    &olmo3::OLMO3,
    &glm4::GLM4,
    &muse_glimmer::MUSE_GLIMMER,
    &deepseek_v3::DEEPSEEK_V3,
    &glm4_moe::GLM4_MOE,
    &glm4_moe_lite::GLM4_MOE_LITE,
    &minimax_m2::MINIMAX_M2,
];

/// Settings that change the result unless they are off, each with the reason for refusing it.
const REFUSED: [(&str, &str); 3] = [
    ("attn_logit_softcapping", "only the final logits can be capped"),
    ("use_bidirectional_attention", "attention must be causal"),
    ("rope_interleaved", "RoPE pairs the two halves of a head"),
];
const GENERATING_CLASSES: [&str; 2] = ["ForCausalLM", "ForConditionalGeneration"];
const TIE: &str = "tie_word_embeddings";

/// A family with the settings of one model.
pub(super) struct Architecture {
    pub(super) family: &'static Blueprint,
    /// The decoder's settings, with the family's defaults filled in.
    pub(super) config: Config,
    pub(super) multimodal: bool,
    pub(super) tied: bool,
    /// What the stored weights of norms lack.
    pub(super) norm_offset: f32,
}

impl Architecture {
    pub(super) fn select(root: Config) -> Result<Self> {
        let (family, multimodal) = find_family(&root)?;
        refuse_unimplemented(&root)?;
        let mut config = root.clone();
        if multimodal {
            config = root.section("text_config")?.unwrap_or_default();
            refuse_unimplemented(&config)?;
        }
        // The flag matters only when no head is stored, so either level may tie it.
        let tied = root.flag(TIE)?.max(config.flag(TIE)?);
        let mut defaults = (family.defaults)();
        // A stated scaling takes the place of a default one, and inherits nothing from it.
        if config.get("rope_scaling").is_some() {
            defaults["rope_parameters"] = Value::Null;
        }
        let config = config.with_defaults(defaults);
        refuse_unless_off(&config, family.refused)?;
        refuse_unless_fixed(&config, family.fixed)?;
        let tied = tied.or(config.flag(TIE)?).unwrap_or(false);
        Ok(Self { family, config, multimodal, tied, norm_offset: family.norms.offset })
    }

    pub(super) fn is_on(&self, switch: Switch) -> Result<bool> {
        Ok(match switch {
            Switch::Off => false,
            Switch::On => true,
            Switch::Setting(key) => self.config.flag(key)?.unwrap_or(false),
        })
    }
}

/// The family, and whether it is nested in a multimodal checkpoint.
fn find_family(config: &Config) -> Result<(&'static Blueprint, bool)> {
    let Some(name) = config.text("model_type")? else {
        return Err(config.invalid("model_type", "the name of an architecture"));
    };
    let all = || FAMILIES.iter().copied();
    if let Some(family) = all().find(|family| family.model_type == name) {
        return Ok((family, false));
    }
    let wrapped: Vec<_> = all().filter(|family| family.multimodal_type == Some(name)).collect();
    if wrapped.is_empty() {
        let names =
            all().flat_map(|family| [family.model_type].into_iter().chain(family.multimodal_type));
        let known = Vec::from_iter(names.collect::<BTreeSet<_>>()).join(", ");
        return Err(config.unsupported("model_type", format!("architectures: {known}")));
    }
    let text = config.section("text_config")?.unwrap_or_default();
    let inner = text.text("model_type")?.unwrap_or(wrapped[0].model_type);
    let family = wrapped.iter().find(|family| family.model_type == inner).ok_or_else(|| {
        let names: Vec<_> = wrapped.iter().map(|family| family.model_type).collect();
        text.unsupported("model_type", format!("only {}", names.join(" or ")))
    })?;
    Ok((family, true))
}

fn refuse_unimplemented(config: &Config) -> Result<()> {
    refuse_unless_off(config, &REFUSED)?;
    if config.flag("is_causal")? == Some(false) {
        return Err(config.unsupported("is_causal", "attention must be causal"));
    }
    // An embedding model is saved as its family's bare decoder, such as `Qwen3Model`.
    let family = config.get("model_type").and_then(Value::as_str).unwrap_or_default();
    let bare = family.replace('_', "") + "Model";
    let is_decoder = |class: &&str| {
        GENERATING_CLASSES.iter().any(|end| class.ends_with(end))
            || class.replace('_', "").eq_ignore_ascii_case(&bare)
    };
    if !config.texts("architectures")?.unwrap_or_default().iter().all(is_decoder) {
        return Err(config
            .unsupported("architectures", "the model must generate text, or be a bare decoder"));
    }
    Ok(())
}

pub(super) fn refuse_unless_off(config: &Config, settings: &[(&str, &str)]) -> Result<()> {
    // A setting that is on for images alone is off for text.
    let is_on = |value: &Value| value != false && value != 0.0 && value != "vision";
    match settings.iter().find(|(key, _)| config.get(key).is_some_and(is_on)) {
        Some(&(key, reason)) => Err(config.unsupported(key, reason)),
        None => Ok(()),
    }
}

/// Each value is spelled as in JSON, but for a string's quotes.
pub(super) fn refuse_unless_fixed(config: &Config, settings: &[(&str, &str)]) -> Result<()> {
    let differs = |value: &Value, fixed: &str| value.to_string().trim_matches('"') != fixed;
    match settings.iter().find(|(key, fixed)| config.get(key).is_some_and(|it| differs(it, fixed)))
    {
        Some((key, fixed)) => Err(config.unsupported(key, format!("only {fixed}"))),
        None => Ok(()),
    }
}
