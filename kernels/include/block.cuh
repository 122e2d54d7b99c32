// Steps of a block of 1,024 threads. They run in a fixed order, so a result never depends on timing.
#pragma once

#include "device.cuh"

constexpr u32 kThreads = 1024;

template <class T>
struct Scan {
  T before, total;
};

// The sum of `value` over the threads before this one, and over all.
template <class T>
MIR_DEVICE Scan<T> block_scan(T value) {
  __shared__ T warp_totals[32];
  auto scan_lanes = [](T sum) {
#pragma unroll
    for (u32 distance = 1; distance < 32; distance *= 2) {
      const T earlier = __shfl_up_sync(kAllLanes, sum, distance);
      if (lane_id() >= distance) sum += earlier;
    }
    const T before = __shfl_up_sync(kAllLanes, sum, 1);
    return Scan<T>{lane_id() == 0 ? T(0) : before, __shfl_sync(kAllLanes, sum, 31)};
  };
  const Scan<T> lanes = scan_lanes(value);
  __syncthreads();
  if (lane_id() == 0) warp_totals[threadIdx.x / 32] = lanes.total;
  __syncthreads();
  const Scan<T> warps = scan_lanes(warp_totals[lane_id()]);
  return {__shfl_sync(kAllLanes, warps.before, threadIdx.x / 32) + lanes.before, warps.total};
}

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
