// Rounds a row of a product's input to FP8, by a whole block, with any norm before.
#pragma once

#include <type_traits>

#include "fp8.cuh"
#include "norm.cuh"

// A row of which each thread has its only chunk at hand.
struct SpreadRow {
  Chunk own;
  u32 count;

  MIR_DEVICE Chunk load(u32) const { return own; }
};

// Making it reads the row. Its length is a multiple of 16.
template <class Source>
class RoundedRow {
 public:
  MIR_DEVICE RoundedRow(const Rounding& rounding, RowNorm& norm, Source row)
      : rounding_(rounding), norm_(norm), row_(row) {
#pragma unroll
    for (u32 i = 0; i < kHeld; ++i) held_[i] = fetch((threadIdx.x + i * blockDim.x) * 8);
    float squares = 0;
    if (!norm.is_none()) for_each_turn([&](u32, const Chunk& values) { squares += values.sum_of_squares(); });
    norm.set_squares(squares);
#pragma unroll
    for (u32 i = 0; i < kHeld; ++i) held_[i] = normed(held_[i], (threadIdx.x + i * blockDim.x) * 8);
    is_normed_ = true;
    if (rounding.scaling != SCALING_TOKEN) return;
    float largest = 0;
    for_each_turn([&](u32, const Chunk& values) { largest = fmaxf(largest, magnitude(values)); });
    scale_ = scale_of(block_max(largest));
  }

  // Writes the codes and scales as each of the rows `target(0)` to `target(copies - 1)`.
  template <class Target>
  MIR_DEVICE void store(u32 copies, Target target) const {
    float scale = scale_, factor = 1 / scale;
    for_each_turn([&](u32 first, const Chunk& values) {
      if (rounding_.scaling == SCALING_GROUP) scale = scale_of(lanes_max<1, 8>(magnitude(values))), factor = 1 / scale;
      const uint2 codes = in_operand_order(narrow(values, factor));
      const u32 group = first / SCALED_COLUMNS;
      if (first >= row_.count) return;
#pragma unroll 1
      for (u32 copy = 0; copy < copies; ++copy) {
        const u32 row = target(copy);
        *reinterpret_cast<uint2*>(rounding_.codes + u64(row) * row_.count + first) = codes;
        if (first % SCALED_COLUMNS == 0 && group < rounding_.groups)
          rounding_.scales[u64(group) * rounding_.stride + row] = scale;
      }
    });
  }

 private:
  static constexpr bool kIsSpread = std::is_same_v<Source, SpreadRow>;
  // The chunks that a thread keeps: all, for rows of up to 16,384.
  static constexpr u32 kHeld = kIsSpread ? 1 : 4;

  MIR_DEVICE static float scale_of(float largest) { return fmaxf(largest / kLargestFp8, 0x1p-126f); }

  MIR_DEVICE Chunk normed(const Chunk& values, u32 first) const {
    return norm_.is_none() ? values : norm_.apply(values, first);
  }
  MIR_DEVICE Chunk fetch(u32 first) const { return first < row_.count ? row_.load(first) : Chunk{}; }

  // Whole warps take a turn. Past the row's end they have zeros.
  template <class Visit>
  MIR_DEVICE void for_each_turn(Visit visit) const {
    u32 first = threadIdx.x * 8;
    auto has_turn = [&] { return first - lane_id() * 8 < row_.count; };
#pragma unroll
    for (u32 i = 0; i < kHeld; ++i, first += blockDim.x * 8) {
      if (has_turn()) visit(first, held_[i]);
    }
#pragma unroll 1
    for (; !kIsSpread && has_turn(); first += blockDim.x * 8) {
      visit(first, is_normed_ ? normed(fetch(first), first) : fetch(first));
    }
  }

  MIR_DEVICE static float magnitude(const Chunk& values) {
    auto pair = [&](u32 i) { return __habs2(reinterpret_cast<const __nv_bfloat162&>(values.words[i])); };
    const __nv_bfloat162 largest = __hmax2(__hmax2(pair(0), pair(1)), __hmax2(pair(2), pair(3)));
    return __hmax(largest.x, largest.y);
  }

  MIR_DEVICE static float block_max(float value) {
    __shared__ float warp_maxima[32];
    value = lanes_max(value);
    if (lane_id() == 0) warp_maxima[threadIdx.x / 32] = value;
    __syncthreads();
    return lanes_max(lane_id() < blockDim.x / 32 ? warp_maxima[lane_id()] : 0);
  }

  // Two lanes put their 16 columns in the order that a weight's words have them: see `quad_word`.
  MIR_DEVICE static uint2 in_operand_order(uint2 codes) {
    const bool is_odd = lane_id() % 2;
    const u32 traded = __shfl_xor_sync(kAllLanes, is_odd ? codes.x : codes.y, 1);
    const u32 early = is_odd ? traded : codes.x, late = is_odd ? codes.y : traded;
    return {__byte_perm(early, late, 0x5410), __byte_perm(early, late, 0x7632)};
  }

  const Rounding& rounding_;
  const RowNorm& norm_;
  Source row_;
  Chunk held_[kHeld];
  bool is_normed_ = false;
  // That of the whole row, if it has one.
  float scale_ = rounding_.scale;
};
