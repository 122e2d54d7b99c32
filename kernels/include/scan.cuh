// Running sums. They are taken in a fixed order, so a result never depends on timing.
#pragma once

#include "device.cuh"

// The sum of a value over the threads before this one, and over all.
template <class T>
struct Scan {
  T before, total;
};

template <class T>
MIR_DEVICE Scan<T> lanes_scan(T sum) {
#pragma unroll
  for (u32 distance = 1; distance < 32; distance *= 2) {
    const T earlier = __shfl_up_sync(kAllLanes, sum, distance);
    if (lane_id() >= distance) sum += earlier;
  }
  const T before = __shfl_up_sync(kAllLanes, sum, 1);
  return {lane_id() == 0 ? T(0) : before, __shfl_sync(kAllLanes, sum, 31)};
}

// Over a block of whole warps.
template <class T>
MIR_DEVICE Scan<T> block_scan(T value) {
  __shared__ T warp_totals[32];
  const Scan<T> lanes = lanes_scan(value);
  __syncthreads();
  if (lane_id() == 0) warp_totals[threadIdx.x / 32] = lanes.total;
  __syncthreads();
  const Scan<T> warps = lanes_scan(lane_id() < blockDim.x / 32 ? warp_totals[lane_id()] : T(0));
  return {__shfl_sync(kAllLanes, warps.before, threadIdx.x / 32) + lanes.before, warps.total};
}
