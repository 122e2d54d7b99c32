// The ring of the warpgroup product.
#pragma once

#include "hopper.cuh"
#include "tile_split.cuh"

namespace warpgroup {

constexpr u32 kFeatures = kTileFeatures, kConsumers = 256, kMaxStages = 16;

// Numbers for sync_threads, each the first of one for each consumer warpgroup.
constexpr u32 kStagingBarriers = 2, kTurnBarriers = 4;

using Operand = SharedTile<64>;

struct StageBarriers {
  Barrier has_weights, has_input, is_free;

  MIR_DEVICE bool is_filled(u32 parity) { return has_weights.has_completed(parity) & has_input.has_completed(parity); }
  MIR_DEVICE void wait_until_filled(u32 parity) { has_weights.wait(parity), has_input.wait(parity); }
};

// Completes when the second block of a pair has sent its half of a tile.
MIR_DEVICE Barrier& has_second_half() {
  __shared__ Barrier barrier;
  return barrier;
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
