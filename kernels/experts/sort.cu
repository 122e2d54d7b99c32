// Sorts the assignments by expert, and cuts each expert's rows into groups. It is one block, with
// a thread for each expert.
//
// The order within an expert depends on timing. No result does, since a row's sums are the same
// wherever it lies in a tile.
#include "groups.cuh"

constexpr u32 kThreads = kMaxExperts;

// Calls `visit(assignment, expert)`. Its time is that of its trips to the L2 cache, so each takes many loads.
MIR_DEVICE void for_each_assignment(const SortParams& p, auto visit) {
  constexpr u32 kBatch = 8;
#pragma unroll 1
  for (u32 first = threadIdx.x; first < p.count; first += kBatch * kThreads) {
    u32 experts[kBatch];
#pragma unroll
    for (u32 i = 0, a = first; i < kBatch; ++i, a += kThreads) experts[i] = a < p.count ? p.assignments.selected[a] : 0;
#pragma unroll
    for (u32 i = 0, a = first; i < kBatch && a < p.count; ++i, a += kThreads) visit(a, in_bank(p.assignments, experts[i]));
  }
}

extern "C" __global__ void __launch_bounds__(kThreads) sort_assignments(const __grid_constant__ SortParams p) {
  __shared__ u32 counters[kMaxExperts];
  counters[threadIdx.x] = 0;
  __syncthreads();
  wait_and_release();
  for_each_assignment(p, [&](u32, u32 expert) { atomicAdd(counters + expert, 1); });
  __syncthreads();
  counters[threadIdx.x] = write_groups(p, counters[threadIdx.x]);
  __syncthreads();
  for_each_assignment(p, [&](u32 assignment, u32 expert) { p.positions[assignment] = atomicAdd(counters + expert, 1); });
}
