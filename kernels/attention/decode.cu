// Attention for one new token of each sequence, with its norm, rotation, KV write and merge.
//
// A block serves one team of query heads over one split of a context, and its warps take the tiles
// in turn. Earlier keys and values do not depend on the previous kernel, so they load while it runs.
#include "decode_split.cuh"
#include "decode_stream.cuh"
#include "decode_warp.cuh"
#include "heads.cuh"

template <class Element, u32 kSize, u32 kMaxWarps>
struct DecodeBlock {
  using Warp = DecodeWarp<Element, kSize>;
  using Stream = TileStream<typename Warp::Tile, Warp::kKeys>;
  using Result = typename Warp::Result;
  static_assert(8 * sizeof(Result) <= Stream::kBytes, "a warp's results replace its ring");

  // The new token. Its key and value are used from here, which saves a trip through the L2 cache.
  struct Token {
    typename Warp::Query queries[8];
    Chunk key[Warp::kChunks], value[Warp::kChunks];
  };

  const DecodeParams& params;
  char* rings;

  const AttentionParams& p = params.attention;
  u32 head_teams = ceil_div(p.group, 8), teams = p.cache.heads * head_teams, team = blockIdx.x % teams;
  u32 kv_head = team / head_teams, first_in_group = team % head_teams * 8;
  u32 first_head = kv_head * p.group + first_in_group, heads = min(8, p.group - first_in_group);
  u32 warp_index = warp_id(), warps = blockDim.x / 32;
  Split split{p.batch, params.splitting, p.window, blockIdx.x / teams};

  MIR_DEVICE Result* results(u32 warp) const { return reinterpret_cast<Result*>(rings + warp * Stream::kBytes); }

  // The first warp of the first split brings the sinks in.
  MIR_DEVICE float2 sinks() const {
    const bool has_sinks = p.sinks != nullptr && split.number == 0 && warp_index == 0;
    auto sink = [&](u32 head) { return has_sinks && head < heads ? p.sinks[first_head + head] : -INFINITY; };
    return {sink(lane_id() % 4 * 2), sink(lane_id() % 4 * 2 + 1)};
  }

  MIR_DEVICE void prepare(Token& token, const RowHeads<kSize>& row, u32 slot) const {
    row.transform(slot, kIsFp8<Element>, [&](const HeadTask& task, const Pairs& pairs) {
      void* key_or_value = task.is_value ? token.value : token.key;
      void* target = task.is_query ? token.queries[task.index] : key_or_value;
      row.lanes.store(pairs, target, kSize, kIsFp8<Element> && !task.is_query);
    });
    __syncthreads();
  }

  // Puts `vector` in row `row` of the tile, if it has such a row.
  MIR_DEVICE static typename Warp::Tile with_row(typename Warp::Tile tile, u32 row, const Chunk* vector) {
    if (row >= Warp::kKeys) return tile;
    for (u32 chunk = lane_id(); chunk < Warp::kChunks; chunk += 32) store_shared(tile.at(row, chunk), vector[chunk]);
    __syncwarp();
    return tile;
  }

  MIR_DEVICE void attend() const {
    __shared__ Token token;
    const Span span = split.span(Warp::kKeys);
    const u32 position = split.sequence.length - 1, stride = warps * Warp::kKeys;
    const u32 first = span.begin + warp_index * Warp::kKeys;
    const bool has_new = p.heads.keys != nullptr && span.end > position;
    const CachedHead cached{p.cache, p.batch, split.sequence.first_page, kv_head};

    // Loads return in order, so all small ones go ahead of the keys and values.
    const Lookup new_page = cached.look_up(position, {0, has_new && first_in_group == 0 ? span.end : 0});
    Stream stream(cached, shared_address(results(warp_index)), {span.begin, span.end - has_new}, first, stride,
                  span.end);
    const float2 sink_pair = sinks();
    const RowHeads<kSize> row{p.heads, p.cache, split.sequence.first_row, position,
                              {first_head, first_head + heads}, {kv_head, kv_head + has_new}};
    if (!params.is_cache_settled) wait_for_previous_kernel();
    stream.start(first);

    Warp warp(sink_pair);
    prepare(token, row, cached.slot(new_page));
    warp.load_queries(token.queries, heads);
    for (u32 tile = first; tile < span.end; tile += stride) {
      const u32 new_row = has_new ? position - tile : Warp::kKeys;
      warp.score(with_row(stream.front(), new_row, token.key));
      stream.pop_keys(tile);
      warp.weigh(p.scale * kLog2e, span.end - tile);
      warp.accumulate(with_row(stream.front(), new_row, token.value));
      stream.pop_values(tile);
    }
    wait_for_all_copies();
    __syncwarp();
    warp.publish(results(warp_index), heads);
  }

