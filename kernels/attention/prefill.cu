// Causal attention for a ragged batch whose keys and values are already in their pages.
//
// A block takes consecutive queries of one sequence and KV head. Queries count through the heads
// of a token first, so any number of query heads shares each tile of keys. The values of a tile
// arrive while it is scored, and the next keys arrive while the values are summed.
#include "async_copy.cuh"
#include "heads.cuh"
#include "prefill_warp.cuh"

constexpr u32 kThreads = 128;

// Fills kRows rows of a tile from `source(row)`, with zeros after `count` elements.
template <u32 kRows, u32 kColumns, class Source>
MIR_DEVICE void fetch_rows(SharedTile<kColumns> tile, u32 count, Source source) {
  constexpr u32 kChunks = kColumns / 8;
  const u32 chunk = threadIdx.x % kChunks;
  const bool is_inside = chunk * 8 < count;
#pragma unroll
  for (u32 pass = 0; pass < kRows * kChunks / kThreads; ++pass) {
    const u32 row = pass * (kThreads / kChunks) + threadIdx.x / kChunks;
    copy_async(tile.at(row, chunk), source(row) + (is_inside ? chunk * 8 : 0), is_inside);
  }
  commit_copies();
}

// Values wider than kValueSize are divided along grid y, because the output must fit in registers.
template <u32 kKeySize, u32 kValueSize, u32 kRowTiles, u32 kKeys>
struct PrefillBlock {
  using Warp = PrefillWarp<kKeySize, kValueSize, kRowTiles, kKeys>;
  static constexpr u32 kQueries = kThreads / 32 * kRowTiles * 16;

  const AttentionParams& p;

  // Later queries see more keys, so their blocks start first.
  u32 group = p.heads.query_heads / p.cache.heads, block = (gridDim.x - 1 - blockIdx.x) / p.cache.heads;
  u32 index = find_index();
  Sequence sequence = p.batch.sequences[index];
  CachedHead cached{p.cache, p.batch, sequence.first_page, blockIdx.x % p.cache.heads};
  u32 first_query = (block - first_block(index)) * kQueries, first_value = blockIdx.y * kValueSize;

  MIR_DEVICE u32 first_block(u32 i) const {
    return first_query_block(i, p.batch.sequences[i].first_row * group, kQueries);
  }

  MIR_DEVICE u32 find_index() const {
    return find_sequence(p.batch, block, [&](u32 i) { return first_block(i); });
  }

  // Rows past the sequence's last query repeat it.
  MIR_DEVICE u32 query(u32 row) const { return min(first_query + row, sequence.rows * group - 1); }
  MIR_DEVICE u32 batch_row(u32 row) const { return sequence.first_row + query(row) / group; }
  MIR_DEVICE u32 head(u32 row) const { return cached.head * group + query(row) % group; }

  MIR_DEVICE Span visible(u32 row) const {
    const u32 position = sequence.length - sequence.rows + query(row) / group;
    return {window_begin(position, p.window), position + 1};
  }

  MIR_DEVICE void attend(Warp& warp) const {
    extern __shared__ __align__(128) char memory[];
    __shared__ u32 slots[2][kKeys];
    const SharedTile<kKeySize> queries{shared_address(memory)}, keys{queries.base + kQueries * kKeySize * 2};
    const SharedTile<kValueSize> values{keys.base + kKeys * kKeySize * 2};
    const Span first = visible(0), last = visible(kQueries - 1);

    // Keys that no query sees repeat one that some does: unused slots may hold NaN, which a weight
    // of 0 keeps.
    auto find_slot = [&](u32 tile) {
      return cached.slot(min(max(tile + threadIdx.x % kKeys, first.begin), last.end - 1));
    };
    auto fetch_keys = [&](u32 set) {
      fetch_rows<kKeys>(keys, p.cache.key_size, [&](u32 row) { return cached.key(slots[set][row]); });
    };

    u32 tile = first.begin / kKeys * kKeys;
    if (threadIdx.x < kKeys) slots[0][threadIdx.x] = find_slot(tile);
    __syncthreads();
    fetch_rows<kQueries>(queries, p.cache.key_size,
                         [&](u32 row) { return query_of(p.heads, batch_row(row), head(row), p.cache.key_size); });
    fetch_keys(0);

    for (u32 set = 0; tile < last.end; tile += kKeys, set ^= 1) {
      wait_for_copies<0>();
      __syncthreads();
      fetch_rows<kKeys>(values, p.cache.value_size - first_value,
                        [&](u32 row) { return cached.value(slots[set][row]) + first_value; });
      const u32 next_slot = find_slot(tile + kKeys);
      warp.score(queries, keys);
      if (threadIdx.x < kKeys) slots[set ^ 1][threadIdx.x] = next_slot;

      wait_for_copies<0>();
      __syncthreads();
      if (tile + kKeys < last.end) fetch_keys(set ^ 1);
      if (tile < last.begin || tile + kKeys > first.end) {
        warp.mask(tile, [&](u32 r) { return visible(Warp::block_row(r)); });
      }
      warp.weigh(p.scale * kLog2e);
      warp.accumulate(values);
    }
  }

  MIR_DEVICE void run() const {
    wait_for_previous_kernel();
    release_next_kernel();
    // The second test matters when a graph replays with a batch that outgrew its buffers.
    if (first_query >= sequence.rows * group || sequence.first_row + sequence.rows > p.batch.rows) return;
    Warp warp;
    attend(warp);
#pragma unroll
    for (u32 r = 0; r < Warp::kLaneRows; ++r) {
      const u32 row = Warp::block_row(r);
      const u64 index = u64(batch_row(row)) * p.heads.query_heads + head(row);
      const u32 count = query(row) == first_query + row ? p.cache.value_size - first_value : 0;
      warp.store(r, p.output + index * p.cache.value_size + first_value, count, p.sinks, head(row));
    }
  }
};

#define MIR_PREFILL(KEY_SIZE, VALUE_SIZE, ROW_TILES, KEYS)              \
  extern "C" __global__ void __launch_bounds__(kThreads, 2)             \
      prefill_##KEY_SIZE(const __grid_constant__ AttentionParams p) {   \
    PrefillBlock<KEY_SIZE, VALUE_SIZE, ROW_TILES, KEYS>{p}.run();       \
  }

MIR_PREFILL(64, 64, 2, 64)
MIR_PREFILL(128, 128, 2, 32)
MIR_PREFILL(256, 256, 1, 32)
MIR_PREFILL(512, 256, 1, 16)
