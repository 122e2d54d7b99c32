// Softmax over a set of keys that arrives in parts. Scores are in units of log2.
#pragma once

#include "mma.cuh"

// Stands in for -infinity as the maximum of no scores, since the difference of two is still 0.
constexpr float kNoScore = -1e30f;

// A query's largest score among some keys, and the sum of their weights, which are relative to that.
struct Softmax {
  float max, weight;

  // What multiplies the sums of values. A sink takes part in the softmax, but has no value.
  MIR_DEVICE float factor(float sink, float scale) const { return __fdividef(scale, weight + fast_exp2(sink - max)); }
};

// Joins the results of earlier and later keys, with its roundings spelled out. Those of no keys change nothing.
class Merge {
 public:
  Softmax softmax;

  MIR_DEVICE Merge(Softmax earlier, Softmax later)
      : softmax{fmaxf(earlier.max, later.max)},
        earlier_(fast_exp2(earlier.max - softmax.max)),
        later_(fast_exp2(later.max - softmax.max)) {
    softmax.weight = (*this)(earlier.weight, later.weight);
  }

  MIR_DEVICE float operator()(float earlier, float later) const {
    return fmaf(earlier, earlier_, __fmul_rn(later, later_));
  }

 private:
  float earlier_, later_;
};

// The softmax of the two queries that a lane holds of 16, whose scores are the rows of an MMA's sums.
//
// Roundings are spelled out, so that a query's result does not depend on the code around it, and
// keys that it does not see change nothing.
class RunningSoftmax {
 public:
  // Hides the keys of the tile at `first_key` that lie outside each query's span.
  template <int kSets>
  MIR_DEVICE static void mask(Sums (&scores)[kSets], u32 first_key, const Span (&visible)[2]) {
    for_each_sum(scores, [&](float& score, u32 r, u32 column) {
      const u32 past_begin = first_key + lane_id() % 4 * 2 - visible[r].begin + column;
      if (past_begin >= visible[r].end - visible[r].begin) score = -INFINITY;
    });
  }

  // Turns the scores into weights. `scale` is positive. Two partial results a query halve the
  // chains of dependent instructions.
  template <int kSets>
  MIR_DEVICE void weigh(Sums (&scores)[kSets], float scale) {
    float tops[2][2] = {-INFINITY, -INFINITY, -INFINITY, -INFINITY};
    for_each_sum(scores,
                 [&](float& score, u32 r, u32 column) { tops[r][column % 2] = fmaxf(tops[r][column % 2], score); });
#pragma unroll
    for (u32 r = 0; r < 2; ++r) {
      const float top = fmaxf(max_[r], __fmul_rn(lanes_max<1, 2>(fmaxf(tops[r][0], tops[r][1])), scale));
      shrink_[r] = fast_exp2(max_[r] - top), max_[r] = top;
    }
    float sums[2][2] = {__fmul_rn(weight_[0], shrink_[0]), 0, __fmul_rn(weight_[1], shrink_[1]), 0};
    for_each_sum(scores, [&](float& score, u32 r, u32 column) {
      score = fast_exp2(fmaf(score, scale, -max_[r]));
      sums[r][column % 2] += score;
    });
    weight_[0] = sums[0][0] + sums[0][1], weight_[1] = sums[1][0] + sums[1][1];
  }

  // Two neighbouring sets of sums have the layout of one A operand, so weights stay in registers.
  template <int kSets>
  MIR_DEVICE static Fragment operand(const Sums (&weights)[kSets], u32 k) {
    const Sums &low = weights[2 * k], &high = weights[2 * k + 1];
    return {pack_bf16(low[0], low[1]), pack_bf16(low[2], low[3]), pack_bf16(high[0], high[1]),
            pack_bf16(high[2], high[3])};
  }

  // Brings the output so far to the scale of the last weights. Far into a context, maxima seldom move.
  template <int kSets>
  MIR_DEVICE void rescale(Sums (&output)[kSets]) const {
    if (__all_sync(kAllLanes, shrink_[0] == 1 && shrink_[1] == 1)) return;
    for_each_sum(output, [&](float& sum, u32 r, u32) { sum *= shrink_[r]; });
  }

  // That of query r, whose four lanes each have a part of its weight. All lanes must call it.
  MIR_DEVICE Softmax whole(u32 r) const { return {max_[r], lanes_sum<1, 2>(weight_[r])}; }
  MIR_DEVICE void set_whole(u32 r, Softmax whole) {
    max_[r] = whole.max, weight_[r] = lane_id() % 4 == 0 ? whole.weight : 0;
  }

  // Writes the first `count` elements of query r. All lanes must call it. Neighbours trade words, so
  // that four lanes fill a sector of 32 bytes.
  template <int kSets>
  MIR_DEVICE void store(const Sums (&output)[kSets], u32 r, bf16* target, u32 count, float sink, float scale) const {
    const float factor = whole(r).factor(sink, scale);
    const u32 is_odd = lane_id() % 2;
    auto word = [&](u32 set) { return pack_bf16(output[set][2 * r] * factor, output[set][2 * r + 1] * factor); };
#pragma unroll
    for (u32 set = 0; set < kSets; set += 2) {
      const u32 first = word(set), second = word(set + 1);
      const u32 traded = __shfl_xor_sync(kAllLanes, is_odd ? first : second, 1);
      const u32 element = (set + is_odd) * 8 + lane_id() / 2 % 2 * 4;
      const uint2 words = {is_odd ? traded : first, is_odd ? second : traded};
      if (element < count) *reinterpret_cast<uint2*>(target + element) = words;
    }
  }

  // The binary logarithm of query r's denominator. All lanes must call it.
  MIR_DEVICE float log_weight(u32 r) const { return max_[r] + __log2f(whole(r).weight); }

 private:
  // Visits each sum with the number of its query, and its column less the lane's first.
  template <int kSets, class Visit>
  MIR_DEVICE static void for_each_sum(Sums (&sums)[kSets], Visit visit) {
#pragma unroll
    for (u32 i = 0; i < kSets * 4; ++i) visit(sums[i / 4][i % 4], i % 4 / 2, i / 4 * 8 + i % 2);
  }

  float max_[2] = {kNoScore, kNoScore}, weight_[2] = {}, shrink_[2];
};
