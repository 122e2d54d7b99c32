// The product of up to four rows by a plain weight, or of one by the experts that its token selected.
//
// It is streaming.cuh's way, cut down to what so few rows need. Such a product often takes only a few microseconds, in
// which each of a warp's instructions costs about four cycles. So a block's warps take all its slices in turn, in a
// short loop, and meet only at the end. Two more warps prepare the epilogue meanwhile.
#pragma once

#include "epilogue.cuh"
#include "slices.cuh"

namespace vector {

using streaming::Place;

// A slice of one of the block's tiles.
struct Item {
  u32 tile, slice;
};

// Any `Work` says what the tiles and slices of a launch mean, and has these members.
template <u32 kMostRows>
struct PlainWork {
  static constexpr u32 kWarps = 8, kRows = kMostRows;
  static constexpr bool kIsRouted = false;

  const VectorParams& p;
  u32 slice_columns;
  u32 first_tile = blockIdx.x;

  // The whole block learns which weights it needs, and calls `fetch` as soon as it knows.
  MIR_DEVICE void start(auto fetch) const { fetch(); }

  MIR_DEVICE Place place(u32 tile, u32 slice) const { return {tile * 16, slice * slice_columns}; }
  // The first of the rows that a slice multiplies.
  MIR_DEVICE const bf16* input(u32) const { return p.product.input; }

  // What multiplies the lane's two sums of a slice, and a request for what that will read.
  MIR_DEVICE float2 factors(u32, Place) const { return {1, 1}; }
  MIR_DEVICE void prefetch(Place) const {}

  MIR_DEVICE u32 first_output_row(u32) const { return 0; }

  MIR_DEVICE FeaturePair feature_pair(u32 tile, u32 feature) const {
    FeaturePair pair(p.product, tile * 16, feature, p.product.epilogue.rows);
    pair.use_rows(p.product.weight, tile * 16 + feature);
    return pair;
  }
};

// The bytes from one row of the input to the next, in shared memory. The padding avoids bank conflicts.
template <u32 kRows>
MIR_DEVICE u32 row_bytes(u32 columns) {
  return columns * 2 + (kRows > 1 ? VECTOR_ROW_PADDING : 0);
}

// An input times any norm's weights, in shared memory, with zeros up to `width`. The norm's factor is the same for a
// whole row, so it scales the sums.
template <u32 kThreads, u32 kRows>
struct Panel {
  const VectorParams& p;
  u32 base, rows, width;

  MIR_DEVICE bool has_norm() const { return p.norm.weight != nullptr; }

  MIR_DEVICE static float* squares(u32 row) {
    __shared__ __align__(16) float parts[kRows][kThreads];
    return parts[row];
  }

  // The whole block loads it, two chunks of each row at a time. A barrier must follow.
  MIR_DEVICE void load(const bf16* source) const {
    const u32 columns = p.product.weight.columns;
    const float offset = has_norm() ? p.norm.offset : 1;
    float sums[kRows] = {};
#pragma unroll 1
    for (u32 first = threadIdx.x * 8; first < width; first += 2 * kThreads * 8) {
      Chunk values[2][kRows] = {}, weights[2] = {};
#pragma unroll
      for (u32 j = 0, i = first; j < 2; ++j, i += kThreads * 8) {
        if (i >= columns) continue;
        if (has_norm()) weights[j] = Chunk::load(p.norm.weight + i);
#pragma unroll
        for (u32 row = 0; row < kRows; ++row) {
          // An early input has had no wait to clear the L1 cache of an older one.
          const auto* own = reinterpret_cast<const uint4*>(source + row * columns + i);
          if (row < rows) values[j][row] = __builtin_bit_cast(Chunk, __ldcg(own));
        }
      }
#pragma unroll
      for (u32 j = 0, i = first; j < 2 && i < width; ++j, i += kThreads * 8) {
#pragma unroll
        for (u32 row = 0; row < kRows; ++row) {
          const Chunk& own = values[j][row];
          const Chunk normed = Chunk::of([&](int e) { return own[e] * (weights[j][e] + offset); });
          if (row < rows) store_shared(base + row * row_bytes<kRows>(width) + i * 2, normed);
          sums[row] += own.sum_of_squares();
        }
      }
    }
#pragma unroll
    for (u32 row = 0; row < kRows; ++row) squares(row)[threadIdx.x] = sums[row];
  }

