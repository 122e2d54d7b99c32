// Moves rows into the order of their experts, and back.
#include "../rows/norm.cuh"
#include "assignments.cuh"

// A block moves one assignment's row.
extern "C" __global__ void __launch_bounds__(kThreads) move_rows(const __grid_constant__ MoveParams p) {
  // The sort waited for the choice of experts before it let this kernel start. Memory would be idle
  // until their product starts, so each block requests a different part of its expert.
  const u64 part = u64(blockIdx.x / p.assignments.selections) * p.prefetched_bytes;
  if (p.prefetched_bytes != 0) {
    const uint8_t* weights = p.bank + expert_of(p.assignments, blockIdx.x) * p.expert_bytes + part;
    for (u32 i = threadIdx.x * 64; i < p.prefetched_bytes; i += kThreads * 64) prefetch_to_l2(weights + i);
  }
  // In this order, so that the product can read the sort's groups as soon as it starts.
  wait_for_previous_kernel();
  release_next_kernel();
  const u32 assignment = blockIdx.x;
  auto row = [&](RowOrder order) {
    if (order == ROW_OF_POSITION) return p.positions[assignment];
    return order == ROW_OF_TOKEN ? assignment / p.assignments.selections : assignment;
  };
  const u32* order = p.orders == nullptr ? nullptr : p.orders + u64(expert_of(p.assignments, assignment)) * p.features;
  const auto target = row_of(p.target, row(p.target_order), p.features);
  normalize(row_of(p.source, row(p.source_order), p.features), p.norm, order,
            [&](u32 first, auto element) { target.store(first, Chunk::of(element)); });
}

// A block adds one token's rows, in the order of its selections, and may norm the result. Its time is
// that of its trips to the L2 cache, so a thread's first chunk makes only one after the wait.
extern "C" __global__ void __launch_bounds__(kThreads) combine_rows(const __grid_constant__ CombineParams p) {
  constexpr u32 kBatch = 8;
  __shared__ u32 positions[kMaxSelections];
  __shared__ float weights[kMaxSelections];
  const u32 selections = p.assignments.selections, own = threadIdx.x * 8;
  const Norm& norm = p.normed.norm;
  const auto norm_weights = row_of(norm.weight, 0, p.features);
  const Chunk own_weights = norm.weight != nullptr && own < p.features ? norm_weights.load(own) : Chunk{};
  if (blockIdx.x == 0) prefetch_vector(norm.weight, p.features);
  release_next_kernel();
  // The product before this kernel waits for the sorted rows before it lets this one start.
  if (threadIdx.x < selections) {
    positions[threadIdx.x] = __ldcg(p.positions + blockIdx.x * selections + threadIdx.x);
    weights[threadIdx.x] = __ldcg(p.assignments.weights + blockIdx.x * selections + threadIdx.x);
  }
  __syncthreads();
  wait_for_previous_kernel();

  const auto output = row_of(p.output, blockIdx.x, p.features);
  Chunk own_result;
  float squares = 0;
  for_each_chunk(p.features, [&](u32 first) {
    const Chunk old = p.keep != 0 ? output.load(first) : Chunk{};
    float sums[8] = {};
#pragma unroll 1
    for (u32 slot = 0; slot < selections; slot += kBatch) {
      Chunk values[kBatch];
#pragma unroll
      for (u32 j = 0; j < kBatch; ++j) {
        if (slot + j < selections) values[j] = row_of(p.source, positions[slot + j], p.features).load(first);
      }
#pragma unroll
      for (u32 i = 0; i < kBatch * 8; ++i) {
        if (slot + i / 8 < selections) sums[i % 8] += values[i / 8][i % 8] * weights[slot + i / 8];
      }
    }
    const Chunk result = Chunk::of([&](int i) { return p.keep * old[i] + p.scale * sums[i]; });
    output.store(first, result);
    squares += result.sum_of_squares();
    if (first == own) own_result = result;
  });
  if (norm.weight == nullptr) return;

  const float factor = inverse_rms(block_sum(squares), p.features, norm);
  const auto normed = row_of(p.normed.output, blockIdx.x, p.features);
  for_each_chunk(p.features, [&](u32 first) {
    Chunk values = own_result, scales = own_weights;
    // Each thread reads back only what it wrote.
    if (first != own) values = output.load(first), scales = norm_weights.load(first);
    normed.store(first, Chunk::of([&](int i) { return values[i] * factor * (scales[i] + norm.offset); }));
  });
}
