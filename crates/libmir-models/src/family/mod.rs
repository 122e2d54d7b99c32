//! Model families, each a small file of data on how it differs from Llama.

mod blueprint;
mod build;
mod deepseek_v3;
mod delta;
mod drafters;
mod experts;
mod gemma3;
mod gemma4;
mod gemma4_unified;
mod glm4;
mod glm4_moe;
mod glm4_moe_lite;
mod gpt_oss;
mod granite;
mod granite_moe;
mod llama;
mod minimax_m2;
mod ministral3;
mod mistral;
mod mistral3;
mod mixtral;
mod muse_glimmer;
mod olmo2;
mod olmo3;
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

pub(crate) use self::build::{PROCESSOR_FILES, draft_head, tower};
pub(crate) use self::drafters::drafter;
use self::{
    blueprint::{
        AttentionGate, Blueprint, DraftHead, Every, FullLayers, Fused, Gate, GatedTower, HeadNorms,
        Norms, PlainTower, Rotation, Scales, Sharing, SlidingLayers, Softcap, Tower, Unrotated,
    },
    delta::{Delta, DeltaInputs},
    experts::{
        Beside, DenseLayers, ExpertLayout, Experts, Fusion, PROJECTIONS, SharedExpert, SharedWidth,
        Sigmoid,
    },
    select::Architecture,
    switch::{Factor, Switch},
};
use crate::{DecoderSpec, ModelFiles, Result};

/// Says what a model computes, and with which tensors. `crates/libmir/examples/family/` has one.
///
/// It should refuse any setting that would change the result and that it does not follow. Weights may be
/// quantized in any dialect: describe them as if they were not.
pub type Family = fn(&ModelFiles) -> Result<DecoderSpec>;

/// The [`Family`] of every `model_type` that this crate knows. One of your own can leave those to it.
pub fn built_in(files: &ModelFiles) -> Result<DecoderSpec> {
    Architecture::select(files.config().clone())?
        .stored_in(&files.tensors)
        .decoder(|name| files.has(name))
}
