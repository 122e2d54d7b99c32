// The RMS norm, with a block for each row.
#include "row.cuh"

MIR_DEVICE float block_sum(float value) {
  __shared__ float warp_sums[kThreads / 32];
  value = lanes_sum(value);
  if (lane_id() == 0) warp_sums[threadIdx.x / 32] = value;
  __syncthreads();
  return lanes_sum<1, kThreads / 64>(warp_sums[lane_id() % (kThreads / 32)]);
}

// Element i of the row is element `order[i]` of `row`, if there is an order.
MIR_DEVICE Chunk load_in_order(const Row<const bf16>& row, const u32* order, u32 first) {
  if (order == nullptr) return row.load(first);
  return Chunk::of([&](u32 i) { return first + i < row.count ? float(row.values[order[first + i]]) : 0.0f; });
}

// Without a norm's weight, it only puts the features in order.
extern "C" __global__ void __launch_bounds__(kThreads) rms_norm(const __grid_constant__ NormParams p) {
  if (blockIdx.x == 0) prefetch_vector(p.norm.weight, p.features);
  release_next_kernel();
  wait_for_previous_kernel();
  const auto input = row_of(p.input, blockIdx.x, p.features), weight = row_of(p.norm.weight, 0, p.features);
  const auto output = row_of(p.output, blockIdx.x, p.features);
  if (p.norm.weight == nullptr) {
    return for_each_chunk(p.features, [&](u32 first) { output.store(first, load_in_order(input, p.order, first)); });
  }

  float squares = 0;
  for_each_chunk(p.features, [&](u32 first) { squares += input.load(first).sum_of_squares(); });
  const float factor = inverse_rms(block_sum(squares), p.features, p.norm);
  for_each_chunk(p.features, [&](u32 first) {
    const Chunk values = load_in_order(input, p.order, first), weights = load_in_order(weight, p.order, first);
    const Chunk old = p.accumulate ? output.load(first) : Chunk{};
    output.store(first, Chunk::of([&](int i) { return old[i] + values[i] * factor * (weights[i] + p.norm.offset); }));
  });
}
