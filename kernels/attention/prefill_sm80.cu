// Attention for a ragged batch whose keys and values are already in their pages.
//
// The values of a tile arrive while it is scored, and the next keys arrive while the values are summed.
#include "prefill_warp.cuh"
#include "query_block.cuh"

constexpr u32 kThreads = 128;

// The block visits each chunk of kRows rows, as `visit(row, chunk, number of the visit)`.
template <u32 kRows, u32 kColumns, class Visit>
MIR_DEVICE void for_each_chunk(Visit visit) {
  constexpr u32 kChunks = kColumns / 8;
#pragma unroll
  for (u32 pass = 0; pass < kRows * kChunks / kThreads; ++pass) {
    visit(pass * (kThreads / kChunks) + threadIdx.x / kChunks, threadIdx.x % kChunks, pass);
  }
}

// Fills a tile from element `first` of each slot's vector on. FP8 is widened on the way.
template <class Element, u32 kRows, u32 kColumns>
MIR_DEVICE void fetch(SharedTile<kColumns> tile, Vectors vectors, const u32 (&slots)[kRows], u32 first) {
  uint2 codes[kRows * kColumns / 8 / kThreads];
  for_each_chunk<kRows, kColumns>([&](u32 row, u32 chunk, u32 i) {
    const Source source = vectors.source(slots[row], (first + chunk * 8) * sizeof(Element));
    if constexpr (kIsFp8<Element>) {
      codes[i] = source.load_codes();
    } else {
      source.copy_to(tile.at(row, chunk));
    }
  });
  if constexpr (kIsFp8<Element>) {
    for_each_chunk<kRows, kColumns>(
        [&](u32 row, u32 chunk, u32 i) { store_shared(tile.at(row, chunk), widen(codes[i])); });
  }
}

// Waits for the queries, and makes them fit keys that are stored spread.
template <u32 kRows, u32 kSize>
MIR_DEVICE void spread_queries(SharedTile<kSize> queries) {
  constexpr u32 kLanes = HeadLanes<kSize>::kCount;
  const HeadLanes<kSize> lanes(Rotation{});
  wait_for_all_copies();
  __syncthreads();
#pragma unroll 1
  for (u32 row = threadIdx.x / kLanes; row < kRows; row += kThreads / kLanes) {
    const u32 low = queries.at(row, lanes.chunk(0)), high = queries.at(row, lanes.chunk(1));
    const Pairs pairs = spread(lanes, {load_chunk(low), load_chunk(high)});
    store_shared(low, pairs.halves[0]), store_shared(high, pairs.halves[1]);
  }
}

// Values wider than kValueSize are divided along grid y, because the output must fit in registers.
template <class Element, u32 kKeySize, u32 kValueSize, u32 kRowTiles, u32 kKeys>
MIR_DEVICE void prefill(const PrefillParams& params) {
  constexpr u32 kQueries = kThreads / 32 * kRowTiles * 16;
  extern __shared__ __align__(128) char memory[];
  __shared__ u32 slots[2][kKeys];
  const SharedTile<kKeySize> queries{shared_address(memory)}, keys{queries.base + kQueries * kKeySize * 2};
  const SharedTile<kValueSize> values{keys.base + kKeys * kKeySize * 2};
  const AttentionParams& p = params.attention;

  const u32 count = QueryBlock<kQueries>::count(params, TakenSequences{params}), first_value = blockIdx.y * kValueSize;
  check_replay(p.batch);
  wait_and_release();
  if (blockIdx.x >= count) return;
  const QueryBlock<kQueries> block(params, TakenSequences{params}, blockIdx.x, count);
  const Span any = block.visible_to_any(), all = block.visible_to_all();
  const CachedHead cached = block.cached();

  u32 tile = any.begin / kKeys * kKeys;
  if (threadIdx.x < kKeys) slots[0][threadIdx.x] = cached.slot(cached.look_up(tile + threadIdx.x, any));
  __syncthreads();
  for_each_chunk<kQueries, kKeySize>([&](u32 row, u32 chunk, u32) {
    block.source(row, chunk * 16).copy_to(queries.at(row, chunk));
  });
  fetch<Element>(keys, Vectors::keys(p.cache), slots[0], 0);
  if (kIsFp8<Element> && p.heads.spreads) spread_queries<kQueries>(queries);

  PrefillWarp<kKeySize, kValueSize, kRowTiles, kKeys> warp;
  for (u32 set = 0; tile < any.end; tile += kKeys, set ^= 1) {
    wait_for_all_copies();
    __syncthreads();
    fetch<Element>(values, Vectors::values(p.cache), slots[set], first_value);
    const Lookup next = cached.look_up(tile + kKeys + threadIdx.x % kKeys, any);
    warp.score(queries, keys);
    if (threadIdx.x < kKeys) slots[set ^ 1][threadIdx.x] = cached.slot(next);

    wait_for_all_copies();
    __syncthreads();
    if (tile + kKeys < any.end) fetch<Element>(keys, Vectors::keys(p.cache), slots[set ^ 1], 0);
    if (tile < all.begin || tile + kKeys > all.end) warp.mask(block, tile);
    warp.accumulate(p.scale * kLog2e, values);
  }
  warp.store(block, first_value);
}

#define MIR_PREFILL_KERNEL(ELEMENT, SIZE, ...)                               \
  extern "C" __global__ void __launch_bounds__(kThreads, 2)                  \
      prefill_##ELEMENT##_##SIZE(const __grid_constant__ PrefillParams p) {  \
    prefill<ELEMENT, SIZE, __VA_ARGS__>(p);                                  \
  }

#define MIR_PREFILL(KEY_SIZE, VALUE_SIZE, ROW_TILES, KEYS)        \
  MIR_PREFILL_KERNEL(bf16, KEY_SIZE, VALUE_SIZE, ROW_TILES, KEYS) \
  MIR_PREFILL_KERNEL(fp8, KEY_SIZE, VALUE_SIZE, ROW_TILES, KEYS)

MIR_PREFILL(64, 64, 2, 64)
MIR_PREFILL(128, 128, 2, 32)
MIR_PREFILL(256, 256, 1, 32)
MIR_PREFILL(512, 256, 1, 16)
