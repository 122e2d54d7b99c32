// Sorts the assignments by expert, and cuts each expert's rows into groups. It is one block, with
// a thread for each expert.
//
// The order within an expert depends on timing. No result does, since a row's sums are the same
// wherever it lies in a tile.
#include "block.cuh"
#include "assignments.cuh"

static_assert(kThreads == kMaxExperts);

extern "C" __global__ void __launch_bounds__(kThreads) sort_assignments(const __grid_constant__ SortParams p) {
  __shared__ u32 counters[kMaxExperts];
  counters[threadIdx.x] = 0;
  __syncthreads();
  wait_for_previous_kernel();
  release_next_kernel();
  const u32 first_expert = threadIdx.x < p.count ? expert_of(p.assignments, threadIdx.x) : 0;
  auto count = [&](u32 a) {
    return atomicAdd(counters + (a < kThreads ? first_expert : expert_of(p.assignments, a)), 1);
  };
#pragma unroll 4
  for (u32 a = threadIdx.x; a < p.count; a += kThreads) count(a);
  __syncthreads();

  // One scan counts the rows in the high word, and the groups in the low one.
  const u32 rows = counters[threadIdx.x], groups = ceil_div(rows, p.group_rows);
  const Scan<u64> scan = block_scan(u64(ceil_div(rows, p.alignment) * p.alignment) << 32 | groups);
  const u32 first_row = scan.before >> 32;
  // An expert's groups are of like size: a very small one would spend its time on unpacking.
  const u32 size = ceil_div(ceil_div(rows, max(groups, 1)), p.alignment) * p.alignment;
  for (u32 done = 0, group = u32(scan.before); done < rows; done += size, ++group) {
    p.groups[group] = {threadIdx.x, first_row + done, min(rows - done, size)};
  }
  if (threadIdx.x == 0) *p.group_count = u32(scan.total);
  counters[threadIdx.x] = first_row;
  __syncthreads();
#pragma unroll 4
  for (u32 a = threadIdx.x; a < p.count; a += kThreads) p.positions[a] = count(a);
}
