// One warp's share of decode attention: up to 8 query heads against tiles of 16 keys.
//
// Keys and values go from device memory straight to the registers of the MMA's wide side, since
// each is used once. A sum does not depend on the order of its terms, so the elements of a head
// are dealt to the lanes in whichever order makes every load 16 bytes wide.
#pragma once

#include "heads.cuh"
#include "mma.cuh"
#include "softmax.cuh"

template <u32 kSize>
class DecodeWarp {
 public:
  // Padding each query by 64 bytes keeps the lanes' 16-byte reads free of bank conflicts.
  using Queries = bf16[8][kSize + 32];

  MIR_DEVICE explicit DecodeWarp(const CachedHead& cached) : cached_(cached) {}

  // Requests the first tile. Lane i brings the slot of key i % 16.
  MIR_DEVICE void start(u32 slot) { load_keys(slot, 0), load_values(slot, 0); }

  // Takes in the first `count` keys of the tile at `slot`. Each register is refilled as soon as it
  // has been used, with the tile at `next_slot` if `count` says that there is one.
  MIR_DEVICE void step(const Queries& queries, float scale, u32 slot, u32 count, u32 next_slot, bool has_next) {
    Sums scores = {};
#pragma unroll
    for (u32 part = 0; part < kParts; ++part) {
      score(scores, queries, part);
      if (part + 1 < kParts) {
        load_keys(slot, part + 1);
      } else if (has_next) {
        load_keys(next_slot, 0);
      }
    }
    const uint2 weights = weigh(scores, scale, count);
#pragma unroll
    for (u32 part = 0; part < kParts; ++part) {
      accumulate(weights, part);
      if (part + 1 < kParts) {
        load_values(slot, part + 1);
      } else if (has_next) {
        load_values(next_slot, 0);
      }
    }
  }

  // Writes, for each of `heads` heads, kSize values and then the maximum and the weight.
  MIR_DEVICE void publish(float* target, u32 heads, u32 stride) const {
#pragma unroll
    for (u32 h = 0; h < 2; ++h) {
      const u32 head = lane_id() % 4 * 2 + h;
      const float weight = lanes_sum<4>(weight_[h]);
      if (head >= heads) continue;
      float* row = target + head * stride;
      if (lane_id() < 4) row[kSize] = max_[h], row[kSize + 1] = weight;
#pragma unroll
      for (u32 i = 0; i < kSize / 16; i += 2) {
        *reinterpret_cast<float4*>(row + i / 4 * 64 + lane_id() / 4 * 8 + i % 4 * 2) = {
            output_[i][h], output_[i][2 + h], output_[i + 1][h], output_[i + 1][2 + h]};
      }
    }
  }

 private:
  // Registers hold at most 128 elements of each key and value at a time.
  static constexpr u32 kPart = kSize < 128 ? kSize : 128, kParts = kSize / kPart;

  // The load skips the L1 cache, where it would displace the page numbers.
  MIR_DEVICE static Chunk load(const bf16* vector, u32 first, u32 size) {
    if (first >= size) return {};
    const uint4 words = __ldcg(reinterpret_cast<const uint4*>(vector + first));
    return {words.x, words.y, words.z, words.w};
  }

  MIR_DEVICE void load_keys(u32 slot, u32 part) {
#pragma unroll
    for (u32 half = 0; half < 2; ++half) {
      const bf16* key = cached_.key(__shfl_sync(kAllLanes, slot, half * 8 + lane_id() / 4));
#pragma unroll
      for (u32 i = 0; i < kPart / 32; ++i) {
        keys_[i][half] = load(key, part * kPart + i * 32 + lane_id() % 4 * 8, cached_.cache.key_size);
      }
    }
  }

  MIR_DEVICE void load_values(u32 slot, u32 part) {
#pragma unroll
    for (u32 k = 0; k < 4; ++k) {
      const bf16* value = cached_.value(__shfl_sync(kAllLanes, slot, k / 2 * 8 + lane_id() % 4 * 2 + k % 2));
#pragma unroll
      for (u32 i = 0; i < kPart / 64; ++i) {
        values_[i][k] = load(value, part * kPart + i * 64 + lane_id() / 4 * 8, cached_.cache.value_size);
      }
    }
  }

  // Scores have keys for rows and heads for columns.
  MIR_DEVICE void score(Sums& scores, const Queries& queries, u32 part) const {
#pragma unroll
    for (u32 i = 0; i < kPart / 32; ++i) {
      const Chunk query = Chunk::load(&queries[lane_id() / 4][part * kPart + i * 32 + lane_id() % 4 * 8]);
      const u32 *upper = keys_[i][0].words, *lower = keys_[i][1].words;
#pragma unroll
      for (u32 w = 0; w < 4; w += 2) {
        mma(scores, {upper[w], lower[w], upper[w + 1], lower[w + 1]}, query.words[w], query.words[w + 1]);
      }
    }
  }

  // Folds the scores into the running softmax, and returns their weights as a B operand.
  MIR_DEVICE uint2 weigh(Sums& scores, float scale, u32 count) {
#pragma unroll
    for (u32 i = 0; i < 4; ++i) scores[i] = i / 2 * 8 + lane_id() / 4 < count ? scores[i] * scale : -INFINITY;
#pragma unroll
    for (u32 h = 0; h < 2; ++h) {
      const float top = fmaxf(max_[h], lanes_max<4>(fmaxf(scores[h], scores[2 + h])));
      const float shrink = fast_exp2(max_[h] - top);
      scores[h] = fast_exp2(scores[h] - top), scores[2 + h] = fast_exp2(scores[2 + h] - top);
      max_[h] = top;
      weight_[h] = weight_[h] * shrink + scores[h] + scores[2 + h];
#pragma unroll
      for (Sums& sums : output_) sums[h] *= shrink, sums[2 + h] *= shrink;
    }
    return {transpose_matrix(pack_bf16(scores[0], scores[1])), transpose_matrix(pack_bf16(scores[2], scores[3]))};
  }

  // The output has elements for rows, so the same element of two keys must share a register.
  MIR_DEVICE void accumulate(uint2 weights, u32 part) {
    constexpr u32 kLowHalves = 0x5410, kHighHalves = 0x7632;
#pragma unroll
    for (u32 i = 0; i < kPart / 16; ++i) {
      const Chunk(&values)[4] = values_[i / 4];
      auto join = [&](u32 k, u32 halves) {
        return __byte_perm(values[k].words[i % 4], values[k + 1].words[i % 4], halves);
      };
      const Fragment elements = {join(0, kLowHalves), join(0, kHighHalves), join(2, kLowHalves), join(2, kHighHalves)};
      mma(output_[part * kPart / 16 + i], elements, weights.x, weights.y);
    }
  }

  const CachedHead& cached_;
  Chunk keys_[kPart / 32][2], values_[kPart / 64][4];
  Sums output_[kSize / 16] = {};
  float max_[2] = {kNoScore, kNoScore}, weight_[2] = {};
};
