// The linear layer for up to 8 rows, where reading the weights is all that costs.
//
// A block takes tiles of 16 features in turn. Its warps divide a tile's columns into slices, one
// slice each in a round. Every warp streams its slices through a ring of its own, which runs on
// across tiles, so loads stay in flight while sums are reduced. The weights take the MMA's wide
// side and the rows its narrow side.
#pragma once

#include "async_copy.cuh"
#include "epilogue.cuh"

namespace streaming {

constexpr u32 kWarps = 8, kThreads = kWarps * 32;

// The input's columns in shared memory: all of them if they fit, or else one panel at a time.
// A norm's weights are applied here. Its factor is the same for a whole row, so it scales the sums.
class InputPanel {
 public:
  MIR_DEVICE InputPanel(const StreamingParams& p, u32 base, u32 width, float* squares)
      : p_(p), base_(base), width_(width), squares_(squares),
        team_shift_(__clz(p.product.epilogue.rows - 1) - __clz(kWarps - 1)) {}

  // Loads the panel that starts at `first_column`. Each row has a team of warps.
  MIR_DEVICE void load(u32 first_column) {
    const u32 row = warp_id() >> team_shift_;
    if (row >= p_.product.epilogue.rows) return;
    const u32 stride = 32 * 8 << team_shift_, first = threadIdx.x * 8 % stride;
    const u32 count = p_.product.weight.columns - first_column;
    const bf16* source = p_.product.input + u64(row) * p_.product.weight.columns + first_column;
    if (p_.norm.weight == nullptr) {
      for (u32 i = first; i < width_; i += stride) copy_async(at(row, i), source + (i < count ? i : 0), i < count);
      wait_for_all_copies();
      return;
    }
    float squares = 0;
    for (u32 i = first; i < width_; i += kBatch * stride) {
      squares += load_normed(row, source, p_.norm.weight + first_column, i, stride, min(count, width_));
    }
    total_squares_ = lanes_sum(squares) + (first_column == 0 ? 0 : total_squares_);
    if (lane_id() == 0) squares_[threadIdx.x / 32] = total_squares_;
  }

  // The address from which load_matrices gives two B operands: the 32 columns from `column`.
  MIR_DEVICE u32 operands(u32 column) const {
    return at(min(lane_id() % 8, p_.product.epilogue.rows - 1), column + lane_id() / 8 * 8);
  }

  // Valid once all panels have been loaded.
  MIR_DEVICE float norm_factor(u32 row) const {
    if (p_.norm.weight == nullptr) return 1;
    float sum = 0;
    for (u32 warp = row << team_shift_; warp < (row + 1) << team_shift_; ++warp) sum += squares_[warp];
    return inverse_rms(sum, p_.product.weight.columns, p_.norm);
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
      store_shared(at(row, i), Chunk::of([&](int e) { return values[j][e] * (weights[j][e] + p_.norm.offset); }));
    }
    return squares;
  }

  const StreamingParams& p_;
  u32 base_, width_;
  float* squares_;
  u32 team_shift_;
  float total_squares_ = 0;
};

// Walks a block's slices in the order in which they are multiplied.
struct Cursor {
  u32 tile = blockIdx.x, round = 0;

  MIR_DEVICE void advance(u32 rounds) {
    if (++round == rounds) round = 0, tile += gridDim.x;
  }
};

// Adds the warps' sums of one row and feature pair, always in the same order.
MIR_DEVICE float2 reduce_warps(const float4 (&partials)[kThreads], u32 feature, u32 row) {
  float2 total = {0, 0};
#pragma unroll
  for (u32 warp = 0; warp < kWarps; ++warp) {
    const float4 sums = partials[warp * 32 + feature * 4 + row / 2];
    total.x += row % 2 ? sums.y : sums.x;
    total.y += row % 2 ? sums.w : sums.z;
  }
  return total;
}

MIR_DEVICE void wait_for_oldest_slice(u32 stages) {
  if (stages == 2) {
    wait_for_copies<1>();
  } else if (stages == 3) {
    wait_for_copies<2>();
  } else {
    wait_for_copies<3>();
  }
}

