// Attention for one new token of each sequence, with its norm, rotation, KV write and merge.
//
// Grid x counts rows, KV heads, and teams of up to 8 query heads that share a KV head. Grid y
// splits a long context. Its length lives on the device, so splits that it does not need end at once.
#include "decode_warp.cuh"

template <u32 kSize, u32 kWarps>
struct DecodeBlock {
  using Warp = DecodeWarp<kSize>;
  static constexpr u32 kTile = 16, kRound = kWarps * kTile, kPrefetchedRounds = 4;
  static constexpr u32 kPartialStride = kSize + 4;

  const AttentionParams& p;

  u32 group = p.heads.query_heads / p.cache.heads, teams = ceil_div(group, 8);
  u32 row = blockIdx.x / teams / p.cache.heads, team = blockIdx.x % teams;
  Sequence sequence = p.batch.sequences[row];
  CachedHead cached{p.cache, p.batch, sequence.first_page, blockIdx.x / teams % p.cache.heads};
  u32 first_head = cached.head * group + team * 8, heads = min(8, group - team * 8);

  u32 position = sequence.length - 1, first_visible = window_begin(position, p.window);
  u32 share = split_length(sequence.length - first_visible, gridDim.y);
  u32 splits = ceil_div(sequence.length - first_visible, share);
  Span span = {first_visible + blockIdx.y * share, min(first_visible + (blockIdx.y + 1) * share, sequence.length)};

  // Lanes past the span repeat its last key: unused slots may hold NaN, which a weight of 0 keeps.
  MIR_DEVICE u32 slot_in(u32 tile) const { return cached.slot(min(tile + lane_id() % kTile, span.end - 1)); }

  MIR_DEVICE void prefetch(u32 first_tile) const {
    prefetch_vector(p.heads.query_norm.weight, p.cache.key_size);
    prefetch_vector(p.heads.key_norm.weight, p.cache.key_size);
#pragma unroll
    for (u32 round = 0; round < kPrefetchedRounds; ++round) {
      if (first_tile + round * kRound >= span.end) break;
      const u32 slot = slot_in(first_tile + round * kRound);
      const bool takes_key = lane_id() < kTile;
      const bf16* vector = takes_key ? cached.key(slot) : cached.value(slot);
      for (u32 i = 0; i < (takes_key ? p.cache.key_size : p.cache.value_size); i += 32) prefetch_to_l2(vector + i);
    }
  }

  // Puts the queries in shared memory. The last split also appends the new key and value; if a KV
  // head has several teams, each writes the same bytes.
  MIR_DEVICE void prepare(typename Warp::Queries& queries, const HeadRotor<kSize>& rotor, u32 slot,
                          bool appends) const {
    for (u32 task = warp_id(); task < heads + (appends ? 2 : 0); task += kWarps) {
      if (task < heads) {
        const bf16* query = query_of(p.heads, row, first_head + task, p.cache.key_size);
        rotor.apply(query, queries[task], p.cache.key_size, p.heads.query_norm);
      } else if (task == heads) {
        cached.append_key(p.heads, row, slot, rotor);
      } else {
        cached.append_value(p.heads, row, slot);
      }
    }
  }

