//! The layers that have a state or a latent.

use serde_json::json;

use super::{assert_fails, knock_out_settings, knock_out_tensors};
use crate::support::Fixture;

const HYBRIDS: [&str; 3] = ["qwen3.5", "qwen3.5-moe", "qwen3-next"];

#[test]
fn the_gates_convolution_and_norms_of_hybrids() {
    let common = ["A_log", "dt_bias", "q_norm.weight", "k_norm.weight", "input_layernorm.weight"];
    for name in HYBRIDS {
        knock_out_tensors(name, &common, 0);
        knock_out_tensors(name, &["linear_attn.norm.weight"], libmir_models::bf16::ONE.to_bits());
    }
    knock_out_tensors("qwen3.5", &["in_proj_a.weight", "in_proj_b.weight"], 0);
    knock_out_tensors("qwen3-next", &["in_proj_ba.weight", "q_proj.bias"], 0);
}

#[test]
fn each_tap_of_the_convolution() {
    for (fixture, tap) in HYBRIDS.map(Fixture::open).iter().zip(0..) {
        let copy = fixture.with_tensors("conv1d.weight", |bytes| {
            bytes.chunks_mut(8).for_each(|taps| taps[2 * tap..][..2].fill(0));
        });
        assert_fails(fixture, copy.path(), "a tap");
    }
}

#[test]
fn the_memory_of_a_state_beyond_some_tokens() {
    // This rate leaves about three quarters of a state after each token.
    for fixture in HYBRIDS.map(Fixture::open) {
        let rate = libmir_models::bf16::from_f32(-1.0).to_le_bytes();
        let copy = fixture.with_tensors("A_log", |bytes| bytes.as_chunks_mut().0.fill(rate));
        assert_fails(&fixture, copy.path(), "a short memory");
    }
}

#[test]
fn the_gate_of_attention() {
    // Each has four query heads.
    for fixture in HYBRIDS.map(Fixture::open) {
        let copy = fixture.with_tensors("q_proj.weight", |bytes| {
            bytes.chunks_mut(bytes.len() / 8).skip(1).step_by(2).for_each(|gate| gate.fill(0));
        });
        assert_fails(&fixture, copy.path(), "the gates");
    }
}

#[test]
fn the_partial_rope_of_hybrids() {
    knock_out_settings(
        "qwen3.5",
        [("/text_config/rope_parameters/partial_rotary_factor", json!(1))],
    );
    knock_out_settings("qwen3.5-moe", [("/rope_parameters/partial_rotary_factor", json!(1))]);
    knock_out_settings("qwen3-next", [("/partial_rotary_factor", json!(1))]);
}

#[test]
fn shared_experts() {
    for name in ["qwen3.5-moe", "qwen3-next"] {
        knock_out_tensors(name, &["shared_expert.up_proj.weight", "shared_expert_gate.weight"], 0);
    }
    knock_out_settings("qwen3-next", [("/norm_topk_prob", json!(true))]);
}

#[test]
fn the_norms_and_rope_of_latents() {
    for name in ["deepseek-v3", "glm4-moe-lite"] {
        let norms = ["q_a_layernorm.weight", "kv_a_layernorm.weight"];
        knock_out_tensors(name, &norms, libmir_models::bf16::ONE.to_bits());
        knock_out_settings(name, [("/rope_interleave", json!(false))]);
    }
    knock_out_settings(
        "deepseek-v3",
        [("/rope_scaling/factor", json!(1)), ("/rope_scaling/mscale_all_dim", json!(null))],
    );
    knock_out_settings(
        "deepseek-v3-plain-queries",
        [("/rope_interleave", json!(true)), ("/attention_bias", json!(false))],
    );
}
