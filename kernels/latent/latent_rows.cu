// Brings latents into their pages, and out again for a prompt that is long enough to expand them.
#include "../rows/norm.cuh"
#include "latents.cuh"

// A block takes one row: it norms the start on to the queries, and stores the rest.
extern "C" __global__ void __launch_bounds__(kThreads) append_latents(const __grid_constant__ LatentAppendParams p) {
  const Latents& cache = p.cache;
  check_replay(p.batch);
  release_next_kernel();
  const u32 row = blockIdx.x;
  const Sequence sequence = sequence_of(p.batch, row);
  if (row - sequence.first_row >= sequence.rows) return wait_for_previous_kernel();
  const u32 position = sequence.length - sequence.rows + (row - sequence.first_row);
  const u32 slot = CachedHead{cache.pages, p.batch, sequence.first_page, 0}.slot(position);
  RowNorm query_norm(p.query_norm, p.query_size), norm(p.norm, cache.size);
  const PairRotor rotor(cache.rotation, lane_id(), position);
  wait_for_previous_kernel();

  const bf16* start = p.projections + u64(row) * (p.query_size + kept_size(cache));
  const HeldRow queries(start, 0, p.query_size), latent(start + p.query_size, 0, cache.size);
  const u32 pair = rotor.apply(start + p.query_size + cache.size);
  auto keep = [&](u32 first, const Chunk& chunk, float scale) {
    if (slot == kNoSlot) return;
    uint8_t* target = chunk_of(cache.pages, slot, first);
    if (cache.pages.element_bytes == 2) return chunk.store(reinterpret_cast<bf16*>(target));
    float largest = 0;
    const Chunk scaled = Chunk::of([&](u32 i) { return largest = fmaxf(largest, fabsf(chunk[i] / scale)), chunk[i] / scale; });
    if (largest > kLargestFp8 && p.overflow != nullptr) raise_fault(p.overflow, Fault::Overflow, position);
    *reinterpret_cast<uint2*>(target) = narrow(scaled);
  };
  const auto target = row_of(p.queries, row, p.query_size);
  query_norm.normalize<0>(queries, [&](u32 first, const Chunk& chunk) { target.store(first, chunk); });
  norm.normalize<1>(latent, [&](u32 first, const Chunk& chunk) { keep(first, chunk, cache.scale); });

  Chunk turned;
#pragma unroll
  for (u32 i = 0; i < 4; ++i) turned.words[i] = __shfl_sync(kAllLanes, pair, lane_id() * 4 + i);
  if (threadIdx.x * 8 < cache.turned_size) keep(cache.size + threadIdx.x * 8, turned, cache.turned_scale);
}

MIR_DEVICE void copy_token(const GatherParams& p, u32 token) {
  const Latents& cache = p.cache;
  const u32 slot = CachedHead{cache.pages, p.batch, p.expected.first_page, 0}.slot(p.begin + token);
  for (u32 first = lane_id() * 8; first < kept_size(cache); first += 32 * 8) {
    Chunk chunk = {};
    if (slot != kNoSlot && cache.pages.element_bytes == 2) {
      chunk = Chunk::load(reinterpret_cast<const bf16*>(chunk_of(cache.pages, slot, first)));
    } else if (slot != kNoSlot) {
      const Chunk codes = widen(*reinterpret_cast<const uint2*>(chunk_of(cache.pages, slot, first)));
      chunk = Chunk::of([&](u32 i) { return codes[i] * (first < cache.size ? cache.scale : cache.turned_scale); });
    }
    chunk.store(p.output + u64(token) * kept_size(cache) + first);
  }
}

// Each pair ends up side by side, as those of the keys are.
MIR_DEVICE void turn_queries(const GatherParams& p, u32 row, u32 position) {
  const PairRotor rotor(p.cache.rotation, lane_id(), position);
#pragma unroll 4
  for (u32 head = 0; head < p.queries.heads; ++head) {
    bf16* values = turning_part(p.queries, p.cache, row * p.queries.heads + head);
    const u32 pair = rotor.apply(values);
    __syncwarp();
    if (lane_id() < p.cache.rotation.pairs) reinterpret_cast<u32*>(values)[lane_id()] = pair;
  }
}

// A warp takes one token, and one of the sequence's rows.
extern "C" __global__ void __launch_bounds__(kThreads) gather_latents(const __grid_constant__ GatherParams p) {
  release_next_kernel();
  const u32 index = blockIdx.x * (kThreads / 32) + warp_id(), count = p.end - p.begin;
  const Sequence& sequence = p.expected;
  const Sequence now = p.batch.sequences[0];
  const bool is_expected = now.first_row == sequence.first_row && now.rows == sequence.rows &&
                           now.length == sequence.length && now.first_page == sequence.first_page;
  wait_for_previous_kernel();
  if (!is_expected) raise_fault(p.batch.fault, Fault::Replay, now.rows);
  if (index == 0) *p.stretch = {{1, sequence.rows, 0, 1}, {0, sequence.rows, count, 0}};
  if (index < count && is_expected) copy_token(p, index);
  if (index >= sequence.rows) return;

  const u32 row = sequence.first_row + index, position = sequence.length - sequence.rows + index;
  p.stretch_ends[index] = min(max(p.ends == nullptr ? 0 : p.ends[row], position + 1), p.end) - p.begin;
  if (p.queries.values != nullptr) turn_queries(p, row, position);
}

// A warp takes one query.
extern "C" __global__ void __launch_bounds__(kThreads) mix_attention(const __grid_constant__ MixParams p) {
  release_next_kernel();
  wait_for_previous_kernel();
  const u32 query = blockIdx.x * (kThreads / 32) + warp_id();
  if (query >= p.queries) return;
  const float earlier = p.log_weights[query], later = p.part_log_weights[query], top = fmaxf(earlier, later);
  const float kept = fast_exp2(earlier - top), added = fast_exp2(later - top);
  for (u32 first = lane_id() * 8; first < p.size; first += 32 * 8) {
    bf16* total = p.total + u64(query) * p.size + first;
    const Chunk old = Chunk::load(total), part = Chunk::load(p.part + u64(query) * p.size + first);
    Chunk::of([&](u32 i) { return __fdividef(old[i] * kept + part[i] * added, kept + added); }).store(total);
  }
  __syncwarp();
  if (lane_id() == 0) p.log_weights[query] = top + __log2f(kept + added);
}
