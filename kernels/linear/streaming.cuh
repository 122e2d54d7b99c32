// The linear layer for a few rows, up to 8 a team of blocks, where reading the weights is all
// that costs. It takes those that are too many or too long for vector.cuh.
//
// A block takes tiles of 16 features, cut along their columns into slices, which its warps take in
// turn. Every warp streams its slices through a ring of its own. The warps meet once in a lap of
// several tiles, and two more warps then add their sums and store them. The weights take the MMA's
// wide side and the rows its narrow side.
#pragma once

#include "epilogue.cuh"
#include "input_panel.cuh"
#include "slices.cuh"

namespace streaming {

// Walks one warp's slices. Tiles are counted within the block.
struct Cursor {
  u32 tile = 0, slice = warp_id();

  MIR_DEVICE void advance(u32 tile_slices) {
    slice += kWarps;
    if (slice >= tile_slices) slice -= tile_slices, ++tile;
  }
};

// The warps' sums of one lap. They have room for 8 rows of one tile, or one row of 8 tiles.
struct LapSums {
  float2 pairs[8][kWarps][8];

  // Moves a warp's sums here. `first` is the place of the tile's first row.
  MIR_DEVICE void take(Sums& sums, u32 first, u32 rows) {
#pragma unroll
    for (u32 i = 0; i < 2; ++i) {
      const u32 row = lane_id() % 4 * 2 + i;
      if (row < rows) pairs[first + row][threadIdx.x / 32][lane_id() / 4] = {sums[i], sums[2 + i]};
      sums[i] = sums[2 + i] = 0;
    }
  }

  // Adds the warps' sums, always in the same order.
  MIR_DEVICE float2 total(u32 place, u32 feature) const {
    float2 total = {0, 0};
#pragma unroll
    for (const auto& warp : pairs[place]) total.x += warp[feature].x, total.y += warp[feature].y;
    return total;
  }
};

// In a longer ring it waits for more, which costs nothing: such a ring holds all of a block's weights.
MIR_DEVICE void wait_for_oldest_slice(u32 stages) {
  stages == 2 ? wait_for_copies<1>() : stages == 3 ? wait_for_copies<2>() : wait_for_copies<3>();
}

template <class Slices>
struct Block {
  // Two sets of sums, so that one barrier for each lap is enough.
  struct Shared {
    LapSums sums[2];
    RowSquares squares;
  };

  const StreamingParams& p;
  Shared& shared;

  Slices slices{p.product.weight};
  TeamRows rows{p};
  u32 first_tile = blockIdx.x % p.team, tiles = ceil_div(ceil_div(p.product.weight.features, 16) - first_tile, p.team);
  u32 row_slices = held(ceil_div(rows.columns, slices.columns()));
  // If the input comes in several panels, a lap is one tile.
  bool has_panels = p.panel_slices < row_slices;
  u32 row_shift = has_panels ? 3 : 32 - __clz(rows.count - 1), lap_tiles = 8 >> row_shift;

  MIR_DEVICE Place place_of(Cursor at) const { return {(first_tile + at.tile * p.team) * 16, at.slice * slices.columns()}; }

  MIR_DEVICE CarriedInput carried() const { return {rows, slices.columns()}; }
  MIR_DEVICE u32 stage_bytes() const { return slices.bytes() + (p.carries_input ? carried().bytes() : 0); }