  // Each eight lanes of a whole warp find that of one row.
  MIR_DEVICE float factor(u32 row) const {
    float sum = 0;
#pragma unroll
    for (u32 first = 0; first < kThreads; first += 32) {
      const float4 parts = reinterpret_cast<const float4*>(squares(row) + first)[lane_id() % 8];
      sum += (parts.x + parts.y) + (parts.z + parts.w);
    }
    return inverse_rms(lanes_sum<1, 4>(sum), p.product.weight.columns, p.norm);
  }
};

// Shared memory holds the warps' sums for each tile, their rings, and a panel of the input. Without that, each slice
// brings its columns of the input along.
template <class Slices, class Work>
struct Block {
  static constexpr u32 kWarps = Work::kWarps, kThreads = (kWarps + 2) * 32, kRows = Work::kRows;
  static constexpr u32 kStages = VECTOR_STAGES;
  using RowSums = float2[kWarps][8];

  const VectorParams& p;
  // For each tile, those of each row.
  RowSums* sums;

  Slices slices{p.product.weight};
  Work work{p, slices.columns()};
  bool has_panel = p.has_panel, multiplies = warp_id() < kWarps;
  u32 tiles = p.block_tiles - (work.first_tile >= p.full_blocks), turns = ceil_div(tiles * p.slices, kWarps);
  // Unlike warp_id, this keeps the loop's arithmetic off the uniform datapath, and among the MMAs.
  u32 warp = threadIdx.x / 32;
  u32 rows = kRows == 1 ? 1 : p.product.epilogue.rows, carried_bytes = row_bytes<kRows>(slices.columns());
  u32 stage_bytes = slices.bytes() + (has_panel ? 0 : rows * carried_bytes);
  u32 rings = shared_address(sums + p.block_tiles * rows), ring = rings + warp * kStages * stage_bytes;
  Panel<kThreads, kRows> panel{p, rings + kWarps * kStages * stage_bytes, rows, p.slices * slices.columns()};

  MIR_DEVICE Item first_item() const { return advanced({}, warp); }

  MIR_DEVICE Item advanced(Item item, u32 count = kWarps) const {
    const u32 slice = item.slice + count, passed = p.slices < kWarps ? slice * p.slices_inverse >> 8 : slice >= p.slices;
    return {item.tile + passed, slice - passed * p.slices};
  }

  // A warp's last turn may lie past the last tile. It then repeats that one, and drops the sums.
  MIR_DEVICE Place place_of(Item item) const {
    return work.place(work.first_tile + min(item.tile, tiles - 1) * p.team, item.slice);
  }

  MIR_DEVICE void fetch_weights(u32 stage, Item item) const {
    const Place place = place_of(item);
    slices.fetch(stage, place), work.prefetch(place);
  }

  MIR_DEVICE void fetch_input(u32 stage, Item item) const {
    const u32 own = lane_id() * 8, column = place_of(item).column + own;
    const bool is_inside = column < p.product.weight.columns;
    const bf16* source = work.input(item.slice) + (is_inside ? column : 0);
#pragma unroll
    for (u32 row = 0; row < kRows; ++row) {
      const u32 target = stage + slices.bytes() + row * carried_bytes + own * 2;
      const bool is_wanted = !has_panel && row < rows && own < slices.columns();
      // Such an input of several rows is never early, so a wait has cleared the L1 cache of older ones.
      kRows == 1 ? copy_async_if(is_wanted, target, source, is_inside)
                 : copy_cached_if(is_wanted, target, source + row * p.product.weight.columns, is_inside);
    }
  }

  // Returns the item that comes next.
  MIR_DEVICE Item fill_ring(auto fetch) const {
    Item item = first_item();
#pragma unroll 1
    for (u32 turn = 0; turn < kStages; ++turn) {
      if (turn < turns) fetch(ring + turn * stage_bytes, item), item = advanced(item);
      commit_copies();
    }
    return item;
  }

  MIR_DEVICE void add(const Sums& part, u32 tile, float2 factors) const {
#pragma unroll
    for (u32 i = 0; i < min(kRows, 2); ++i) {
      const u32 row = lane_id() % 4 * 2 + i;
      float2& own = sums[tile * rows + row][warp][lane_id() / 4];
      if (row < rows) own = {fmaf(part[i], factors.x, own.x), fmaf(part[2 + i], factors.y, own.y)};
    }
  }

