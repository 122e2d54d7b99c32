// Moves rows into the order of their experts, and back.
#include "../rows/norm.cuh"
#include "assignments.cuh"
#include "prefetch.cuh"

// A block moves one row, to one or more places.
extern "C" __global__ void __launch_bounds__(kMaxNormThreads) move_rows(const __grid_constant__ MoveParams p) {
  const u32 assignment = blockIdx.x * p.copies;
  RowNorm norm(p.norm, p.features);
  // The sort waited for the choice of experts before it let this kernel start.
  if (p.prefetched_bytes != 0) prefetch_expert(p, assignment, expert_of(p.assignments, assignment));
  // The wait comes first, so that the product can read the sort's groups as soon as it starts.
  wait_and_release();
  auto row = [&](RowOrder order, u32 assignment) { return moved_row(p, order, assignment); };
  const u32* order = p.orders == nullptr ? nullptr : p.orders + u64(expert_of(p.assignments, assignment)) * p.features;
  const u32 first_target = row(p.target_order, assignment);
  norm.normalize(p.source, row(p.source_order, assignment), order, [&](u32 first, const Chunk& chunk) {
    row_of(p.target, first_target, p.features).store(first, chunk);
#pragma unroll 1
    for (u32 copy = 1; copy < p.copies; ++copy) {
      row_of(p.target, row(p.target_order, assignment + copy), p.features).store(first, chunk);
    }
  });
}

// A block adds one token's rows, in the order of its selections, and may norm the result. Its time is
// that of its trips to the L2 cache, so a thread's first chunk makes only one after the wait.
// With more registers, fewer blocks of a long prompt would be in flight.
extern "C" __global__ void __maxnreg__(80) combine_rows(const __grid_constant__ CombineParams p) {
  constexpr u32 kBatch = 8;
  __shared__ u32 positions[kMaxSelections];
  __shared__ float weights[kMaxSelections];
  const u32 selections = p.assignments.selections;
  RowNorm norm(p.normed.norm, p.features);
  release_next_kernel();
  // The product before this kernel waits for the sorted rows before it lets this one start.
  if (threadIdx.x < selections) {
    positions[threadIdx.x] = __ldcg(p.positions + blockIdx.x * selections + threadIdx.x);
    weights[threadIdx.x] = __ldcg(p.assignments.weights + blockIdx.x * selections + threadIdx.x);
  }
  __syncthreads();
  wait_for_previous_kernel();

  HeldRow output(p.output, blockIdx.x, p.features, p.keep != 0);
  for_each_chunk(p.features, [&](u32 first) {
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
    const Chunk old = p.keep != 0 ? output.load(first) : Chunk{};
    const Chunk result = Chunk::of([&](int i) { return p.keep * old[i] + p.scale * sums[i]; });
    row_of(p.output, blockIdx.x, p.features).store(first, result), output.update(first, result);
  });
  if (norm.is_none()) return;

  const auto normed = row_of(p.normed.output, blockIdx.x, p.features);
  norm.normalize(output, [&](u32 first, const Chunk& chunk) { normed.store(first, chunk); });
}
