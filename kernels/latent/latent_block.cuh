// 32 absorbed queries against tiles of 32 latents, each of which is a key and a value at once.
//
// Four warps share 16 queries. Each has a quarter of the elements, of the queries and of their results,
// and they add up their scores through shared memory.
#pragma once

#include "../attention/softmax.cuh"
#include "latents.cuh"

constexpr u32 kThreads = 256, kTile = LATENT_TILE, kQuarter = LATENT_MAX_SIZE / 4;
using LatentTile = SharedTile<LATENT_MAX_SIZE + LATENT_MAX_TURNED>;

// Brings tiles into two stages. Eight threads share a token. FP8 waits in registers, and is widened on
// its way from there.
template <class Element>
class LatentStream {
 public:
  static constexpr u32 kStageBytes = kTile * LatentTile::kRowBytes, kPasses = LatentTile::kChunks / 8;

  // Keys outside `keys` read as zeros.
  MIR_DEVICE LatentStream(const LatentParams& p, const Sequence& sequence, Span keys, u32 memory)
      : cache_(p.cache), cached_{p.cache.pages, p.batch, sequence.first_page, 0}, keys_(keys), memory_(memory),
        next_(cached_.look_up(keys.begin + threadIdx.x / 8, keys)) {}

  MIR_DEVICE LatentTile stage(u32 number) const { return {memory_ + number * kStageBytes}; }

  // Starts the next tile's way into a stage that is free.
  MIR_DEVICE void start(u32 number) {
    const u32 slot = cached_.slot(next_);
    next_ = cached_.look_up(next_.position + kTile, keys_);
#pragma unroll
    for (u32 pass = 0; pass < kPasses; ++pass) {
      const u32 column = pass * 64 + threadIdx.x % 8 * 8;
      const bool is_turned = pass * 64 >= LATENT_MAX_SIZE;
      const u32 first = is_turned ? cache_.size + column - LATENT_MAX_SIZE : column;
      const bool is_kept = slot != kNoSlot && first < (is_turned ? kept_size(cache_) : cache_.size);
      const Source source{chunk_of(cache_.pages, slot, first), is_kept};
      if constexpr (kIsFp8<Element>) {
        codes_[pass] = source.load_codes();
      } else {
        source.copy_to(place(number, pass));
      }
    }
  }

  // The whole block waits for that tile, and for all reads of the other stage.
  MIR_DEVICE void finish(u32 number) const {
    if constexpr (kIsFp8<Element>) {
#pragma unroll
      for (u32 pass = 0; pass < kPasses; ++pass) store_shared(place(number, pass), widen(codes_[pass]));
    }
    wait_for_all_copies();
    __syncthreads();
  }

 private:
  MIR_DEVICE u32 place(u32 number, u32 pass) const { return stage(number).at(threadIdx.x / 8, threadIdx.x % 8) + pass * 128; }

  const Latents& cache_;
  CachedHead cached_;
  Span keys_;
  u32 memory_;
  Lookup next_;
  uint2 codes_[kPasses];
};

// The queries of a sequence count through the heads of a row first. Those past its last repeat it.
class LatentWarp {
 public:
  using Exchange = float4[kThreads / 32][kTile / 8][32];

  MIR_DEVICE LatentWarp(const LatentParams& p, const Sequence& sequence, u32 first_query)
      : p_(p), sequence_(sequence), first_(first_query + warp_id() / 4 * 16) {}

  MIR_DEVICE bool has_queries() const { return first_ < count(); }

  // The keys that a query sees end here. The bounds keep any list of ends within the sequence's pages.
  MIR_DEVICE u32 end(u32 query) const {
    const u32 row = min(query, count() - 1) / p_.queries.heads, next = sequence_.length - sequence_.rows + row + 1;
    return p_.ends == nullptr ? next : min(max(p_.ends[sequence_.first_row + row], next), sequence_.length);
  }

