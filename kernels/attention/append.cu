// Rotation on its own, and rotation with the KV write ahead of prefill attention.
// A block takes one row, and each warp reuses that position's angles for several heads.
#include "heads.cuh"

constexpr u32 kWarps = 8;

extern "C" __global__ void __launch_bounds__(kWarps * 32) rope(const __grid_constant__ RopeParams p) {
  wait_for_previous_kernel();
  const HeadRotor<512> rotor(p.rotation, p.positions[blockIdx.x]);
  for (u32 head = warp_id(); head < p.heads; head += kWarps) {
    const u64 first = (u64(blockIdx.x) * p.heads + head) * p.head_size;
    rotor.apply(p.input + first, p.output + first, p.head_size, Norm{});
  }
}

// Rotates the queries in place, and writes keys and values to their pages.
template <u32 kSize>
MIR_DEVICE void append(const AppendParams& p) {
  const u32 row = blockIdx.x;
  const Sequence* sequences = p.batch.sequences;
  const Sequence sequence = sequences[find_sequence(p.batch, row, [&](u32 i) { return sequences[i].first_row; })];
  if (row - sequence.first_row >= sequence.rows) return wait_for_previous_kernel();
  const u32 position = sequence.length - sequence.rows + (row - sequence.first_row);
  const HeadRotor<kSize> rotor(p.heads.rotation, position);
  release_next_kernel();
  wait_for_previous_kernel();

  for (u32 head = warp_id(); head < p.cache.heads; head += kWarps) {
    const CachedHead cached{p.cache, p.batch, sequence.first_page, head};
    const u32 slot = cached.slot(position);
    if (!cached.can_write(position)) break;
    cached.append_value(p.heads, row, slot);
    cached.append_key(p.heads, row, slot, rotor);
  }
  for (u32 head = warp_id(); head < p.heads.query_heads; head += kWarps) {
    bf16* query = query_of(p.heads, row, head, p.cache.key_size);
    rotor.apply(query, query, p.cache.key_size, p.heads.query_norm);
  }
}

#define MIR_APPEND(SIZE)                                                                                       \
  extern "C" __global__ void __launch_bounds__(kWarps * 32) append_##SIZE(const __grid_constant__ AppendParams p) { \
    append<SIZE>(p);                                                                                           \
  }

MIR_APPEND(64)
MIR_APPEND(128)
MIR_APPEND(256)
MIR_APPEND(512)
