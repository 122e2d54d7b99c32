// Steps of a block of 1,024 threads. They run in a fixed order, so a result never depends on timing.
#pragma once

#include "scan.cuh"

constexpr u32 kThreads = 1024;

MIR_DEVICE u64 block_max(u64 value) {
  __shared__ u64 warp_maxima[32];
  auto over_lanes = [](u64 best) {
#pragma unroll
    for (u32 bit = 1; bit < 32; bit *= 2) best = max(best, __shfl_xor_sync(kAllLanes, best, bit));
    return best;
  };
  value = over_lanes(value);
  __syncthreads();
  if (lane_id() == 0) warp_maxima[threadIdx.x / 32] = value;
  __syncthreads();
  return over_lanes(warp_maxima[lane_id()]);
}
