// One warp's arithmetic in decode attention: up to 8 queries against kTiles tiles of keys at a time.
//
// Keys and values take the MMA's wide side, and the queries its narrow side. FP8 is widened in
// registers, in whichever order of elements the loads of 16-bit matrices leave it.
#pragma once

#include "decode_stream.cuh"
#include "softmax.cuh"

template <class Element, u32 kSize, u32 kTiles>
class DecodeWarp {
 public:
  static constexpr u32 kChunks = kSize * sizeof(Element) / 16, kKeys = kChunks <= 8 ? 32 : 16;
  using Tile = Panels<kKeys, (kChunks + 7) / 8>;
  // Each tile lies in the ring of another warp.
  using Stream = TileStream<Tile, kKeys>;

  // The padding of both keeps the lanes' accesses free of bank conflicts.
  using Query = bf16[kSize + 8];
  struct alignas(16) Result {
    float values[kSize], max, weight;
  };

  // `sinks` are those of the lane's two queries. A sink takes part in the softmax, but has no value.
  MIR_DEVICE explicit DecodeWarp(float2 sinks) {
#pragma unroll
    for (u32 h = 0; h < 2; ++h) {
      const float sink = (h == 0 ? sinks.x : sinks.y) * kLog2e;
      max_[h] = fmaxf(sink, kNoScore), weight_[h] = lane_id() < 4 ? fast_exp2(sink - max_[h]) : 0;
    }
  }

  MIR_DEVICE void load_queries(const Query* queries, u32 count) {
    const u32* words = reinterpret_cast<const u32*>(queries[min(lane_id() / 4, count - 1)]);
    const u32 t = lane_id() % 4;
#pragma unroll
    for (u32 k = 0; k < kSize / 16; ++k, words += 8) {
      queries_[k] = kIsFp8<Element> ? uint2{words[2 * t], words[2 * t + 1]} : uint2{words[t], words[t + 4]};
    }
  }

  // Scores have keys for rows and queries for columns. For one tile, two sums halve the chain of dependent products.
  MIR_DEVICE void score(Tile keys) {
    constexpr u32 kChains = kTiles == 1 ? 2 : 1;
    Sums sums[kRowTiles][kChains] = {};
    for_each_corner(keys, [&](u32 address, u32 m, u32 j) {
      const Fragment f = load_matrices(address);
      if constexpr (kIsFp8<Element>) {
#pragma unroll
        for (u32 c = 0; c < 2; ++c) {
          const u32 upper = f.words[2 * c], lower = f.words[2 * c + 1];
          const Fragment a = {widen_pair<0, 1>(upper), widen_pair<0, 1>(lower), widen_pair<2, 3>(upper),
                              widen_pair<2, 3>(lower)};
          mma(sums[m][c % kChains], a, queries_[2 * j + c].x, queries_[2 * j + c].y);
        }
      } else {
        mma(sums[m][j % kChains], f, queries_[j].x, queries_[j].y);
      }
    });
#pragma unroll
    for (u32 i = 0; i < kRowTiles * 4; ++i) {
      scores_[i / 4][i % 4] = sums[i / 4][0][i % 4];
      if constexpr (kChains == 2) scores_[i / 4][i % 4] += sums[i / 4][1][i % 4];
    }
  }

  // Folds the scores into the running softmax, where the lane's query h `sees(h, key of the tiles)`.
  template <class Sees>
  MIR_DEVICE void weigh(float scale, Sees sees) {
#pragma unroll
    for (u32 h = 0; h < 2; ++h) {
      float top = max_[h];
      for_each_score(h, [&](float& score, u32 key) {
        score = sees(h, key) ? score * scale : -INFINITY;
        top = fmaxf(top, score);
      });
      top = lanes_max<4>(top);
      const float shrink = fast_exp2(max_[h] - top);
      max_[h] = top, weight_[h] *= shrink;
      for_each_score(h, [&](float& score, u32) { weight_[h] += score = fast_exp2(score - top); });
#pragma unroll
      for (Sums& sums : output_) sums[h] *= shrink, sums[2 + h] *= shrink;
    }
  }

  // The output has elements for rows.
  MIR_DEVICE void accumulate(Tile values) {
    uint2 weights[kRowTiles];
#pragma unroll
    for (u32 m = 0; m < kRowTiles; ++m) {
      const Sums& s = scores_[m];
      weights[m] = {transpose_matrix(pack_bf16(s[0], s[1])), transpose_matrix(pack_bf16(s[2], s[3]))};
    }
    for_each_corner(values, [&](u32 address, u32 m, u32 j) {
      const Fragment f = load_matrices_transposed(address);
      if constexpr (kIsFp8<Element>) {
#pragma unroll
        for (u32 c = 0; c < 2; ++c) {
          const u32 early = f.words[2 * c], late = f.words[2 * c + 1];
          const Fragment a = {widen_pair<0, 2>(early), widen_pair<1, 3>(early), widen_pair<0, 2>(late),
                              widen_pair<1, 3>(late)};
          mma(output_[2 * j + c], a, weights[m].x, weights[m].y);
        }
      } else {
        mma(output_[j], {f.words[0], f.words[2], f.words[1], f.words[3]}, weights[m].x, weights[m].y);
      }
    });
  }

  MIR_DEVICE void publish(Result* results, u32 count) const {
#pragma unroll
    for (u32 h = 0; h < 2; ++h) {
      const u32 query = lane_id() % 4 * 2 + h, g = lane_id() / 4;
      const float weight = lanes_sum<4>(weight_[h]);
      if (query >= count) continue;
      Result& result = results[query];
      if (g == 0) result.max = max_[h], result.weight = weight;
#pragma unroll
      for (u32 i = 0; i < kSize / 8; ++i) {
        result.values[i / 2 * 16 + (kIsFp8<Element> ? 2 * g + i % 2 : i % 2 * 8 + g)] = output_[i / 2][i % 2 * 2 + h];
      }
    }
  }

 private:
  static constexpr u32 kRowTiles = kTiles * kKeys / 16;

  // Visits the tiles in corners of 16 keys (m) by 32 bytes (j), with the address that the lane names.
  template <class Visit>
  MIR_DEVICE static void for_each_corner(Tile tile, Visit visit) {
#pragma unroll
    for (u32 i = 0; i < kRowTiles * kChunks / 2; ++i) {
      const u32 m = i % kRowTiles, j = i / kRowTiles;
      const u32 rows = m * 16 / kKeys * Stream::kBytes + m * 16 % kKeys * 128;
      visit(tile.at(lane_id() % 16, j % 4 * 2 + lane_id() / 16) + rows + j / 4 * Tile::kPanelBytes, m, j);
    }
  }

  template <class Visit>
  MIR_DEVICE void for_each_score(u32 h, Visit visit) {
#pragma unroll
    for (u32 i = 0; i < 2 * kRowTiles; ++i) visit(scores_[i / 2][i % 2 * 2 + h], i * 8 + lane_id() / 4);
  }

  uint2 queries_[kSize / 16];
  Sums scores_[kRowTiles], output_[kSize / 16] = {};
  float max_[2], weight_[2];
};
