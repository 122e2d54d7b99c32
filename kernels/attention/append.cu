// Rotation on its own, and rotation with the KV write ahead of prefill attention.
// A block takes one row, 16 heads at a time, and each lane reuses its angles for several heads.
#include "heads.cuh"
#include "sequences.cuh"

extern "C" __global__ void __launch_bounds__(256) rope(const __grid_constant__ RopeParams p) {
  wait_for_previous_kernel();
  const HeadLanes<512> lanes(p.rotation, p.head_size % 8 == 0 && are_aligned(p.input, p.output));
  const HeadRotor<512> rotor(Frequencies<512>(p.rotation), p.positions[blockIdx.x]);
  for (u32 head = warp_id(); head < p.heads; head += blockDim.x / 32) {
    const u64 first = (u64(blockIdx.x) * p.heads + head) * p.head_size;
    lanes.store(rotor.apply(lanes.load(p.input + first, p.head_size), {}), p.output + first, p.head_size);
  }
}

// Rotates any queries in place, and writes any keys and values to their pages.
template <u32 kSize>
MIR_DEVICE void append(const AppendParams& p) {
  check_replay(p.batch);
  const u32 row = blockIdx.x, kv_heads = p.heads.keys == nullptr ? 0 : p.cache.heads;
  const Sequence sequence = sequence_of(p.batch, row);
  if (row - sequence.first_row >= sequence.rows) return wait_for_previous_kernel();
  const u32 position = sequence.length - sequence.rows + (row - sequence.first_row);
  const RowHeads<kSize> heads{p.heads, p.cache, row, position, {0, p.heads.query_heads}, {0, kv_heads}};
  const u32 first_slot = CachedHead{p.cache, p.batch, sequence.first_page, 0}.slot(position);
  release_next_kernel();
  heads.transform(first_slot, p.cache.element_bytes == 1, [&](const HeadTask& task, const Pairs& pairs) {
    if (task.is_query) heads.lanes.store(pairs, const_cast<bf16*>(task.source), p.cache.key_size);
  });
}

#define MIR_APPEND(SIZE)                                                                                    \
  extern "C" __global__ void __launch_bounds__(SIZE) append_##SIZE(const __grid_constant__ AppendParams p) { \
    append<SIZE>(p);                                                                                        \
  }

MIR_APPEND(64)
MIR_APPEND(128)
MIR_APPEND(256)
MIR_APPEND(512)