// Multiplies kSteps x 16 columns of the input by the A operands `weights(step)`.
template <u32 kSteps, class Weights>
MIR_DEVICE void multiply_steps(Sums& sums, u32 operands, Weights weights) {
#pragma unroll
  for (u32 step = 0; step < kSteps; step += 2) {
    const Fragment b = load_matrices(operands + step * 32);
    mma(sums, weights(step), b, 0);
    mma(sums, weights(step + 1), b, 1);
  }
}

// A slice of a row-major matrix: 16 rows of one 128-byte cache line each.
template <u32 kValueBytes>
struct RowMajorSlices {
  using Tile = SharedTile<64>;

  const Matrix& weight;

  MIR_DEVICE static u32 columns() { return Tile::kRowBytes / kValueBytes; }
  MIR_DEVICE static u32 bytes() { return 16 * Tile::kRowBytes; }

  // Features past the last repeat it. The epilogue drops their sums.
  MIR_DEVICE void fetch(u32 stage, u32 tile, u32 first_column) const {
    const u32 chunk = lane_id() % 8, column = first_column + chunk * 16 / kValueBytes;
    const bool is_inside = column < weight.columns;
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
      const u32 row = i * 4 + lane_id() / 8;
      const u64 index = u64(min(tile * 16 + row, weight.features - 1)) * weight.columns + (is_inside ? column : 0);
      copy_async(Tile{stage}.at(row, chunk), static_cast<const char*>(weight.values) + index * kValueBytes, is_inside);
    }
  }
};

// `Slices` says how a weight format is fetched and multiplied.
template <class Slices>
MIR_DEVICE void multiply(const StreamingParams& p) {
  extern __shared__ __align__(128) char memory[];
  // Two sets, so that one barrier for each tile is enough.
  __shared__ float4 partials[2][kThreads];
  __shared__ float squares[kWarps];

  const Product& product = p.product;
  const Slices slices{product.weight};
  const u32 columns = product.weight.columns, round_columns = kWarps * slices.columns();
  const u32 ring_bytes = p.stages * slices.bytes();
  const u32 tiles = ceil_div(product.weight.features, 16), rounds = ceil_div(columns, round_columns);
  const u32 warp_column = warp_id() * slices.columns();
  const u32 ring = shared_address(memory) + warp_id() * ring_bytes;
  auto column_of = [&](u32 round) { return round * round_columns + warp_column; };
  auto exists = [&](Cursor at) { return at.tile < tiles && column_of(at.round) < columns; };

  Cursor ahead;
  auto fetch = [&](u32 stage) {
    if (exists(ahead)) slices.fetch(ring + stage * slices.bytes(), ahead.tile, column_of(ahead.round));
    commit_copies();
    ahead.advance(rounds);
  };

  // Weights are constant, so memory stays busy with them while the previous kernel drains.
  prefetch_vector(p.norm.weight, columns);
  for (u32 stage = 0; stage < p.stages; ++stage) fetch(stage);
  wait_for_previous_kernel();
  release_next_kernel();

  InputPanel input(p, shared_address(memory) + kWarps * ring_bytes, p.panel_rounds * round_columns, squares);
  const u32 feature = threadIdx.x % 8, row = threadIdx.x / 8;

  for (u32 tile = blockIdx.x, stage = 0, set = 0; tile < tiles; tile += gridDim.x, set ^= 1) {
    const FeaturePair pair(product, tile, feature);
    const float2 old = pair.load(row);
    Sums sums = {};
    for (u32 first = 0; first < rounds; first += p.panel_rounds) {
      if (tile == blockIdx.x || p.panel_rounds < rounds) {
        if (tile != blockIdx.x || first != 0) __syncthreads();
        input.load(first * round_columns);
        __syncthreads();
      }
      for (u32 round = first; round < min(rounds, first + p.panel_rounds); ++round) {
        wait_for_oldest_slice(p.stages);
        __syncwarp();
        if (column_of(round) < columns) {
          slices.multiply(sums, ring + stage * slices.bytes(), input.operands(column_of(round - first)), tile,
                          column_of(round));
        }
        __syncwarp();
        fetch(stage);
        if (++stage == p.stages) stage = 0;
      }
    }
    partials[set][threadIdx.x] = {sums[0], sums[1], sums[2], sums[3]};
    __syncthreads();
    if (row < product.epilogue.rows) {
      const float2 total = reduce_warps(partials[set], feature, row);
      const float factor = input.norm_factor(row);
      pair.store(row, total.x * factor, total.y * factor, old);
    }
  }
}

}  // namespace streaming
