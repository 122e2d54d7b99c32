// Attention over latents that are already in their pages, for queries that have absorbed their keys'
// matrices. The kernel that does that lets these start only once the pages are written.
#include "../attention/decode_split.cuh"
#include "latent_block.cuh"

// What a block has to do. Its first key is a multiple of the tile.
struct LatentWork {
  Sequence sequence;
  u32 first_query;
  Span keys;
  bf16* results;
  float* log_weights;
};

MIR_DEVICE bf16* absorbed_of(const LatentParams& p, const Sequence& sequence) {
  return p.absorbed + u64(sequence.first_row) * p.queries.heads * p.cache.size;
}

template <class Element>
MIR_DEVICE void attend(const LatentParams& p, LatentWork work) {
  using Stream = LatentStream<Element>;
  static_assert(2 * Stream::kStageBytes + sizeof(LatentWarp::Exchange) == LATENT_SHARED_BYTES);
  extern __shared__ __align__(128) char memory[];
  auto& exchange = *reinterpret_cast<LatentWarp::Exchange*>(memory + 2 * Stream::kStageBytes);
  LatentWarp warp(p, work.sequence, work.first_query);
  const u32 end = min(work.keys.end, warp.end(work.first_query + kTile - 1));
  auto seen_by = [&](u32 query) { return Span{min(p.skipped, warp.end(query) - 1), min(end, warp.end(query))}; };
  const Span visible[2] = {seen_by(warp.query(0)), seen_by(warp.query(1))};

  Stream stream(p, work.sequence, {work.keys.begin, end}, shared_address(memory));
  stream.start(0);
  warp.load_queries();
  for (u32 tile = work.keys.begin, stage = 0; tile < end; tile += kTile, stage ^= 1) {
    stream.finish(stage);
    if (tile + kTile < end) stream.start(stage ^ 1);
    if (warp.has_queries()) warp.attend(stream.stage(stage), tile, visible, exchange);
  }
  if (warp.has_queries()) warp.store(work.results, work.log_weights);
}

static_assert(MAX_BATCH_WIDTH <= kTile / 2, "a last split has at least half a tile, of which every row must see a key");

// A block takes up to 32 queries of a sequence with few rows, over one split of its context.
template <class Element>
MIR_DEVICE void decode(const LatentParams& p) {
  const u32 queries = p.queries.heads * p.batch.width, teams = ceil_div(queries, kTile);
  if (threadIdx.x < p.cache.rotation.pairs) prefetch_to_l1(p.cache.rotation.frequencies + threadIdx.x);
  const Split split(p.batch, p.splitting, 0, blockIdx.x / teams);
  const u32 first_query = blockIdx.x % teams * kTile;
  if (split.count == 0 || first_query >= split.sequence.rows * p.queries.heads) return wait_for_previous_kernel();
  LatentWork work{split.sequence, first_query, split.span(kTile), absorbed_of(p, split.sequence)};
  if (split.count > 1) {
    const u32 first = (2 * split.earlier + split.number) * queries;
    work.results = p.parts + u64(first) * p.cache.size, work.log_weights = p.splitting.partials + first;
  }
  attend<Element>(p, work);
}

// A block takes 32 queries over all their keys. Later queries see more, so theirs come first.
template <class Element>
MIR_DEVICE void prefill(const LatentParams& p) {
  auto blocks_of = [&](const Sequence& s) {
    return s.rows >= p.min_rows && has_buffers(p.batch, s) ? ceil_div(s.rows * p.queries.heads, kTile) : 0;
  };
  const u32 count = sum_over_sequences(p.batch, p.batch.count, blocks_of), block = count - 1 - blockIdx.x;
  if (blockIdx.x >= count) return wait_for_previous_kernel();
  const Owner owner = find_owner(p.batch, block, blocks_of);
  const Sequence sequence = p.batch.sequences[owner.index];
  attend<Element>(p, {sequence, (block - owner.first) * kTile, {0, sequence.length}, absorbed_of(p, sequence)});
}

