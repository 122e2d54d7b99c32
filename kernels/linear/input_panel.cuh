// The streaming product's copy of its input.
#pragma once

#include "async_copy.cuh"
#include "mma.cuh"
#include "params/products.h"

namespace streaming {

// Those that multiply.
constexpr u32 kWarps = 8;

// The rows of the block's team.
struct TeamRows {
  const StreamingParams& p;
  u32 first = blockIdx.x / p.team * 8, count = min(8, p.product.epilogue.rows - first);
  u32 columns = p.product.weight.columns;

  MIR_DEVICE const bf16* at(u32 row, u32 column) const { return p.product.input + u64(first + row) * columns + column; }
};

// Each row's sum of squares, in parts.
struct alignas(16) RowSquares {
  float parts[8][kWarps];

  // The `team` warps of a row each give their part, and clear a share of the unused ones.
  MIR_DEVICE void publish(u32 row, u32 team, float part) {
    const u32 member = threadIdx.x / 32 & (team - 1);
    if (lane_id() < kWarps && (lane_id() & (team - 1)) == member)
      parts[row][lane_id()] = lane_id() == member ? part : 0;
  }

  MIR_DEVICE float norm_factor(u32 row, u32 columns, const Norm& norm) const {
    if (norm.weight == nullptr) return 1;
    float sum = 0;
#pragma unroll
    for (float part : parts[row]) sum += part;
    return inverse_rms(sum, columns, norm);
  }
};

// The other warps meet so many barriers of the panels. A barrier without them would do, but
// racecheck loses track of warps that wait at one barrier while another completes.
MIR_DEVICE void accompany(u32 barriers) {
#pragma unroll 1
  for (u32 barrier = 0; barrier < barriers; ++barrier) __syncthreads();
}

// The input's columns in shared memory: all of them if they fit, or else one panel at a time.
// A norm's weights are applied here. Its factor is the same for a whole row, so it scales the sums.
class InputPanel {
 public:
  MIR_DEVICE InputPanel(const TeamRows& rows, const Norm& norm, u32 base, u32 width)
      : rows_(rows),
        norm_(norm),
        base_(base),
        width_(width),
        team_shift_(__clz(rows.count - 1) - __clz(kWarps - 1)) {}

  // The multiplying warps load the panel that starts at `first_column`, a team of them for each
  // row. Any `squares` receive the sums of squares up to its end.
  MIR_DEVICE void load(u32 first_column, RowSquares* squares) {
    const u32 row = threadIdx.x / 32 >> team_shift_;
    if (row < rows_.count) load_row(row, first_column, squares);
    __syncthreads();
  }

  // Likewise, once they are all done with the panel before.
  MIR_DEVICE void reload(u32 first_column, RowSquares* squares) {
    __syncthreads();
    load(first_column, squares);
  }

  // The address from which load_matrices gives two B operands: the panel's first 32 columns.
  MIR_DEVICE u32 operands() const { return at(min(lane_id() % 8, rows_.count - 1), lane_id() / 8 * 8); }

 private:
  // Chunks that a thread requests before it uses the first.
  static constexpr u32 kBatch = 4;

  // Padding each row by 16 bytes keeps load_matrices free of bank conflicts.
  MIR_DEVICE u32 at(u32 row, u32 column) const { return base_ + (row * (width_ + 8) + column) * 2; }

  MIR_DEVICE void load_row(u32 row, u32 first_column, RowSquares* squares) {
    const u32 stride = 32 * 8 << team_shift_, first = threadIdx.x * 8 & (stride - 1);
    if (norm_.weight == nullptr) {
      for (u32 i = first; i < width_; i += stride) {
        const bool is_inside = first_column + i < rows_.columns;
        copy_async(at(row, i), rows_.at(row, is_inside ? first_column + i : 0), is_inside);
      }
      return wait_for_all_copies();
    }
    const u32 count = rows_.columns - first_column;
    const bf16* source = rows_.at(row, first_column);
    float sum = 0;
    for (u32 i = first; i < width_; i += kBatch * stride) {
      sum += load_normed(row, source, norm_.weight + first_column, i, stride, min(count, width_));
    }
    total_squares_ += lanes_sum(sum);
    if (squares != nullptr) squares->publish(row, 1 << team_shift_, total_squares_);
  }

  MIR_DEVICE float load_normed(u32 row, const bf16* source, const bf16* weight, u32 first, u32 stride, u32 count) {
    Chunk values[kBatch] = {}, weights[kBatch] = {};
#pragma unroll
    for (u32 j = 0; j < kBatch; ++j) {
      const u32 i = first + j * stride;
      if (i >= count) continue;
      // An early input has had no wait to clear the L1 cache of an older one.
      values[j] = __builtin_bit_cast(Chunk, __ldcg(reinterpret_cast<const uint4*>(source + i)));
      weights[j] = Chunk::load(weight + i);
    }
    float squares = 0;
#pragma unroll
    for (u32 j = 0; j < kBatch; ++j) {
      const u32 i = first + j * stride;
      if (i >= width_) break;
      squares += values[j].sum_of_squares();
      store_shared(at(row, i), Chunk::of([&](int e) { return values[j][e] * (weights[j][e] + norm_.offset); }));
    }
    return squares;
  }

  const TeamRows& rows_;
  const Norm& norm_;
  u32 base_, width_;
  u32 team_shift_;
  float total_squares_ = 0;
};

// The other way, for several rows with no norm: each slice of weights brings its columns of the input along. That takes
// little shared memory however long the rows are.
struct CarriedInput {
  const TeamRows& rows;
  u32 width;

  MIR_DEVICE u32 bytes() const { return at(rows.count, 0); }

  // Both count from the start of a slice's input.
  MIR_DEVICE u32 at(u32 row, u32 column) const { return (row * (width + 8) + column) * 2; }
  MIR_DEVICE u32 operands() const { return at(min(lane_id() % 8, rows.count - 1), lane_id() / 8 * 8); }

  MIR_DEVICE void fetch(u32 target, u32 first_column) const {
    const u32 own = lane_id() * 8 % width, column = first_column + own;
    const bool is_inside = column < rows.columns;
#pragma unroll 1
    for (u32 row = lane_id() * 8 / width; row < rows.count; row += 256 / width) {
      copy_async(target + at(row, own), rows.at(row, is_inside ? column : 0), is_inside);
    }
  }
};

}  // namespace streaming
