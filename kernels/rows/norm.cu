// The RMS norm, with a block for each row. Without a norm's weight, it only puts features in order.
#include "norm.cuh"

extern "C" __global__ void __launch_bounds__(kThreads) rms_norm(const __grid_constant__ NormParams p) {
  if (blockIdx.x == 0) prefetch_vector(p.norm.weight, p.features);
  release_next_kernel();
  wait_for_previous_kernel();
  const auto output = row_of(p.output, blockIdx.x, p.features);
  normalize(row_of(p.input, blockIdx.x, p.features), p.norm, p.order, [&](u32 first, auto element) {
    const Chunk old = p.accumulate ? output.load(first) : Chunk{};
    output.store(first, Chunk::of([&](int i) { return (old[i] + element(i)) * p.scale; }));
  });
}
