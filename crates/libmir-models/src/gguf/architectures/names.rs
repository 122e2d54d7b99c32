//! The names of tensors, in a file and in transformers. A name without an end stands for a module's
//! `.weight` and `.bias`.

use crate::gguf::change::Change::{
    self, Joined, JoinedByKeyHead, NegatedExponential, Paired, PlusOne, Squeezed, ValueHeads,
};
use crate::gguf::change::Heads::{Channels, Inputs, Numbers, Outputs};

pub(in crate::gguf) struct Name {
    pub(super) stored: &'static str,
    pub(in crate::gguf) original: &'static str,
    /// That of another tensor, which a change has joined to it.
    pub(in crate::gguf) second: Option<&'static str>,
    pub(in crate::gguf) changes: &'static [Change],
}

const fn name(stored: &'static str, original: &'static str) -> Name {
    Name { stored, original, second: None, changes: &[] }
}

impl Name {
    const fn with(self, changes: &'static [Change]) -> Self {
        Self { changes, ..self }
    }

    const fn and(self, second: &'static str) -> Self {
        Self { second: Some(second), ..self }
    }
}

/// These three lie outside the layers. All further ones are relative to a layer.
pub(super) const MODEL: &[Name] = &[
    name("token_embd.weight", "model.embed_tokens.weight"),
    name("output_norm.weight", "model.norm.weight"),
    name("output.weight", "lm_head.weight"),
];
pub(super) const OFFSET_MODEL: &[Name] =
    &[name("output_norm.weight", "model.norm.weight").with(&[PlusOne])];
pub(super) const GEMMA4_MODEL: &[Name] = &[
    name("per_layer_token_embd.weight", "model.embed_tokens_per_layer.weight"),
    name("per_layer_model_proj.weight", "model.per_layer_model_projection.weight"),
    name("per_layer_proj_norm.weight", "model.per_layer_projection_norm.weight"),
];

pub(super) const LAYER: &[Name] = &[
    name("attn_norm", "input_layernorm"),
    name("attn_q", "self_attn.q_proj"),
    name("attn_k", "self_attn.k_proj"),
    name("attn_v", "self_attn.v_proj"),
    name("attn_output", "self_attn.o_proj"),
    name("attn_q_norm", "self_attn.q_norm"),
    name("attn_k_norm", "self_attn.k_norm"),
    name("post_attention_norm", "post_attention_layernorm"),
    name("post_ffw_norm", "post_feedforward_layernorm"),
    name("ffn_norm", "post_attention_layernorm"),
    name("ffn_gate", "mlp.gate_proj"),
    name("ffn_up", "mlp.up_proj"),
    name("ffn_down", "mlp.down_proj"),
];

pub(super) const PAIRED: &[Name] = &[
    name("attn_q", "self_attn.q_proj").with(&[Paired]),
    name("attn_k", "self_attn.k_proj").with(&[Paired]),
];

pub(super) const FUSED: &[Name] =
    &[name("attn_qkv", "self_attn.qkv_proj"), name("ffn_up", "mlp.gate_up_proj")];

pub(super) const GLM4_NORMS: &[Name] = &[
    name("post_attention_norm", "post_self_attn_layernorm"),
    name("post_ffw_norm", "post_mlp_layernorm"),
];

pub(super) const OFFSET_NORMS: &[Name] = &[
    name("attn_norm", "input_layernorm").with(&[PlusOne]),
    name("attn_q_norm", "self_attn.q_norm").with(&[PlusOne]),
    name("attn_k_norm", "self_attn.k_norm").with(&[PlusOne]),
    name("post_attention_norm", "post_attention_layernorm").with(&[PlusOne]),
    name("ffn_norm", "pre_feedforward_layernorm").with(&[PlusOne]),
    name("post_ffw_norm", "post_feedforward_layernorm").with(&[PlusOne]),
];

pub(super) const GEMMA4: &[Name] = &[
    name("ffn_norm", "pre_feedforward_layernorm"),
    name("layer_output_scale.weight", "layer_scalar"),
    name("inp_gate", "per_layer_input_gate"),
    name("proj", "per_layer_projection"),
    name("post_norm", "post_per_layer_input_norm"),
    name("pre_ffw_norm_2", "pre_feedforward_layernorm_2"),
    name("post_ffw_norm_1", "post_feedforward_layernorm_1"),
    name("post_ffw_norm_2", "post_feedforward_layernorm_2"),
    name("ffn_gate_inp", "router.proj"),
    name("ffn_gate_inp.scale", "router.scale"),
    name("ffn_down_exps.scale", "router.per_expert_scale"),
    name("ffn_gate_exps", "experts.switch_glu.gate_proj"),
    name("ffn_up_exps", "experts.switch_glu.up_proj"),
    name("ffn_down_exps", "experts.switch_glu.down_proj"),
    name("ffn_gate_up_exps", "experts.switch_glu.gate_proj")
        .and("experts.switch_glu.up_proj")
        .with(&[Joined]),
];

