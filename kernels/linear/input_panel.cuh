// The streaming product's copy of its input.
#pragma once

#include "async_copy.cuh"
#include "mma.cuh"

namespace streaming {

// The input's columns in shared memory: all of them if they fit, or else one panel at a time.
// A norm's weights are applied here. Its factor is the same for a whole row, so it scales the sums.
template <class Work>
class InputPanel {
 public:
  MIR_DEVICE InputPanel(const Work& work, const Norm& norm, u32 base, u32 width, float* squares)
      : work_(work), norm_(norm), base_(base), width_(width), squares_(squares),
        team_shift_(__clz(work.rows - 1) - __clz(Work::kWarps - 1)) {}

  // Loads the panel that starts at `first_column`. Each row has a team of warps.
  MIR_DEVICE void load(u32 first_column) {
    const u32 row = warp_id() >> team_shift_;
    if (row >= work_.rows) return;
    const u32 stride = 32 * 8 << team_shift_, first = threadIdx.x * 8 % stride;
    if (norm_.weight == nullptr) {
      for (u32 i = first; i < width_; i += stride) {
        const bool is_inside = work_.has_input(first_column + i);
        copy_async(at(row, i), work_.input(row, is_inside ? first_column + i : 0), is_inside);
      }
      return wait_for_all_copies();
    }
    const u32 count = work_.columns - first_column;
    const bf16* source = work_.input(row, first_column);
    float squares = 0;
    for (u32 i = first; i < width_; i += kBatch * stride) {
      squares += load_normed(row, source, norm_.weight + first_column, i, stride, min(count, width_));
    }
    total_squares_ = lanes_sum(squares) + (first_column == 0 ? 0 : total_squares_);
    if (lane_id() == 0) squares_[threadIdx.x / 32] = total_squares_;
  }

  // The address from which load_matrices gives two B operands: the 32 columns from `column`.
  MIR_DEVICE u32 operands(u32 column) const {
    return at(min(lane_id() % 8, work_.rows - 1), column + lane_id() / 8 * 8);
  }

  // Valid once all panels have been loaded.
  MIR_DEVICE float norm_factor(u32 row) const {
    if (norm_.weight == nullptr) return 1;
    float sum = 0;
    for (u32 warp = row << team_shift_; warp < (row + 1) << team_shift_; ++warp) sum += squares_[warp];
    return inverse_rms(sum, work_.columns, norm_);
  }

 private:
  // Chunks that a thread requests before it uses the first.
  static constexpr u32 kBatch = 4;

  // Padding each row by 16 bytes keeps load_matrices free of bank conflicts.
  MIR_DEVICE u32 at(u32 row, u32 column) const { return base_ + (row * (width_ + 8) + column) * 2; }

  MIR_DEVICE float load_normed(u32 row, const bf16* source, const bf16* weight, u32 first, u32 stride, u32 count) {
    Chunk values[kBatch] = {}, weights[kBatch] = {};
#pragma unroll
    for (u32 j = 0; j < kBatch; ++j) {
      const u32 i = first + j * stride;
      if (i < count) values[j] = Chunk::load(source + i), weights[j] = Chunk::load(weight + i);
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

  const Work& work_;
  const Norm& norm_;
  u32 base_, width_;
  float* squares_;
  u32 team_shift_;
  float total_squares_ = 0;
};

}  // namespace streaming
