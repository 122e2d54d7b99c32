// One warp's share of prefill attention: kRowTiles x 16 queries against tiles of kKeys keys.
#pragma once

#include "mma.cuh"
#include "softmax.cuh"

template <u32 kKeySize, u32 kValueSize, u32 kRowTiles, u32 kKeys>
class PrefillWarp {
 public:
  // A lane holds two queries of each row tile. This is the place of its r-th in the block.
  static constexpr u32 kLaneRows = 2 * kRowTiles;
  MIR_DEVICE static u32 block_row(u32 r) { return threadIdx.x / 32 * kRowTiles * 16 + r * 8 + lane_id() / 4; }

  MIR_DEVICE void score(SharedTile<kKeySize> queries, SharedTile<kKeySize> keys) {
    for_each_score([](float& score, u32, u32) { score = 0; });
#pragma unroll
    for (u32 k = 0; k < kKeySize / 16; ++k) {
      Fragment a[kRowTiles];
#pragma unroll
      for (u32 m = 0; m < kRowTiles; ++m) a[m] = queries.load_a(threadIdx.x / 32 * kRowTiles + m, k);
#pragma unroll
      for (u32 n = 0; n < kKeys / 16; ++n) multiply(scores_, n, a, keys.load_b(n, k));
    }
  }

  // Hides the keys of the tile at `first_key` that lie outside `visible(r)`.
  template <class Visible>
  MIR_DEVICE void mask(u32 first_key, Visible visible) {
    Span spans[kLaneRows];
#pragma unroll
    for (u32 r = 0; r < kLaneRows; ++r) spans[r] = visible(r);
    for_each_score([&](float& score, u32 r, u32 key) {
      if (first_key + key < spans[r].begin || first_key + key >= spans[r].end) score = -INFINITY;
    });
  }

  // Turns the scores into weights, and folds them into the running softmax. `scale` is positive.
  MIR_DEVICE void weigh(float scale) {
    float top[kLaneRows];
#pragma unroll
    for (float& value : top) value = -INFINITY;
    for_each_score([&](float& score, u32 r, u32) { top[r] = fmaxf(top[r], score); });
#pragma unroll
    for (u32 r = 0; r < kLaneRows; ++r) {
      top[r] = fmaxf(rows_[r].max, lanes_max<1, 2>(top[r]) * scale);
      const float shrink = fast_exp2(rows_[r].max - top[r]);
      rows_[r].max = top[r], rows_[r].weight *= shrink;
#pragma unroll
      for (Sums& sums : output_[r / 2]) sums[r % 2 * 2] *= shrink, sums[r % 2 * 2 + 1] *= shrink;
    }
    for_each_score([&](float& score, u32 r, u32) {
      score = fast_exp2(score * scale - top[r]);
      rows_[r].weight += score;
    });
  }

  // Two neighbouring sets of sums have the layout of one A operand, so weights stay in registers.
  MIR_DEVICE void accumulate(SharedTile<kValueSize> values) {
#pragma unroll
    for (u32 k = 0; k < kKeys / 16; ++k) {
      Fragment a[kRowTiles];
#pragma unroll
      for (u32 i = 0; i < kRowTiles * 4; ++i) {
        const Sums& weights = scores_[i / 4][2 * k + i % 4 / 2];
        a[i / 4].words[i % 4] = pack_bf16(weights[i % 2 * 2], weights[i % 2 * 2 + 1]);
      }
#pragma unroll
      for (u32 n = 0; n < kValueSize / 16; ++n) multiply(output_, n, a, values.load_b_transposed(k, n));
    }
  }

  // Writes the first `count` elements of the lane's r-th query. All lanes must call it.
  MIR_DEVICE void store(u32 r, bf16* target, u32 count, const float* sinks, u32 head) const {
    const float factor = Partial{rows_[r].max, lanes_sum<1, 2>(rows_[r].weight), 1}.finish(sinks, head);
#pragma unroll
    for (u32 n = 0; n < kValueSize / 8; ++n) {
      const float* pair = output_[r / 2][n] + r % 2 * 2;
      if (n * 8 < count)
        reinterpret_cast<u32*>(target)[n * 4 + lane_id() % 4] = pack_bf16(pair[0] * factor, pair[1] * factor);
    }
  }

 private:
  template <u32 kSets>
  MIR_DEVICE static void multiply(Sums (&sums)[kRowTiles][kSets], u32 n, const Fragment (&a)[kRowTiles],
                                  const Fragment& b) {
#pragma unroll
    for (u32 i = 0; i < kRowTiles * 2; ++i) mma(sums[i / 2][2 * n + i % 2], a[i / 2], b, i % 2);
  }

  // Visits each score of this lane with the number of its query and of its key in the tile.
  template <class Visit>
  MIR_DEVICE void for_each_score(Visit visit) {
#pragma unroll
    for (u32 r = 0; r < kLaneRows; ++r) {
#pragma unroll
      for (u32 i = 0; i < kKeys / 4; ++i) {
        visit(scores_[r / 2][i / 2][r % 2 * 2 + i % 2], r, i / 2 * 8 + lane_id() % 4 * 2 + i % 2);
      }
    }
  }

  Sums scores_[kRowTiles][kKeys / 8];
  Sums output_[kRowTiles][kValueSize / 8] = {};
  Partial rows_[kLaneRows];
};
