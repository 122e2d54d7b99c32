// Multiplies rows by the sigmoids of their gates, with a block for each row.
#include "params/rows.h"
#include "row.cuh"

extern "C" __global__ void __launch_bounds__(kThreads) gate_rows(const __grid_constant__ GateParams p) {
  release_next_kernel();
  wait_for_previous_kernel();
  const auto values = row_of(p.values, blockIdx.x, p.features);
  const Row<const bf16> gates{p.gates + u64(blockIdx.x) * p.gate_stride, p.features};
  for_each_chunk(p.features, [&](u32 first) {
    const Chunk old = values.load(first);
    const Chunk gate = p.is_shared ? Chunk::of([&](int) { return float(gates.values[0]); }) : gates.load(first);
    values.store(first, Chunk::of([&](int i) { return old[i] * sigmoid(gate[i]); }));
  });
}
