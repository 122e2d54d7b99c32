// Finishes and norms a few rows, with a cluster for each.
//
// One multiprocessor is slow to read a row's parts. Small blocks also fit beside the product's, so they start early.
#include "finish.cuh"
#include "hopper.cuh"

// With more registers, it would not fit beside two blocks of a product that has 88.
extern "C" __global__ void __maxnreg__(72) finish_in_cluster(const __grid_constant__ FinishParams p) {
  __shared__ float warp_sums[32];
  __shared__ Barrier has_sums;
  const u32 block_warps = blockDim.x / 32, warps = gridDim.x * block_warps;
  release_next_kernel();
  if (threadIdx.x == 0) has_sums.init(1), has_sums.arrive_expecting(warps * sizeof(float));
  sync_cluster();
  // Each warp tells every block. The order is that of block_sum.
  finish_and_norm(p, [&](float value) {
    value = lanes_sum(value);
    const u32 place = shared_address(warp_sums + blockIdx.x * block_warps + threadIdx.x / 32);
    if (lane_id() < gridDim.x) send_to_block(lane_id(), place, value, has_sums);
    has_sums.wait(0);
    return lanes_sum(lane_id() < warps ? warp_sums[lane_id()] : 0);
  });
}
