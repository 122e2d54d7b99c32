// Picks each token's experts and their weights, with a warp for each token.
#include "assignments.cuh"

constexpr u32 kTaken = 0;

// Larger for a higher logit. NaN comes last, so that any row has distinct experts to give.
MIR_DEVICE u32 rank_key(float logit) {
  const u32 bits = __float_as_uint(logit + 0.0f);
  return logit != logit ? kTaken + 1 : bits >> 31 ? ~bits : bits | 1u << 31;
}

// Removes the best expert that is left, and returns it. A lane reads and writes only its own keys.
MIR_DEVICE u32 take_best(u32* keys, u32 experts) {
  u32 best_key = kTaken, best = 0;
#pragma unroll 4
  for (u32 expert = lane_id(); expert < experts; expert += 32) {
    const u32 key = keys[expert];
    best = key > best_key ? expert : best;
    best_key = max(key, best_key);
  }
  best = __reduce_min_sync(kAllLanes, best_key == __reduce_max_sync(kAllLanes, best_key) ? best : kMaxExperts);
  if (best % 32 == lane_id()) keys[best] = kTaken;
  return best;
}

extern "C" __global__ void __launch_bounds__(128) route(const __grid_constant__ RouteParams p) {
  const u32 token = blockIdx.x * 4 + warp_id();
  if (p.expert_scales != nullptr && threadIdx.x * 8 < p.experts) prefetch_to_l2(p.expert_scales + threadIdx.x * 8);
  release_next_kernel();
  wait_for_previous_kernel();
  if (token >= p.tokens) return;
  const float* logits = p.logits + u64(token) * p.experts;
  __shared__ u32 rows[4][kMaxExperts];
  u32* keys = rows[warp_id()];
#pragma unroll 4
  for (u32 expert = lane_id(); expert < p.experts; expert += 32) keys[expert] = rank_key(logits[expert]);

  // Lane j keeps the j-th pick.
  u32 own = 0;
  for (u32 slot = 0; slot < p.selections; ++slot) {
    const u32 expert = take_best(keys, p.experts);
    own = lane_id() == slot ? expert : own;
  }

  const float best = logits[__shfl_sync(kAllLanes, own, 0)];
  auto weigh = [&](u32 expert) { return __expf(logits[expert] - best); };
  const float weight = lane_id() < p.selections ? weigh(own) : 0;
  float total = weight;
  if (p.is_among_all) {
    total = 0;
    for (u32 expert = lane_id(); expert < p.experts; expert += 32) total += weigh(expert);
  }
  total = lanes_sum(total);
  if (lane_id() >= p.selections) return;
  const u32 assignment = token * p.selections + lane_id();
  p.selected[assignment] = own;
  p.weights[assignment] = weight / total * (p.expert_scales == nullptr ? 1 : p.expert_scales[own]);
}
