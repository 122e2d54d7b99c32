// The linear layer for up to 8 rows, where reading the weights is all that costs.
//
// A block takes tiles of 16 features in turn. Its warps divide a tile's columns into slices, one
// slice each in a round. Every warp streams its slices through a ring of its own, which runs on
// across tiles, so loads stay in flight while sums are reduced. The weights take the MMA's wide
// side and the rows its narrow side.
#pragma once

#include "epilogue.cuh"
#include "input_panel.cuh"
#include "slices.cuh"

namespace streaming {

// Where a slice lies in the weight.
struct Place {
  u32 first_row, column;
};

// A plain product. Any `Work` says what the tiles and columns of a launch mean, and has these members.
struct PlainWork {
  static constexpr u32 kWarps = 8;

  const StreamingParams& p;
  u32 slice_columns;
  u32 rows = p.product.epilogue.rows, columns = p.product.weight.columns;
  u32 tiles = ceil_div(p.product.weight.features, 16);

  // The whole block learns which weights it needs.
  MIR_DEVICE void start() const {}

  MIR_DEVICE bool has_input(u32 column) const { return column < columns; }
  MIR_DEVICE const bf16* input(u32 row, u32 column) const { return p.product.input + u64(row) * columns + column; }
  MIR_DEVICE Place place(u32 tile, u32 column) const { return {tile * 16, column}; }

  // Adds a slice to the tile's sums. `multiply(sums)` adds its plain product.
  template <class Multiply>
  MIR_DEVICE void add(Sums& sums, u32, Place, Multiply multiply) const {
    multiply(sums);
  }

  MIR_DEVICE u32 output_row(u32, u32 row) const { return row; }

  MIR_DEVICE FeaturePair feature_pair(u32 tile, u32 feature) const {
    FeaturePair pair(p.product.epilogue, tile * 16, feature, rows);
    pair.use_rows(p.product.weight, tile * 16 + feature);
    return pair;
  }
};

// Walks a block's slices in the order in which they are multiplied.
struct Cursor {
  u32 tile, round = 0;

  MIR_DEVICE void advance(u32 rounds, u32 tile_stride) {
    if (++round == rounds) round = 0, tile += tile_stride;
  }
};

// Adds the warps' sums of one row and feature pair, always in the same order.
template <u32 kThreads>
MIR_DEVICE float2 reduce_warps(const float4 (&partials)[kThreads], u32 feature, u32 row) {
  float2 total = {0, 0};
#pragma unroll
  for (u32 warp = 0; warp < kThreads / 32; ++warp) {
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

template <class Slices, class Work>
MIR_DEVICE void multiply(const StreamingParams& p) {
  extern __shared__ __align__(128) char memory[];
  // Two sets, so that one barrier for each tile is enough.
  __shared__ float4 partials[2][Work::kWarps * 32];
  __shared__ float squares[Work::kWarps];

  const Slices slices{p.product.weight};
  const Work work{p, slices.columns()};
  const u32 round_columns = Work::kWarps * slices.columns(), rounds = ceil_div(work.columns, round_columns);
  const u32 first_tile = blockIdx.x % p.team, warp_column = warp_id() * slices.columns();
  const u32 ring_bytes = p.stages * slices.bytes(), ring = shared_address(memory) + warp_id() * ring_bytes;
  auto column_of = [&](u32 round) { return round * round_columns + warp_column; };

  Cursor ahead{first_tile};
  auto fetch = [&](u32 stage) {
    if (ahead.tile < work.tiles && column_of(ahead.round) < work.columns) {
      const Place place = work.place(ahead.tile, column_of(ahead.round));
      slices.fetch(ring + stage * slices.bytes(), place.first_row, place.column);
    }
    commit_copies();
    ahead.advance(rounds, p.team);
  };

  // Weights are constant, so memory stays busy with them while the previous kernel drains.
  prefetch_vector(p.norm.weight, work.columns);
  work.start();
  for (u32 stage = 0; stage < p.stages; ++stage) fetch(stage);
  const u32 feature = threadIdx.x % 8, row = threadIdx.x / 8;
  FeaturePair pair = work.feature_pair(first_tile, feature);
  wait_for_previous_kernel();

  const u32 panel = shared_address(memory) + Work::kWarps * ring_bytes;
  InputPanel<Work> input(work, p.norm, panel, p.panel_rounds * round_columns, squares);

  for (u32 tile = first_tile, stage = 0, set = 0; tile < work.tiles; tile += p.team, set ^= 1) {
    if (tile != first_tile && row < work.rows) pair = work.feature_pair(tile, feature);
    const u32 output_row = work.output_row(tile, row);
    const uint2 old = row < work.rows ? pair.load(output_row) : uint2{};
    Sums sums = {};
    for (u32 first = 0; first < rounds; first += p.panel_rounds) {
      if (tile == first_tile || p.panel_rounds < rounds) {
        if (tile != first_tile || first != 0) __syncthreads();
        input.load(first * round_columns);
        __syncthreads();
        // Only now, so that the next kernel's weights do not queue ahead of this one's input.
        release_next_kernel();
      }
      for (u32 round = first; round < min(rounds, first + p.panel_rounds); ++round) {
        wait_for_oldest_slice(p.stages);
        __syncwarp();
        if (column_of(round) < work.columns) {
          const Place place = work.place(tile, column_of(round));
          const u32 operands = input.operands(column_of(round - first));
          work.add(sums, column_of(round), place, [&](Sums& target) {
            slices.multiply(target, ring + stage * slices.bytes(), operands, place.first_row, place.column);
          });
        }
        __syncwarp();
        fetch(stage);
        if (++stage == p.stages) stage = 0;
      }
    }
    partials[set][threadIdx.x] = {sums[0], sums[1], sums[2], sums[3]};
    __syncthreads();
    if (row < work.rows) {
      const float2 total = reduce_warps(partials[set], feature, row);
      const float factor = input.norm_factor(row);
      pair.store(output_row, total.x * factor, total.y * factor, old);
    }
  }
}

}  // namespace streaming

// BLOCKS of 3 leave registers for two blocks of this kernel and one of the next. Any more would
// spill, which costs a BF16 model a twentieth of its speed.
#define MIR_STREAMING_KERNEL(NAME, SLICES, WORK, BLOCKS)                  \
  extern "C" __global__ void __launch_bounds__(WORK::kWarps * 32, BLOCKS) \
      NAME(const __grid_constant__ StreamingParams p) {                   \
    streaming::multiply<streaming::SLICES, WORK>(p);                      \
  }

#define MIR_QUANTIZED_STREAMING_KERNELS(NAME, WORK)                            \
  MIR_STREAMING_KERNEL(NAME##_4bit, QuantizedSlices<FourBitFormats>, WORK, 3)  \
  MIR_STREAMING_KERNEL(NAME##_8bit, QuantizedSlices<EightBitFormats>, WORK, 3) \
  MIR_STREAMING_KERNEL(NAME##_other, QuantizedSlices<OtherFormats>, WORK, 3)