pub(super) const MIXTRAL_EXPERTS: &[Name] = &[
    name("ffn_gate_inp", "block_sparse_moe.gate"),
    name("exp_probs_b.bias", "block_sparse_moe.e_score_correction_bias"),
    name("ffn_gate_exps", "block_sparse_moe.switch_mlp.gate_proj"),
    name("ffn_up_exps", "block_sparse_moe.switch_mlp.up_proj"),
    name("ffn_down_exps", "block_sparse_moe.switch_mlp.down_proj"),
];

pub(super) const GRANITE_ROUTER: &[Name] = &[name("ffn_gate_inp", "block_sparse_moe.router.layer")];

pub(super) const GPT_OSS: &[Name] = &[
    name("attn_sinks.weight", "self_attn.sinks"),
    name("ffn_gate_inp", "mlp.router"),
    name("ffn_gate_exps", "mlp.experts.gate_proj"),
    name("ffn_up_exps", "mlp.experts.up_proj"),
    name("ffn_down_exps", "mlp.experts.down_proj"),
];

pub(super) const QWEN_EXPERTS: &[Name] = &[
    name("ffn_gate_inp", "mlp.gate"),
    name("ffn_gate_exps", "mlp.switch_mlp.gate_proj"),
    name("ffn_up_exps", "mlp.switch_mlp.up_proj"),
    name("ffn_down_exps", "mlp.switch_mlp.down_proj"),
    name("ffn_gate_up_exps", "mlp.switch_mlp.gate_proj")
        .and("mlp.switch_mlp.up_proj")
        .with(&[Joined]),
];

pub(super) const QWEN_SHARED_EXPERT: &[Name] = &[
    name("ffn_gate_inp_shexp", "mlp.shared_expert_gate").with(&[Squeezed(2)]),
    name("ffn_gate_shexp", "mlp.shared_expert.gate_proj"),
    name("ffn_up_shexp", "mlp.shared_expert.up_proj"),
    name("ffn_down_shexp", "mlp.shared_expert.down_proj"),
];

pub(super) const DEEPSEEK_EXPERTS: &[Name] = &[
    name("exp_probs_b.bias", "mlp.gate.e_score_correction_bias"),
    name("ffn_gate_shexp", "mlp.shared_experts.gate_proj"),
    name("ffn_up_shexp", "mlp.shared_experts.up_proj"),
    name("ffn_down_shexp", "mlp.shared_experts.down_proj"),
];

pub(super) const LATENT: &[Name] = &[
    name("attn_q_a", "self_attn.q_a_proj"),
    name("attn_q_a_norm", "self_attn.q_a_layernorm"),
    name("attn_q_b", "self_attn.q_b_proj"),
    name("attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa"),
    name("attn_kv_a_norm", "self_attn.kv_a_layernorm"),
    name("attn_k_b", "self_attn.embed_q"),
    name("attn_v_b", "self_attn.unembed_out"),
];

pub(super) const QWEN3_NEXT_DELTA: &[Name] = &[
    name("attn_qkv", "linear_attn.in_proj_qkv"),
    name("attn_gate", "linear_attn.in_proj_z"),
    name("ssm_ba", "linear_attn.in_proj_b").and("linear_attn.in_proj_a").with(&[JoinedByKeyHead]),
    name("ssm_conv1d", "linear_attn.conv1d").with(&[Squeezed(3)]),
    name("ssm_a", "linear_attn.A_log").with(&[NegatedExponential]),
    name("ssm_dt.bias", "linear_attn.dt_bias"),
    name("ssm_norm", "linear_attn.norm"),
    name("ssm_out", "linear_attn.out_proj"),
];

pub(super) const QWEN3_5_DELTA: &[Name] = &[
    name("attn_qkv", "linear_attn.in_proj_qkv").with(&[ValueHeads(Channels)]),
    name("attn_gate", "linear_attn.in_proj_z").with(&[ValueHeads(Outputs)]),
    name("ssm_beta", "linear_attn.in_proj_b").with(&[ValueHeads(Numbers)]),
    name("ssm_alpha", "linear_attn.in_proj_a").with(&[ValueHeads(Numbers)]),
    name("ssm_conv1d", "linear_attn.conv1d").with(&[ValueHeads(Channels), Squeezed(3)]),
    name("ssm_a", "linear_attn.A_log").with(&[ValueHeads(Numbers), NegatedExponential]),
    name("ssm_dt.bias", "linear_attn.dt_bias").with(&[ValueHeads(Numbers)]),
    name("ssm_norm", "linear_attn.norm"),
    name("ssm_out", "linear_attn.out_proj").with(&[ValueHeads(Inputs)]),
];
