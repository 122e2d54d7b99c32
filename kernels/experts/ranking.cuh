// Ranks one token's experts, with a thread for each. An expert's place is the number of better ones,
// which every thread counts at once.
#pragma once

#include "device.cuh"
#include "params/products.h"

class Ranking {
 public:
  MIR_DEVICE Ranking(const RouteParams& p, u32 token) : p_(p), token_(token) {}

  // The whole block calls this first, with a word of shared memory for each thread in `keys`.
  MIR_DEVICE void rank(void* keys) {
    const RouteParams& p = p_;
    const float* logits = p.logits + u64(token_) * (p.experts + (p.shared == SHARED_GATED));
    const float bias = p.biases != nullptr && is_expert() ? p.biases[threadIdx.x] : 0;
    if (is_expert()) logit_ = __ldcg(logits + threadIdx.x);
    if (p.shared == SHARED_GATED) gate_ = __ldcg(logits + p.experts);
    u32 key = is_expert() ? key_of(logit_) : 0;
    if (p.biases != nullptr) key = key_in_groups(p, sigmoid(logit_) + bias, static_cast<float*>(keys));
    static_cast<u32*>(keys)[threadIdx.x] = key;
    __syncthreads();
    if (threadIdx.x / 32 * 32 < p.experts) place_ = count_better(key, static_cast<const uint4*>(keys));
  }

  // The thread of the best expert that is not chosen stands for a shared one.
  MIR_DEVICE u32 place() const { return place_; }
  MIR_DEVICE u32 expert() const { return is_chosen() ? threadIdx.x : p_.experts; }
  MIR_DEVICE bool is_selected() const { return is_expert() && place_ < p_.selections + has_shared(); }

  // The whole block finds the weights, and writes out the choice if it `publishes`. Returns the
  // weight of a selected expert.
  MIR_DEVICE float weigh(bool publishes) const {
    constexpr float kLeastSum = 1e-20f;
    __shared__ float best;
    const float scale = p_.expert_scales != nullptr && is_chosen() ? p_.expert_scales[threadIdx.x] : 1;
    if (is_expert() && place_ == 0) best = logit_;
    __syncthreads();
    const bool by_sigmoid = p_.biases != nullptr, counts = is_chosen() || (is_expert() && p_.is_among_all);
    const float share = !counts ? 0 : by_sigmoid ? sigmoid(logit_) : __expf(logit_ - best);
    const float total = block_sum(share) + kLeastSum;
    float weight = (by_sigmoid && p_.is_among_all ? share : share / total) * scale * p_.scale;
    if (!is_chosen()) weight = p_.shared == SHARED_GATED ? sigmoid(gate_) : 1;
    if (publishes && is_selected()) {
      const u32 assignment = token_ * (p_.selections + has_shared()) + place();
      p_.selected[assignment] = expert(), p_.weights[assignment] = weight;
    }
    return weight;
  }

 private:
  MIR_DEVICE bool is_expert() const { return threadIdx.x < p_.experts; }
  MIR_DEVICE bool is_chosen() const { return is_expert() && place_ < p_.selections; }
  MIR_DEVICE bool has_shared() const { return p_.shared != SHARED_NONE; }

  // The key of `score`, or one below all others if the expert's group is not among the best.
  MIR_DEVICE static u32 key_in_groups(const RouteParams& p, float score, float* words) {
    const bool is_grouped = p.kept_groups * p.group_size < p.experts;
    const bool is_kept = !is_grouped || better_groups(score, words, p.experts, p.group_size) < p.kept_groups;
    return threadIdx.x >= p.experts ? 0 : is_kept ? key_of(score) : 1;
  }

  // Few models have groups, so this stays out of the others' instruction cache.
  __device__ __noinline__ static u32 better_groups(float score, float* words, u32 experts, u32 size) {
    const u32 first = min(threadIdx.x, experts - 1) / size * size;
    words[threadIdx.x] = score;
    __syncthreads();
    float best = -INFINITY, second = -INFINITY;
    for (u32 i = first; i < first + size; ++i) second = fmaxf(second, fminf(best, words[i])), best = fmaxf(best, words[i]);
    __syncthreads();
    words[threadIdx.x] = best + second;
    __syncthreads();
    u32 count = 0;
    for (u32 i = 0; i < experts; i += size) count += key_of(words[i]) > key_of(best + second) - (i < first);
    __syncthreads();
    return count;
  }

  // Larger for a higher logit. NaN comes last, so that any row has distinct experts to give.
  MIR_DEVICE static u32 key_of(float logit) {
    const u32 bits = __float_as_uint(logit + 0.0f);
    return logit != logit ? 2 : bits >> 31 ? ~bits : bits | 1u << 31;
  }

  // Ties go to the lowest id. Threads past the last expert have the key 0.
  MIR_DEVICE u32 count_better(u32 key, const uint4* keys) const {
    const u32 equals = __match_any_sync(kAllLanes, key);
    u32 counts[4] = {};
#pragma unroll 1
    for (u32 warp = 0; warp * 32 < p_.experts; ++warp) {
      const u32 bar = warp < threadIdx.x / 32 ? key - 1 : key;
#pragma unroll
      for (u32 i = 0; i < 8; ++i) {
        const uint4 other = keys[warp * 8 + i];
        count_if_above(counts[0], other.x, bar), count_if_above(counts[1], other.y, bar);
        count_if_above(counts[2], other.z, bar), count_if_above(counts[3], other.w, bar);
      }
    }
    return counts[0] + counts[1] + counts[2] + counts[3] + __popc(equals & ((1u << lane_id()) - 1));
  }

  // Of plain C++, the compiler makes one chain with three instructions for each key.
  MIR_DEVICE static void count_if_above(u32& count, u32 key, u32 bar) {
    asm("{ .reg .u32 sum; add.cc.u32 sum, %1, %2; addc.u32 %0, %0, 0; }" : "+r"(count) : "r"(key), "r"(~bar));
  }

  const RouteParams& p_;
  u32 token_, place_ = 0;
  float logit_ = 0, gate_ = 0;
};