  MIR_DEVICE void multiply(u32 memory) const {
    InputPanel input(rows, p.norm, memory + kWarps * p.stages * stage_bytes(), p.panel_slices * slices.columns());
    // Every warp has a turn in every tile, and with panels they all leave it together.
    const u32 tile_slices = held(has_panels ? ceil_div(row_slices, kWarps) * kWarps : max(row_slices, kWarps));
    const u32 panel_slices = has_panels ? p.panel_slices : tile_slices;
    const u32 slice_bytes = held(stage_bytes()), ring_bytes = p.stages * slice_bytes;
    const u32 ring = held(memory + warp_id() * ring_bytes);
    Cursor ahead;
    auto fetch = [&](u32 stage, bool with_weights, bool with_input) {
      if (ahead.tile < tiles && ahead.slice < row_slices) {
        const Place place = place_of(ahead);
        if (with_weights) slices.fetch(stage, place);
        if (with_input) carried().fetch(stage + slices.bytes(), place.column);
      }
      commit_copies();
      ahead.advance(tile_slices);
    };
    auto fill_ring = [&](bool with_weights) {
      ahead = {};
#pragma unroll 1
      for (u32 stage = 0; stage < p.stages; ++stage) fetch(ring + stage * slice_bytes, with_weights, !with_weights);
    };

    // Weights are constant, so memory stays busy with them while the previous kernel drains.
    fill_ring(true);
    const u32 operands = p.carries_input ? slices.bytes() + carried().operands() : input.operands();
    if (!p.is_input_early) wait_for_previous_kernel();
    p.carries_input ? fill_ring(false) : input.load(0, &shared.squares);
    // Only now, so that the next kernel's weights do not queue ahead of this one's input. That kernel
    // may also rely on all earlier ones having ended, so after an early input the storing warps release it.
    if (!p.is_input_early) release_next_kernel();

    Cursor current;
    for (u32 lap = 0, stage = ring, set = 0; lap < tiles; lap += lap_tiles, set ^= 1) {
      Sums sums = {};
      for (u32 first = 0; first < tile_slices; first += panel_slices) {
        if (has_panels && lap + first > 0) input.reload(first * slices.columns(), lap == 0 ? &shared.squares : nullptr);
        while (current.tile < min(lap + lap_tiles, tiles) && current.slice < first + panel_slices) {
          wait_for_oldest_slice(p.stages);
          __syncwarp();
          const u32 offset = p.carries_input ? stage : (current.slice - first) * slices.columns() * 2;
          if (current.slice < row_slices) add_slice(sums, current, stage, operands + offset);
          __syncwarp();
          fetch(stage, true, p.carries_input);
          stage = stage + slice_bytes == ring + ring_bytes ? ring : stage + slice_bytes;

          const u32 tile = current.tile;
          current.advance(tile_slices);
          if (current.tile != tile) shared.sums[set].take(sums, (tile - lap) << row_shift, rows.count);
        }
      }
      __syncthreads();
    }
  }

  MIR_DEVICE void add_slice(Sums& sums, Cursor at, u32 stage, u32 operands) const {
    slices.with_multiplier([&](auto multiplier) { multiplier(sums, stage, operands, place_of(at)); });
  }

  // A thread stores one feature pair of one row and tile in each lap. All else that it needs for
  // that arrives while the lap is multiplied.
  MIR_DEVICE void store() const {
    const u32 feature = threadIdx.x % 8, place = threadIdx.x / 8 % 8;
    const u32 own_tile = place >> row_shift, row = place - (own_tile << row_shift);
    for (u32 lap = 0, set = 0; lap < tiles; lap += lap_tiles, set ^= 1) {
      const bool stores = row < rows.count && lap + own_tile < tiles;
      const u32 tile = first_tile + (stores ? lap + own_tile : 0) * p.team;
      const u32 output_row = stores ? rows.first + row : ~0u;
      FeaturePair pair(p.product, tile * 16, feature, rows.first + rows.count);
      pair.use_rows(p.product.weight, tile * 16 + feature);
      // A panel's load ends in a barrier, and a reload also begins with one.
      const u32 loads = has_panels ? 2 * ceil_div(row_slices, p.panel_slices) - (lap == 0) : lap == 0;
      const u32 barriers = p.carries_input ? 0 : loads;
      if (p.is_input_early) accompany(barriers);
      wait_for_previous_kernel();
      if (p.is_input_early) release_next_kernel();
      const uint2 old = pair.load(output_row);
      if (!p.is_input_early) accompany(barriers);
      __syncthreads();
      if (!stores) continue;
      const float2 total = shared.sums[set].total(place, feature);
      const float factor = shared.squares.norm_factor(row, rows.columns, p.norm);
      pair.store(output_row, total.x * factor, total.y * factor, old);
    }
  }

  MIR_DEVICE void run() const {
    extern __shared__ __align__(128) char memory[];
    prefetch_vector(p.norm.weight, rows.columns);
    warp_id() < kWarps ? multiply(shared_address(memory)) : store();
  }
};

template <class Slices>
MIR_DEVICE void multiply(const StreamingParams& p) {
  __shared__ typename Block<Slices>::Shared shared;
  Block<Slices>{p, shared}.run();
}

}  // namespace streaming

// Two blocks leave a fifth of the registers to the next kernel. With fewer it would spill, which
// costs a BF16 model a twentieth of its speed.
#define MIR_STREAMING_KERNEL(NAME, SLICES)                                                     \
  extern "C" __global__ void __maxnreg__(80) NAME(const __grid_constant__ StreamingParams p) { \
    streaming::multiply<streaming::SLICES>(p);                                                 \
  }
