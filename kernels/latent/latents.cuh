// Where a token's latent lies in the pages, and how the rest of a query or a key turns.
#pragma once

#include "../attention/cache.cuh"
#include "../attention/sequences.cuh"
#include "params/latent.h"

MIR_DEVICE u32 kept_size(const Latents& cache) { return cache.size + cache.turned_size; }

// The chunk of a slot that starts at element `first`.
MIR_DEVICE uint8_t* chunk_of(const KvPages& pages, u32 slot, u32 first) {
  const bool is_value = first >= pages.key_size;
  const u64 element = u64(slot) * pages.key_size + first - (is_value ? pages.key_size : 0);
  return (is_value ? pages.values : pages.keys) + element * pages.element_bytes;
}

// One pair's angle at a position. A pair past the last has none.
class PairRotor {
 public:
  MIR_DEVICE PairRotor(const Rotation& rotation, u32 pair, u32 position) : is_pair_(pair < rotation.pairs) {
    const float angle = is_pair_ ? reduce_angle(__fmul_rn(float(position), rotation.frequencies[pair])) : 0;
    turn_ = {__cosf(angle) * rotation.amplitude, __sinf(angle) * rotation.amplitude};
    first_ = rotation.is_interleaved ? 2 * pair : pair, apart_ = rotation.is_interleaved ? 1 : rotation.pairs;
  }

  // The turned pair of `values`, times a power of two.
  MIR_DEVICE u32 apply(const bf16* values, float factor = 1) const {
    if (!is_pair_) return 0;
    const float x = float(values[first_]) * factor, y = float(values[first_ + apart_]) * factor;
    return pack_bf16(fmaf(x, turn_.x, __fmul_rn(-y, turn_.y)), fmaf(y, turn_.x, __fmul_rn(x, turn_.y)));
  }

 private:
  float2 turn_;
  u32 first_, apart_;
  bool is_pair_;
};

// The part that turns, of query number `query` of the batch.
MIR_DEVICE bf16* turning_part(const LatentQueries& queries, const Latents& cache, u32 query) {
  return queries.values + u64(query) * (queries.plain_size + cache.turned_size) + queries.plain_size;
}