  // Waits for the previous kernel.
  MIR_DEVICE void load_queries() {
    const u32 t = lane_id() % 4, size = p_.cache.size;
    auto rotor = [&](u32 i) {
      const u32 position = sequence_.length - sequence_.rows + query(i % 2) / p_.queries.heads;
      return PairRotor(p_.cache.rotation, quarter_ * 8 + i / 2 * 4 + t, position);
    };
    const PairRotor rotors[4] = {rotor(0), rotor(1), rotor(2), rotor(3)};
    wait_for_previous_kernel();
#pragma unroll
    for (u32 i = 0; i < kSteps * 4; ++i) {
      const u32 column = quarter_ * kQuarter + i / 2 * 8 + t * 2;
      const bf16* source = p_.absorbed + u64(in_batch(i % 2)) * size + column;
      queries_[i / 4].words[i % 4] = column < size ? *reinterpret_cast<const u32*>(source) : 0;
    }
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
      const bf16* values = turning_part(p_.queries, p_.cache, in_batch(i % 2));
      queries_[kSteps].words[i] = rotors[i].apply(values, p_.cache.turned_scale / p_.cache.scale);
    }
  }

  // Takes in the tile whose first key is `first_key`. Each query sees up to its entry of `visible`.
  MIR_DEVICE void attend(LatentTile tile, u32 first_key, const Span (&visible)[2], Exchange& exchange) {
    Sums scores[kTile / 8] = {};
#pragma unroll
    for (u32 i = 0; i < (kSteps + 1) * 2; ++i) {
      const u32 step = i / 2, column = step < kSteps ? quarter_ * kSteps + step : 4 * kSteps + quarter_;
      const Fragment keys = tile.load_b(i % 2, column);
      mma(scores[i % 2 * 2], queries_[step], keys, 0), mma(scores[i % 2 * 2 + 1], queries_[step], keys, 1);
    }
    add_quarters(scores, exchange);
    RunningSoftmax::mask(scores, first_key, visible);
    softmax_.weigh(scores, p_.scale * p_.cache.scale * kLog2e);
    softmax_.rescale(output_);
#pragma unroll
    for (u32 k = 0; k < kTile / 16; ++k) {
      const Fragment weights = RunningSoftmax::operand(scores, k);
#pragma unroll
      for (u32 step = 0; step < kSteps; ++step) {
        const Fragment values = tile.load_b_transposed(k, quarter_ * kSteps + step);
        mma(output_[2 * step], weights, values, 0), mma(output_[2 * step + 1], weights, values, 1);
      }
    }
  }

  // Writes each query's weighted latents to its place in `results`, and its log weight to any `log_weights`.
  MIR_DEVICE void store(bf16* results, float* log_weights) const {
    const u32 size = p_.cache.size, first = min(quarter_ * kQuarter, size);
#pragma unroll
    for (u32 r = 0; r < 2; ++r) {
      const bool is_own = query(r) == first_ + r * 8 + lane_id() / 4;
      softmax_.store(output_, r, results + u64(query(r)) * size + first, is_own ? size - first : 0, -INFINITY, p_.cache.scale);
      const float log_weight = softmax_.log_weight(r);
      if (log_weights != nullptr && is_own && quarter_ == 0) log_weights[query(r)] = log_weight;
    }
  }

  // The lane's first or second query.
  MIR_DEVICE u32 query(u32 r) const { return min(first_ + r * 8 + lane_id() / 4, count() - 1); }

 private:
  static constexpr u32 kSteps = kQuarter / 16;

  MIR_DEVICE u32 count() const { return sequence_.rows * p_.queries.heads; }
  MIR_DEVICE u32 in_batch(u32 r) const { return sequence_.first_row * p_.queries.heads + query(r); }

  // All four warps add in one order, so they agree to the bit.
  MIR_DEVICE void add_quarters(Sums (&scores)[kTile / 8], Exchange& exchange) const {
#pragma unroll
    for (u32 set = 0; set < kTile / 8; ++set) {
      exchange[warp_][set][lane_id()] = {scores[set][0], scores[set][1], scores[set][2], scores[set][3]};
    }
    sync_threads(1 + warp_ / 4, 128);
#pragma unroll
    for (u32 i = 0; i < kTile / 8 * 4; ++i) {
      const float4 part = exchange[warp_ / 4 * 4 + i % 4][i / 4][lane_id()];
      const float parts[4] = {part.x, part.y, part.z, part.w};
#pragma unroll
      for (u32 j = 0; j < 4; ++j) scores[i / 4][j] = i % 4 == 0 ? parts[j] : scores[i / 4][j] + parts[j];
    }
  }

  const LatentParams& p_;
  const Sequence& sequence_;
  u32 first_, warp_ = warp_id(), quarter_ = warp_ % 4;
  Fragment queries_[kSteps + 1];
  Sums output_[kQuarter / 8] = {};
  RunningSoftmax softmax_;
};
