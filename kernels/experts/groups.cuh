// Cuts each expert's rows into groups.
#pragma once

#include "assignments.cuh"
#include "scan.cuh"

// A whole block calls it, with a thread for each expert, which has `rows`. Returns the first of them.
MIR_DEVICE u32 write_groups(const SortParams& p, u32 rows) {
  // One scan counts the rows in the high word, and the groups in the low one.
  const u32 groups = ceil_div(rows, p.group_rows);
  const Scan<u64> scan = block_scan(u64(ceil_div(rows, p.alignment) * p.alignment) << 32 | groups);
  const u32 first_row = scan.before >> 32;
  // An expert's groups are of like size: a very small one would spend its time on unpacking. Each takes
  // an even share of the aligned runs that are left, so the last and shortest run joins a large group.
  for (u32 done = 0, group = 0; group < groups; ++group) {
    const u32 size = min(ceil_div(rows - done, p.alignment) / (groups - group) * p.alignment, rows - done);
    p.groups[u32(scan.before) + group] = {threadIdx.x, first_row + done, size};
    done += size;
  }
  if (threadIdx.x == 0) *p.group_count = u32(scan.total);
  return first_row;
}
