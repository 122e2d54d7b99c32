// What every product does with its sums: bias, gate, softcap, scale, and the output's old value.
#pragma once

#include "formats.cuh"
#include "mma.cuh"

// Unlike fminf and fmaxf, these keep a NaN.
MIR_DEVICE float at_most(float value, float limit) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
  return value;
}

MIR_DEVICE float at_least(float value, float limit) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
  return value;
}

MIR_DEVICE float apply_gate(const Gate& gate, float g, float u) {
  g = at_most(g, gate.limit);
  u = at_least(at_most(u, gate.limit), -gate.limit);
  const float slope = gate.linear + gate.cubic * g * g;
  return (u + gate.up_offset) * __fdividef(g, 1 + fast_exp2(-kLog2e * slope * g));
}

MIR_DEVICE float apply_softcap(float cap, float value) {
  return cap - __fdividef(2 * cap, 1 + fast_exp2(2 * kLog2e * __fdividef(value, cap)));
}

// Finishes the features `first_feature + row` and 8 further on, which an MMA leaves in one thread.
// They are two outputs, or the gate and up values of one.
//
// What it loads stays as raw bits until it is used, since a conversion would wait for the load.
class FeaturePair {
 public:
  // It writes the tokens before `end_token`.
  MIR_DEVICE FeaturePair(const Product& product, u32 first_feature, u32 row, u32 end_token)
      : epilogue_(&product.epilogue),
        column_((has_halves() ? first_feature / 2 : first_feature) + row),
        end_token_(end_token),
        scale_{unit_of(product.weight), unit_of(product.weight)} {}

  // Takes the bias and the scale of weight row `row`, and of the one 8 further on.
  MIR_DEVICE void use_rows(const Matrix& weight, u32 row) {
    const u32 low = min(row, weight.rows - 1), high = min(row + 8, weight.rows - 1);
    if (epilogue_->bias != nullptr) bias_bits_ = {bits_of(epilogue_->bias[low]), bits_of(epilogue_->bias[high])};
    if (epilogue_->row_scales != nullptr) scale_ = {epilogue_->row_scales[low], epilogue_->row_scales[high]};
  }

  MIR_DEVICE void set_bias(float2 bias) { bias_bits_ = {bits_of(bf16(bias.x)), bits_of(bf16(bias.y))}; }

  MIR_DEVICE bool is_fused() const { return epilogue_->gating == GATING_FUSED; }

  MIR_DEVICE float2 biased(float low, float high) const {
    return {low * scale_.x + low_bf16(bias_bits_.x), high * scale_.y + low_bf16(bias_bits_.y)};
  }

  MIR_DEVICE float gated(float low, float high) const {
    const float2 values = biased(low, high);
    return apply_gate(epilogue_->gate, values.x, values.y);
  }

  // The outputs' old values. A separate step, so that a kernel can start the loads early.
  MIR_DEVICE uint2 load(u32 token) const {
    uint2 old = {0, 0};
    if (epilogue_->keep == 0 && epilogue_->gating != GATING_OUTPUT) return old;
    if (has_low(token)) old.x = load_one(index(token));
    if (has_high(token)) old.y = load_one(index(token) + high_offset());
    return old;
  }

  MIR_DEVICE void store(u32 token, float low, float high, uint2 old_bits) const {
    const Epilogue& epilogue = *epilogue_;
    const float2 old = {widened(old_bits.x), widened(old_bits.y)};
    float2 values = is_fused() ? float2{gated(low, high), 0} : biased(low, high);
    // One branch skips both rare steps: at batch 1, every instruction here delays the next kernel.
    if (epilogue.gating == GATING_OUTPUT || epilogue.softcap != 0) {
      values = {gated_and_capped(values.x, old.x), gated_and_capped(values.y, old.y)};
    } else {
      values = {__fmul_rn(values.x, epilogue.scale), __fmul_rn(values.y, epilogue.scale)};
    }
    if (has_low(token)) store_one(index(token), fmaf(epilogue.keep, old.x, values.x));
    if (has_high(token)) store_one(index(token) + high_offset(), fmaf(epilogue.keep, old.y, values.y));
  }

  // Stores an MMA's sums for the eight tokens from `first_token`.
  MIR_DEVICE void store(u32 first_token, const Sums& sums) const {
    const u32 token = first_token + lane_id() % 4 * 2;
    const uint2 old[2] = {load(token), load(token + 1)};
    store(token, sums[0], sums[2], old[0]);
    store(token + 1, sums[1], sums[3], old[1]);
  }

 private:
  MIR_DEVICE bool has_halves() const { return is_fused() || epilogue_->gating == GATING_APART; }
  MIR_DEVICE u32 high_offset() const { return has_halves() ? epilogue_->output_features : 8; }
  MIR_DEVICE u64 index(u32 token) const { return u64(token) * epilogue_->output_stride + column_; }
  MIR_DEVICE bool has_low(u32 token) const { return token < end_token_ && column_ < epilogue_->output_features; }
  MIR_DEVICE bool has_high(u32 token) const {
    return has_low(token) && !is_fused() && (has_halves() || column_ + 8 < epilogue_->output_features);
  }

  MIR_DEVICE static u32 bits_of(bf16 value) { return __bfloat16_as_ushort(value); }

  MIR_DEVICE u32 load_one(u64 index) const {
    if (epilogue_->is_f32) return static_cast<const u32*>(epilogue_->output)[index];
    return static_cast<const uint16_t*>(epilogue_->output)[index];
  }

  MIR_DEVICE float widened(u32 bits) const { return __uint_as_float(bits << (epilogue_->is_f32 ? 0 : 16)); }

  MIR_DEVICE float gated_and_capped(float value, float old) const {
    if (epilogue_->gating == GATING_OUTPUT) value = apply_gate(epilogue_->gate, value, old);
    value = __fmul_rn(value, epilogue_->scale);
    return epilogue_->softcap == 0 ? value : apply_softcap(epilogue_->softcap, value);
  }

  MIR_DEVICE void store_one(u64 index, float value) const {
    if (epilogue_->is_f32) {
      static_cast<float*>(epilogue_->output)[index] = value;
    } else {
      static_cast<bf16*>(epilogue_->output)[index] = bf16(value);
    }
  }

  const Epilogue* epilogue_;
  u32 column_, end_token_;
  float2 scale_;
  uint2 bias_bits_ = {0, 0};
};
