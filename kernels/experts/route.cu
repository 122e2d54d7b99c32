// Picks each token's experts and their weights, with a warp for each token.
#include "assignments.cuh"

// Larger for a higher logit. NaN comes last, so that any row has distinct experts to give.
MIR_DEVICE u32 rank_key(float logit) {
  const u32 bits = __float_as_uint(logit + 0.0f);
  return logit != logit ? 0 : bits >> 31 ? ~bits : bits | 1u << 31;
}

struct Pick {
  u32 key, expert;

  MIR_DEVICE bool comes_before(Pick other) const { return key != other.key ? key > other.key : expert < other.expert; }
};

// The best expert that comes after `previous`.
MIR_DEVICE Pick pick_next(const float* logits, u32 experts, Pick previous) {
  Pick best = {0, kMaxExperts};
#pragma unroll 4
  for (u32 expert = lane_id(); expert < experts; expert += 32) {
    const Pick pick = {rank_key(logits[expert]), expert};
    if (previous.comes_before(pick) && pick.comes_before(best)) best = pick;
  }
  const u32 key = __reduce_max_sync(kAllLanes, best.key);
  return {key, __reduce_min_sync(kAllLanes, best.key == key ? best.expert : kMaxExperts)};
}

extern "C" __global__ void __launch_bounds__(128) route(const __grid_constant__ RouteParams p) {
  const u32 token = blockIdx.x * 4 + warp_id();
  if (p.expert_scales != nullptr && threadIdx.x * 8 < p.experts) prefetch_to_l2(p.expert_scales + threadIdx.x * 8);
  release_next_kernel();
  wait_for_previous_kernel();
  if (token >= p.tokens) return;
  const float* logits = p.logits + u64(token) * p.experts;

  // Lane j keeps the j-th pick. No number has the key that the first one comes after.
  Pick pick = {kAllLanes, 0};
  u32 own = 0;
  for (u32 slot = 0; slot < p.selections; ++slot) {
    pick = pick_next(logits, p.experts, pick);
    if (lane_id() == slot) own = pick.expert;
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
