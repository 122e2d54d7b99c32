// One warp's share of prefill attention: kRowTiles x 16 queries against tiles of kKeys keys.
#pragma once

#include "softmax.cuh"

template <u32 kKeySize, u32 kValueSize, u32 kRowTiles, u32 kKeys>
class PrefillWarp {
 public:
  MIR_DEVICE void score(SharedTile<kKeySize> queries, SharedTile<kKeySize> keys) {
    memset(scores_, 0, sizeof scores_);
#pragma unroll
    for (u32 k = 0; k < kKeySize / 16; ++k) {
      Fragment a[kRowTiles];
#pragma unroll
      for (u32 m = 0; m < kRowTiles; ++m) a[m] = queries.load_a(row_tile(m), k);
#pragma unroll
      for (u32 n = 0; n < kKeys / 16; ++n) multiply(scores_, n, a, keys.load_b(n, k));
    }
  }

  template <class Block>
  MIR_DEVICE void mask(const Block& block, u32 first_key) {
#pragma unroll
    for (u32 m = 0; m < kRowTiles; ++m) {
      const u32 row = row_tile(m) * 16 + lane_id() / 4;
      RunningSoftmax::mask(scores_[m], first_key, {block.visible(row), block.visible(row + 8)});
    }
  }

  MIR_DEVICE void accumulate(float scale, SharedTile<kValueSize> values) {
#pragma unroll
    for (u32 m = 0; m < kRowTiles; ++m) softmax_[m].weigh(scores_[m], scale), softmax_[m].rescale(output_[m]);
#pragma unroll
    for (u32 k = 0; k < kKeys / 16; ++k) {
      Fragment a[kRowTiles];
#pragma unroll
      for (u32 m = 0; m < kRowTiles; ++m) a[m] = RunningSoftmax::operand(scores_[m], k);
#pragma unroll
      for (u32 n = 0; n < kValueSize / 16; ++n) multiply(output_, n, a, values.load_b_transposed(k, n));
    }
  }

  template <class Block>
  MIR_DEVICE void store(const Block& block, u32 first_value) const {
#pragma unroll
    for (u32 m = 0; m < kRowTiles; ++m) block.store(row_tile(m) * 16, softmax_[m], output_[m], first_value);
  }

 private:
  MIR_DEVICE static u32 row_tile(u32 m) { return threadIdx.x / 32 * kRowTiles + m; }

  template <u32 kSets>
  MIR_DEVICE static void multiply(Sums (&sums)[kRowTiles][kSets], u32 n, const Fragment (&a)[kRowTiles],
                                  const Fragment& b) {
#pragma unroll
    for (u32 i = 0; i < kRowTiles * 2; ++i) mma(sums[i / 2][2 * n + i % 2], a[i / 2], b, i % 2);
  }

  Sums scores_[kRowTiles][kKeys / 8];
  Sums output_[kRowTiles][kValueSize / 8] = {};
  RunningSoftmax softmax_[kRowTiles];
};
