// Ranks one token's experts, with a thread for each. An expert's place is the number of better ones,
// which every thread counts at once.
#pragma once

#include "device.cuh"

class Ranking {
 public:
  // The whole block makes it, with a word of shared memory for each thread in `keys`.
  MIR_DEVICE Ranking(const RouteParams& p, u32 token, void* keys) : p_(p), token_(token) {
    if (is_expert()) logit_ = __ldcg(p.logits + u64(token) * p.experts + threadIdx.x);
    const u32 key = is_expert() ? key_of(logit_) : 0;
    static_cast<u32*>(keys)[threadIdx.x] = key;
    __syncthreads();
    if (threadIdx.x / 32 * 32 < p.experts) place_ = count_better(key, static_cast<const uint4*>(keys));
  }

  MIR_DEVICE u32 place() const { return place_; }
  MIR_DEVICE bool is_selected() const { return is_expert() && place_ < p_.selections; }

  // The whole block takes the softmax, and writes out the choice if it `publishes`. Returns the
  // weight of a selected expert.
  MIR_DEVICE float weigh(bool publishes) const {
    __shared__ float best;
    const float scale = p_.expert_scales != nullptr && is_selected() ? p_.expert_scales[threadIdx.x] : 1;
    if (is_expert() && place_ == 0) best = logit_;
    __syncthreads();
    const float share = is_selected() || (is_expert() && p_.is_among_all) ? __expf(logit_ - best) : 0;
    const float weight = share / block_sum(share) * scale;
    if (publishes && is_selected()) {
      p_.selected[token_ * p_.selections + place_] = threadIdx.x;
      p_.weights[token_ * p_.selections + place_] = weight;
    }
    return weight;
  }

 private:
  MIR_DEVICE bool is_expert() const { return threadIdx.x < p_.experts; }

  // Larger for a higher logit. NaN comes last, so that any row has distinct experts to give.
  MIR_DEVICE static u32 key_of(float logit) {
    const u32 bits = __float_as_uint(logit + 0.0f);
    return logit != logit ? 1 : bits >> 31 ? ~bits : bits | 1u << 31;
  }

  // Ties go to the lowest id. Threads past the last expert have the key 0.
  MIR_DEVICE u32 count_better(u32 key, const uint4* keys) const {
    u32 count = __popc(__match_any_sync(kAllLanes, key) & ((1u << lane_id()) - 1));
#pragma unroll 1
    for (u32 warp = 0; warp * 32 < p_.experts; ++warp) {
      const u32 bar = warp < threadIdx.x / 32 ? key - 1 : key;
#pragma unroll
      for (u32 i = 0; i < 8; ++i) {
        const uint4 other = keys[warp * 8 + i];
        count += (other.x > bar) + (other.y > bar) + (other.z > bar) + (other.w > bar);
      }
    }
    return count;
  }

  const RouteParams& p_;
  u32 token_, place_ = 0;
  float logit_ = 0;
};
