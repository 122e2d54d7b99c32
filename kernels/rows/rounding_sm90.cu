// Rounds the inputs of products to FP8, with a block for each row.
#include "../experts/assignments.cuh"
#include "rounding.cuh"

extern "C" __global__ void __launch_bounds__(kMaxNormThreads, 2) round_rows(const __grid_constant__ RoundParams p) {
  RowNorm norm(p.norm, p.features);
  release_next_kernel();
  wait_for_previous_kernel();
  RoundedRow(p.rounding, norm, row_of(p.input, blockIdx.x, p.features)).store(1, [](u32) { return blockIdx.x; });
}

// The same on a row's way to its experts, as in `move_rows`.
extern "C" __global__ void __launch_bounds__(kMaxNormThreads, 2)
    move_rounded_rows(const __grid_constant__ MoveParams p) {
  const u32 assignment = blockIdx.x * p.copies;
  RowNorm norm(p.norm, p.features);
  wait_and_release();
  const RoundedRow row(p.rounding, norm, row_of(p.source, moved_row(p, p.source_order, assignment), p.features));
  row.store(p.copies, [&](u32 copy) { return p.positions[assignment + copy]; });
}