  // Visits four elements at a time.
  template <class Visit>
  MIR_DEVICE void for_each_output(Visit visit) const {
#pragma unroll 1
    for (u32 i = threadIdx.x * 4; i < heads * kSize; i += blockDim.x * 4) {
      if (i % kSize < p.cache.value_size) visit(i / kSize, i % kSize);
    }
  }

  MIR_DEVICE bf16* output(u32 head) const {
    return p.output + (u64(split.sequence.first_row) * p.heads.query_heads + first_head + head) * p.cache.value_size;
  }

  // The first split's maximum and weight, two unused floats, and its values. A sequence has at most
  // twice as many splits as further ones.
  MIR_DEVICE float* partial(u32 head) const {
    const u32 place = team * min(p.group, 8) + head;
    return params.splitting.partials + 2 * split.earlier * partial_stride() + place * (p.cache.value_size + 4);
  }

  MIR_DEVICE u32 partial_stride() const { return teams * min(p.group, 8) * (p.cache.value_size + 4); }

  MIR_DEVICE void merge_warps() const {
    for_each_output([&](u32 head, u32 element) {
      const Partial total = Partial::merge<kMaxWarps>(warps, [&](u32 warp) {
        const Result& result = results(warp)[head];
        return Partial{result.max, result.weight, *reinterpret_cast<const float4*>(result.values + element)};
      });
      if (split.count == 1) return total.finish(output(head) + element, p.value_scale);
      float* target = partial(head) + split.number * partial_stride();
      *reinterpret_cast<float4*>(target + 4 + element) = total.values;
      if (element == 0) *reinterpret_cast<float2*>(target) = {total.max, total.weight};
    });
  }

  MIR_DEVICE void merge_splits() const {
    for_each_output([&](u32 head, u32 element) {
      const float* first = partial(head);
      const Partial total = Partial::merge<16>(split.count, [&](u32 number) {
        const float* source = first + number * partial_stride();
        const float2 softmax = __ldcg(reinterpret_cast<const float2*>(source));
        return Partial{softmax.x, softmax.y, __ldcg(reinterpret_cast<const float4*>(source + 4 + element))};
      });
      total.finish(output(head) + element, p.value_scale);
    });
  }

  MIR_DEVICE void run() const {
    // A kernel that never waits would let the next one overtake the previous one.
    if (split.count == 0 && blockIdx.x == 0) wait_for_previous_kernel();
    if (split.count == 0) return;
    attend();
    __syncthreads();
    merge_warps();
    if (split.count > 1 && arrives_last(params.splitting.arrivals + split.earlier * teams + team, split.count)) {
      merge_splits();
    }
  }
};

// A block takes at most half of the registers, so that it fits beside one of the previous kernel.
#define MIR_DECODE_KERNEL(ELEMENT, SIZE, MAX_WARPS)                        \
  extern "C" __global__ void __launch_bounds__(MAX_WARPS * 32, 2)          \
      decode_##ELEMENT##_##SIZE(const __grid_constant__ DecodeParams p) {  \
    extern __shared__ __align__(128) char rings[];                         \
    release_next_kernel();                                                 \
    DecodeBlock<ELEMENT, SIZE, MAX_WARPS>{p, rings}.run();                 \
    check_replay(p.attention.batch);                                       \
  }

#define MIR_DECODE(SIZE, MAX_WARPS) MIR_DECODE_KERNEL(bf16, SIZE, MAX_WARPS) MIR_DECODE_KERNEL(fp8, SIZE, MAX_WARPS)

MIR_DECODE(64, 8)
MIR_DECODE(128, 8)
MIR_DECODE(256, 4)
MIR_DECODE(512, 4)