  MIR_DEVICE void attend(float* warp_partials) const {
    __shared__ __align__(16) typename Warp::Queries queries;
    u32 tile = span.begin + warp_id() * kTile;
    u32 slot = slot_in(tile), next_slot = slot_in(tile + kRound);
    const u32 new_slot = cached.slot(position);
    const bool appends = p.heads.keys != nullptr && span.end == sequence.length && cached.can_write(position);
    const HeadRotor<kSize> rotor(p.heads.rotation, position);
    prefetch(tile);
    for (u32 i = threadIdx.x * 8; i < sizeof queries / 2; i += kWarps * 32 * 8) Chunk{}.store(&queries[0][0] + i);
    __syncthreads();
    wait_for_previous_kernel();

    // A tile is requested ahead of the queries, unless it holds the key that is about to be written.
    Warp warp(cached);
    const bool starts_early = tile + kTile <= position;
    if (tile < span.end && starts_early) warp.start(slot);
    prepare(queries, rotor, new_slot, appends);
    __syncthreads();
    if (tile < span.end && !starts_early) warp.start(slot);

    for (; tile < span.end; tile += kRound) {
      const u32 later_slot = slot_in(tile + 2 * kRound);
      warp.step(queries, p.scale * kLog2e, slot, span.end - tile, next_slot, tile + kRound < span.end);
      slot = next_slot, next_slot = later_slot;
    }
    warp.publish(warp_partials + warp_id() * heads * kPartialStride, heads, kPartialStride);
  }

  template <class Visit>
  MIR_DEVICE void for_each_output(Visit visit) const {
    for (u32 i = threadIdx.x; i < heads * kSize; i += kWarps * 32) {
      if (i % kSize < p.cache.value_size) visit(i / kSize, i % kSize);
    }
  }

  MIR_DEVICE u64 head_index(u32 head) const { return u64(row) * p.heads.query_heads + first_head + head; }

  MIR_DEVICE void finish(u32 head, u32 element, Partial total) const {
    p.output[head_index(head) * p.cache.value_size + element] = bf16(total.finish(p.sinks, first_head + head));
  }

  MIR_DEVICE float* split_partial(u32 head, u32 split) const {
    return p.partials + (head_index(head) * gridDim.y + split) * (p.cache.value_size + 2);
  }

  MIR_DEVICE void merge_warps(const float* warp_partials) const {
    for_each_output([&](u32 head, u32 element) {
      Partial total;
#pragma unroll
      for (u32 warp = 0; warp < kWarps; ++warp) {
        const float* part = warp_partials + (warp * heads + head) * kPartialStride;
        total.merge({part[kSize], part[kSize + 1], part[element]});
      }
      if (splits == 1) return finish(head, element, total);
      float* part = split_partial(head, blockIdx.y);
      part[2 + element] = total.value;
      if (element == 0) part[0] = total.max, part[1] = total.weight;
    });
  }

  // Whichever split ends last merges them all, in the order of their positions.
  MIR_DEVICE void merge_splits() const {
    __threadfence();
    __syncthreads();
    const bool is_last = threadIdx.x == 0 && atomicInc(p.arrivals + blockIdx.x, splits - 1) == splits - 1;
    if (!__syncthreads_or(is_last)) return;
    __threadfence();
    for_each_output([&](u32 head, u32 element) {
      Partial total;
#pragma unroll 8
      for (u32 split = 0; split < splits; ++split) {
        const float* part = split_partial(head, split);
        total.merge({__ldcg(part), __ldcg(part + 1), __ldcg(part + 2 + element)});
      }
      finish(head, element, total);
    });
  }

  MIR_DEVICE void run() const {
    extern __shared__ __align__(16) float warp_partials[];
    release_next_kernel();
    // A kernel that never waits would let the next one overtake the previous one.
    if (sequence.rows == 0 && blockIdx.x == 0) wait_for_previous_kernel();
    if (sequence.rows == 0 || blockIdx.y >= splits) return;
    attend(warp_partials);
    __syncthreads();
    merge_warps(warp_partials);
    if (splits > 1) merge_splits();
  }
};

#define MIR_DECODE(SIZE, WARPS, BLOCKS)                            \
  extern "C" __global__ void __launch_bounds__(WARPS * 32, BLOCKS) \
      decode_##SIZE(const __grid_constant__ AttentionParams p) {   \
    DecodeBlock<SIZE, WARPS>{p}.run();                             \
  }

MIR_DECODE(64, 8, 2)
MIR_DECODE(128, 8, 2)
MIR_DECODE(256, 8, 1)
MIR_DECODE(512, 4, 1)
