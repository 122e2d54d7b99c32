// Moves rows into the order of their experts, and back.
#include "../rows/norm.cuh"
#include "assignments.cuh"

// A block moves one assignment's row.
extern "C" __global__ void __launch_bounds__(kThreads) move_rows(const __grid_constant__ MoveParams p) {
  release_next_kernel();
  wait_for_previous_kernel();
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

// A block adds one token's rows, in the order of its selections.
extern "C" __global__ void __launch_bounds__(kThreads) combine_rows(const __grid_constant__ CombineParams p) {
  release_next_kernel();
  wait_for_previous_kernel();
  const u32 first_assignment = blockIdx.x * p.assignments.selections;
  const auto output = row_of(p.output, blockIdx.x, p.features);
  for_each_chunk(p.features, [&](u32 first) {
    const Chunk old = p.keep != 0 ? output.load(first) : Chunk{};
    float sums[8] = {};
#pragma unroll 4
    for (u32 a = first_assignment; a < first_assignment + p.assignments.selections; ++a) {
      const Chunk values = row_of(p.source, p.positions[a], p.features).load(first);
#pragma unroll
      for (u32 i = 0; i < 8; ++i) sums[i] += values[i] * p.assignments.weights[a];
    }
    output.store(first, Chunk::of([&](int i) { return p.keep * old[i] + p.scale * sums[i]; }));
  });
}
