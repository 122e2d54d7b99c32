// How blocks go through the tiles of a product, and where the sums of a tile's parts wait.
#pragma once

#include "mma.cuh"
#include "params/products.h"

constexpr u32 kTileFeatures = 128;

// The steps that a block takes of one tile, summing from zero.
struct Segment {
  u32 tile;
  Span steps;
};

template <class Visit>
MIR_DEVICE void for_each_segment(const TileSplit& split, u32 tiles, Visit visit) {
  const bool is_split = split.is_across_blocks;
  const u32 first = blockIdx.x * split.run_steps;
  u32 tile = is_split ? first / split.tile_steps : blockIdx.x, step = is_split ? first % split.tile_steps : 0;
  for (u32 left = is_split ? split.run_steps : ~0u; tile < tiles && left > 0;) {
    const u32 count = min(min(left, split.run_steps), split.tile_steps - step);
    left -= count, step += count;
    visit(Segment{tile, {step - count, step}});
    if (step == split.tile_steps) step = 0, tile += is_split ? 1 : gridDim.x;
  }
}

// Leaves a warp's sums of the 16 features from `feature` on for finish.cu, as far as the tile has `tokens`.
template <u32 kSets>
MIR_DEVICE void store_part(const TileSplit& split, const Segment& segment, u32 feature, u32 tokens,
                           const Sums (&sums)[kSets]) {
  const u32 token = lane_id() % 4 * 2;
  float* part =
      split.partials + ((blockIdx.x + segment.tile) * kSets * 8 + token) * kTileFeatures + feature + lane_id() / 4;
#pragma unroll
  for (u32 set = 0; set < kSets; ++set) {
    if (set * 8 + token >= tokens) break;
#pragma unroll
    for (u32 i = 0; i < 4; ++i) part[(set * 8 + i % 2) * kTileFeatures + i / 2 * 8] = sums[set][i];
  }
}

// Within one block, adds those sums to the ones of the tile's earlier runs, as finish.cu would. A second
// set would not fit in registers, so they wait in the L2 cache. Returns whether they are now complete.
template <u32 kSets>
MIR_DEVICE bool fold_part(const TileSplit& split, const Segment& segment, u32 feature, Sums (&sums)[kSets]) {
  if (split.run_steps == split.tile_steps) return true;
  // The shuffle keeps this address from being worked out early, and taking registers from the product.
  const u32 own = __shfl_sync(kAllLanes, blockIdx.x * 8 + feature / 16, 0) * kSets * 32 + lane_id();
  float4* earlier = reinterpret_cast<float4*>(split.partials) + own;
  if (segment.steps.end > split.run_steps) {
#pragma unroll
    for (u32 set = 0; set < kSets; ++set) {
      const float4 total = __ldcg(earlier + set * 32);
      sums[set][0] += total.x, sums[set][1] += total.y, sums[set][2] += total.z, sums[set][3] += total.w;
    }
  }
  if (segment.steps.end == split.tile_steps) return true;
#pragma unroll
  for (u32 set = 0; set < kSets; ++set)
    __stcg(earlier + set * 32, {sums[set][0], sums[set][1], sums[set][2], sums[set][3]});
  return false;
}