// With more registers, the merge could not start beside it, which costs a long context a twelfth of its step.
#define MIR_LATENT(PHASE, ELEMENT)                                         \
  extern "C" __global__ void __maxnreg__(216)                              \
      latent_##PHASE##_##ELEMENT(const __grid_constant__ LatentParams p) { \
    release_next_kernel();                                                 \
    PHASE<ELEMENT>(p);                                                     \
  }

MIR_LATENT(decode, bf16)
MIR_LATENT(decode, fp8)
MIR_LATENT(prefill, bf16)
MIR_LATENT(prefill, fp8)

// Eight elements of some splits' results, with weights that are relative to the largest.
struct Mixture {
  float top = kNoScore, weight = 0, values[8] = {};

  MIR_DEVICE void raise_to(float log_weight) {
    const float shrink = fast_exp2(top - fmaxf(top, log_weight));
    top = fmaxf(top, log_weight), weight *= shrink;
#pragma unroll
    for (float& value : values) value *= shrink;
  }

  MIR_DEVICE void add(float log_weight, const Chunk& part) {
    const float own = fast_exp2(log_weight - top);
    weight += own;
#pragma unroll
    for (u32 j = 0; j < 8; ++j) values[j] = fmaf(own, part[j], values[j]);
  }

  // With that of the lane whose id differs in `bit`.
  MIR_DEVICE void join_lane(u32 bit) {
    raise_to(__shfl_xor_sync(kAllLanes, top, bit));
    weight += __shfl_xor_sync(kAllLanes, weight, bit);
#pragma unroll
    for (float& value : values) value += __shfl_xor_sync(kAllLanes, value, bit);
  }
};

// The blocks along y share the results of a sequence whose context was split, which are too many for the
// last of its blocks to merge alone. Up to 8 lanes share the splits of eight elements, and their neighbours
// take the next elements, so that a warp reads whole sectors.
extern "C" __global__ void __launch_bounds__(LATENT_MERGE_THREADS) merge_latents(const __grid_constant__ LatentParams p) {
  constexpr u32 kBatch = 8;
  release_next_kernel();
  const Split split(p.batch, p.splitting, 0, blockIdx.x);
  wait_for_previous_kernel();
  if (split.count < 2) return;
  const u32 size = p.cache.size, queries = p.queries.heads * p.batch.width;
  const u32 chunks = split.sequence.rows * p.queries.heads * size / 8;
  const u32 shift = min(32 - __clz((split.count - 1) / kBatch), 3), width = 32 >> shift, way = lane_id() / width;
  const u32 warps = blockDim.x / 32;

  for (u32 first = (blockIdx.y * warps + warp_id()) * width; first < chunks; first += gridDim.y * warps * width) {
    const u32 chunk = first + lane_id() % width, element = min(chunk, chunks - 1) * 8;
    const u32 query = element / size;
    Mixture total;
#pragma unroll 1
    for (u32 number = way * kBatch; number < split.count; number += kBatch << shift) {
      float log_weights[kBatch], top = kNoScore;
      Chunk parts[kBatch];
#pragma unroll
      for (u32 i = 0; i < kBatch; ++i) {
        const u32 part = (2 * split.earlier + min(number + i, split.count - 1)) * queries;
        const float log_weight = __ldcg(p.splitting.partials + part + query);
        parts[i] = Chunk::load(p.parts + u64(part) * size + element);
        log_weights[i] = number + i < split.count ? log_weight : -INFINITY, top = fmaxf(top, log_weights[i]);
      }
      total.raise_to(top);
#pragma unroll
      for (u32 i = 0; i < kBatch; ++i) total.add(log_weights[i], parts[i]);
    }
    for (u32 bit = width; bit < 32; bit *= 2) total.join_lane(bit);
    const float factor = __fdividef(1, total.weight);
    const Chunk merged = Chunk::of([&](u32 j) { return total.values[j] * factor; });
    if (way == 0 && chunk < chunks) merged.store(absorbed_of(p, split.sequence) + element);
  }
}