  MIR_DEVICE void multiply(Item ahead, auto multiplier) const {
    const u32 own_operand =
        min(lane_id() % 8, rows - 1) * (has_panel ? row_bytes<kRows>(panel.width) : carried_bytes) + lane_id() / 8 * 16;
    Item item = first_item();
#pragma unroll 1
    for (u32 turn = 0, stage = ring; turn < turns; ++turn) {
      const Place place = place_of(item);
      const float2 factors = work.factors(item.slice, place);
      const u32 operands = (has_panel ? panel.base + place.column * 2 : stage + slices.bytes()) + own_operand;
      wait_for_copies<kStages - 1>();
      __syncwarp();
      Sums part = {};
      multiplier(part, stage, operands, place);
      if (item.tile < tiles) add(part, item.tile, factors);
      __syncwarp();
      if (turn + kStages < turns) fetch_weights(stage, ahead), fetch_input(stage, ahead);
      commit_copies();
      item = advanced(item), ahead = advanced(ahead);
      stage = stage + stage_bytes == ring + kStages * stage_bytes ? ring : stage + stage_bytes;
    }
  }

  // A thread stores a feature pair of one row and tile at a time. The warps that did not multiply take the first tiles.
  MIR_DEVICE void store() const {
    constexpr u32 kWarpTiles = 4 / kRows, kAtOnce = (kWarps + 2) * kWarpTiles;
    const u32 feature = lane_id() % 8, row = lane_id() / 8 % kRows;
    const u32 start = (multiplies ? warp_id() + 2 : warp_id() - kWarps) * kWarpTiles;
    if (start >= tiles) return __syncthreads();
    const float factor = panel.has_norm() ? panel.factor(row) : 1;
#pragma unroll 1
    for (u32 first = start; first < tiles; first += kAtOnce) {
      const u32 own = first + lane_id() / 8 / kRows, tile = work.first_tile + min(own, tiles - 1) * p.team;
      const bool stores = own < tiles && row < rows;
      const u32 output_row = stores ? work.first_output_row(tile) + row : ~0u;
      const FeaturePair pair = work.feature_pair(tile, feature);
      wait_and_release();
      const uint2 old = pair.load(output_row);
      if (first == start) __syncthreads();
      float2 total = {0, 0};
#pragma unroll
      for (const auto& part : sums[stores ? own * rows + row : 0]) total.x += part[feature].x, total.y += part[feature].y;
      pair.store(output_row, total.x * factor, total.y * factor, old);
    }
  }

  MIR_DEVICE void run() const {
    auto load_panel = [&] { panel.load(work.input(0)); };
    // Memory idles until the experts are known, so all else comes first that can.
    const bool loads_first = Work::kIsRouted && has_panel && p.is_input_early;
    if (loads_first) load_panel();
    // The next kernel is released only later, so that its weights do not queue ahead of these.
    if (Work::kIsRouted && !p.is_routed_early) wait_for_previous_kernel();

    // Weights are constant, so memory stays busy with them while the previous kernel drains.
    Item ahead;
    work.start([&] {
      if (multiplies) ahead = fill_ring([&](u32 stage, Item item) { fetch_weights(stage, item); });
    });
    if (!loads_first) prefetch_vector(p.norm.weight, p.product.weight.columns);
#pragma unroll 1
    for (u32 i = lane_id() / 8; multiplies && i < tiles * rows; i += 4) sums[i][warp][lane_id() % 8] = {0, 0};

    if (!p.is_input_early) wait_and_release();
    if (!has_panel && multiplies) fill_ring([&](u32 stage, Item item) { fetch_input(stage, item); });
    if (has_panel && !loads_first) load_panel(), __syncthreads();
    if (multiplies) slices.with_multiplier([&](auto multiplier) { multiply(ahead, multiplier); });
    store();
  }
};

template <class Slices, class Work>
MIR_DEVICE void multiply(const VectorParams& p) {
  extern __shared__ __align__(128) char memory[];
  using Block = Block<Slices, Work>;
  Block{p, reinterpret_cast<typename Block::RowSums*>(memory)}.run();
}

}  // namespace vector

// Two blocks leave a fifth of the registers to the next kernel.
#define MIR_VECTOR_KERNEL(NAME, SLICES, WORK)                                               \
  extern "C" __global__ void __maxnreg__(80) NAME(const __grid_constant__ VectorParams p) { \
    vector::multiply<streaming::SLICES, WORK>(p);                                           \
  }
