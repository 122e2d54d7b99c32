// Reads memory as fast as the GPU can: the ceiling against which decode speed is reported.
#include "device.cuh"

// Adds the sum of `count` groups of four words to `total`, wrapping.
extern "C" __global__ void __launch_bounds__(512) sum_words(const uint4* words, u64 count, u32* total) {
  u32 sum = 0;
#pragma unroll 4
  for (u64 i = u64(blockIdx.x) * blockDim.x + threadIdx.x; i < count; i += u64(gridDim.x) * blockDim.x) {
    const uint4 group = __ldcs(words + i);
    sum += group.x + group.y + group.z + group.w;
  }
  sum = __reduce_add_sync(kAllLanes, sum);
  if (lane_id() == 0 && sum != 0) atomicAdd(total, sum);
}
