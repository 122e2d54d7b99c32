// A product for any size and alignment on any supported GPU. A block of 8 warps computes 128
// features for 128 tokens, 64 columns at a time, through three stages of shared memory.
#pragma once

#include "async_copy.cuh"
#include "patches.cuh"

namespace tiled {

constexpr u32 kThreads = 256, kSide = 128, kColumns = 64, kStages = 3;
using Tile = SharedTile<kColumns>;
constexpr u32 kTileBytes = kSide * Tile::kRowBytes;

struct RowMajor {
  const bf16* values;
  u32 rows, columns;

  // Fills the tile from (first_row, first_column), with zeros past the matrix's edges.
  MIR_DEVICE void fetch(Tile tile, u32 first_row, u32 first_column) const {
    const u32 chunk = threadIdx.x % Tile::kChunks, column = first_column + chunk * 8;
    const bool has_whole_chunks = columns % 8 == 0 && are_aligned(values);
#pragma unroll
    for (u32 pass = 0; pass < kSide * Tile::kChunks / kThreads; ++pass) {
      const u32 row = (pass * kThreads + threadIdx.x) / Tile::kChunks;
      const bool is_inside = first_row + row < rows && column < columns;
      const bf16* source = is_inside ? values + u64(first_row + row) * columns + column : values;
      if (has_whole_chunks) {
        copy_async(tile.at(row, chunk), source, is_inside);
      } else {
        fetch_elements(tile.at(row, chunk), source, is_inside ? columns - column : 0);
      }
    }
  }

  __device__ __noinline__ static void fetch_elements(u32 target, const bf16* source, u32 count) {
    store_shared(target, Chunk::of([&](u32 i) { return i < count ? float(source[i]) : 0.0f; }));
  }
};

// `weight.fetch` fills a tile with BF16 values, as RowMajor's does.
template <class Weight>
MIR_DEVICE void multiply(const Product& product, const Weight& weight) {
  extern __shared__ __align__(128) char stages[];
  const RowMajor input{product.input, product.epilogue.rows, product.weight.columns};
  wait_for_previous_kernel();
  const Patches<kSide, kSide> patches{product};
  if (blockIdx.x >= patches.count()) return;
  const Patch patch = patches[blockIdx.x];
  const u32 steps = ceil_div(input.columns, kColumns);

  auto weight_tile = [&](u32 step) { return Tile{shared_address(stages) + step % kStages * 2 * kTileBytes}; };
  auto input_tile = [&](u32 step) { return Tile{weight_tile(step).base + kTileBytes}; };
  auto fetch = [&](u32 step) {
    if (step < steps) {
      weight.fetch(weight_tile(step), patch.first_weight_row, step * kColumns);
      input.fetch(input_tile(step), patch.first_token, step * kColumns);
    }
    commit_copies();
  };

  for (u32 step = 0; step < kStages - 1; ++step) fetch(step);

  // A warp computes 2 x 16 features for 4 x 16 tokens.
  const u32 first_a = warp_id() % 4 * 2, first_b = warp_id() / 4 * 4;
  Sums sums[2][8] = {};
  for (u32 step = 0; step < steps; ++step) {
    wait_for_copies<kStages - 2>();
    __syncthreads();
    fetch(step + kStages - 1);
#pragma unroll
    for (u32 k = 0; k < kColumns / 16; ++k) {
      const Fragment a[2] = {weight_tile(step).load_a(first_a, k), weight_tile(step).load_a(first_a + 1, k)};
#pragma unroll
      for (u32 n = 0; n < 4; ++n) {
        const Fragment b = input_tile(step).load_b(first_b + n, k);
#pragma unroll
        for (u32 i = 0; i < 4; ++i) mma(sums[i / 2][2 * n + i % 2], a[i / 2], b, i % 2);
      }
    }
  }

#pragma unroll
  for (u32 m = 0; m < 2; ++m) {
    const FeaturePair pair = patch.feature_pair(product, (first_a + m) * 16);
#pragma unroll
    for (u32 n = 0; n < 8; ++n) pair.store(patch.first_token + first_b * 16 + n * 8, sums[m][n]);
  }
}

}  // namespace tiled
