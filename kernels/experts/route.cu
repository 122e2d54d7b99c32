// Picks each token's experts and their weights, with a block for each token and a thread for each
// expert. An expert's place is the number of better ones, which every thread counts at once.
#include "assignments.cuh"

// Larger for a higher logit. NaN comes last, so that any row has distinct experts to give.
MIR_DEVICE u32 rank_key(float logit) {
  const u32 bits = __float_as_uint(logit + 0.0f);
  return logit != logit ? 1 : bits >> 31 ? ~bits : bits | 1u << 31;
}

// Ties go to the lowest id. Threads past the last expert have the key 0.
MIR_DEVICE u32 count_better(u32 key) {
  __shared__ uint4 keys[kMaxExperts / 4];
  reinterpret_cast<u32*>(keys)[threadIdx.x] = key;
  __syncthreads();
  u32 count = __popc(__match_any_sync(kAllLanes, key) & ((1u << lane_id()) - 1));
#pragma unroll 1
  for (u32 warp = 0; warp < blockDim.x / 32; ++warp) {
    const u32 bar = warp < threadIdx.x / 32 ? key - 1 : key;
#pragma unroll
    for (u32 i = 0; i < 8; ++i) {
      const uint4 other = keys[warp * 8 + i];
      count += (other.x > bar) + (other.y > bar) + (other.z > bar) + (other.w > bar);
    }
  }
  return count;
}

extern "C" __global__ void __launch_bounds__(kMaxExperts) route(const __grid_constant__ RouteParams p) {
  __shared__ float best;
  const u32 expert = threadIdx.x;
  const bool is_expert = expert < p.experts;
  if (p.expert_scales != nullptr && is_expert) prefetch_to_l2(p.expert_scales + expert);
  release_next_kernel();
  wait_for_previous_kernel();
  const float logit = is_expert ? p.logits[u64(blockIdx.x) * p.experts + expert] : 0;
  const float scale = p.expert_scales != nullptr && is_expert ? p.expert_scales[expert] : 1;
  const u32 place = count_better(is_expert ? rank_key(logit) : 0);
  if (is_expert && place == 0) best = logit;
  __syncthreads();

  const bool is_selected = is_expert && place < p.selections;
  const float weight = is_selected || (is_expert && p.is_among_all) ? __expf(logit - best) : 0;
  const float total = block_sum(weight);
  if (!is_selected) return;
  p.selected[blockIdx.x * p.selections + place] = expert;
  p.weights[blockIdx.x * p.selections + place] = weight / total * scale;
}
