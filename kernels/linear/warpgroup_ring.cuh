// The ring of the warpgroup product, and the order in which a block goes through it.
#pragma once

#include "hopper.cuh"
#include "params/products.h"

namespace warpgroup {

constexpr u32 kFeatures = 128, kConsumers = 256, kMaxStages = 16;

using Operand = SharedTile<64>;

struct StageBarriers {
  Barrier has_weights, has_input, is_free;
};

// The steps that a block takes of one tile.
struct Segment {
  u32 tile;
  Span steps;
};

template <class Visit>
MIR_DEVICE void for_each_segment(const TileSplit& split, u32 tiles, Visit visit) {
  const bool is_split = split.partials != nullptr;
  const u32 first = blockIdx.x * split.block_steps;
  u32 tile = is_split ? first / split.tile_steps : blockIdx.x, step = is_split ? first % split.tile_steps : 0;
  for (u32 left = is_split ? split.block_steps : ~0u; tile < tiles && left > 0; tile += is_split ? 1 : gridDim.x) {
    const u32 count = min(left, split.tile_steps - step);
    visit(Segment{tile, {step, step + count}});
    left -= count, step = 0;
  }
}

// The box of up to `rows` rows from `first_row`. Shared memory past its rows keeps stale values,
// which reach only sums that are dropped.
struct Box {
  const TensorMap& map;
  u32 rows;

  MIR_DEVICE Box(const RowBoxes& boxes, u32 first_row, u32 whole_rows)
      : map(first_row == boxes.last_row ? boxes.last : boxes.whole),
        rows(first_row == boxes.last_row ? boxes.last_rows : whole_rows) {}
};

}  // namespace warpgroup
