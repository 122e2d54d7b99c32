// Picks each token's experts and their weights, with a block for each token.
#include "assignments.cuh"
#include "ranking.cuh"

extern "C" __global__ void __launch_bounds__(kMaxExperts) route(const __grid_constant__ RouteParams p) {
  __shared__ uint4 keys[kMaxExperts / 4];
  if (p.expert_scales != nullptr && threadIdx.x < p.experts) prefetch_to_l2(p.expert_scales + threadIdx.x);
  release_next_kernel();
  wait_for_previous_kernel();
  Ranking ranking(p, blockIdx.x);
  ranking.rank(keys);
  ranking.weigh(true);
}
