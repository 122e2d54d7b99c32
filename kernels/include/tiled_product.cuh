// A product for any size and alignment on any supported GPU. A block computes tiles of 128 features
// for 32 to 128 tokens, 64 columns a step, through a ring of stages in shared memory.
//
// Each of its four warps takes 32 features and all tokens. So a weight is unpacked once, and an operand
// from shared memory serves enough MMAs that they set the speed.
#pragma once

#include "async_copy.cuh"
#include "patches.cuh"
#include "tile_split.cuh"

namespace tiled {

constexpr u32 kThreads = 128, kColumns = 64;
using Tile = SharedTile<kColumns>;

// Fetches kRows rows of a row-major matrix, a step at a time. Columns past the last are zero. Rows past
// the last keep stale values, which reach only sums that are dropped.
//
// The tensor cores idle during a branch, so `fetch` has none, and can lie among the MMAs.
template <u32 kRows>
class RowReader {
 public:
  static constexpr u32 kBytes = kRows * Tile::kRowBytes;

  MIR_DEVICE RowReader(const bf16* values, u32 rows, u32 columns, u32 first_row, u32 first_column)
      : source_(values + u64(first_row + row()) * columns + first_column + chunk() * 8),
        columns_(columns),
        rows_left_(int(rows - first_row) - int(row())),
        columns_left_(int(columns - first_column) - int(chunk() * 8)),
        is_aligned_(columns % 8 == 0 && are_aligned(values)) {}

  // Does the work of the next `fetch`, where rows do not start at multiples of 16 bytes.
  MIR_DEVICE void fetch_unaligned(u32 tile) const {
    if (is_aligned_) return;
#pragma unroll 1
    for (int pass = 0; pass < min(int(kRows), rows_left_); pass += kPassRows) {
      const bf16* source = source_ + u64(pass) * columns_;
      store_shared(target(tile, pass), Chunk::of([&](int i) { return i < columns_left_ ? float(source[i]) : 0.0f; }));
    }
  }

  MIR_DEVICE void fetch(u32 tile, bool is_wanted) {
    const int rows = is_wanted && is_aligned_ ? rows_left_ : 0;
#pragma unroll
    for (int pass = 0; pass < kRows; pass += kPassRows) {
      copy_async_if(pass < rows, target(tile, pass), source_ + u64(pass) * columns_, columns_left_ > 0);
    }
    source_ += kColumns, columns_left_ -= kColumns;
  }

  // Gives the A operands of the warp's first or second 16 features, in order.
  MIR_DEVICE static auto open(u32 tile, u32 m) {
    return [=](u32 k) { return Tile{tile}.load_a(threadIdx.x / 32 * 2 + m, k); };
  }

 private:
  static constexpr int kPassRows = kThreads / Tile::kChunks;

  MIR_DEVICE static u32 row() { return threadIdx.x / Tile::kChunks; }
  MIR_DEVICE static u32 chunk() { return threadIdx.x % Tile::kChunks; }
  MIR_DEVICE static u32 target(u32 tile, u32 pass) { return Tile{tile}.at(row(), chunk()) + pass * Tile::kRowBytes; }

  const bf16* source_;
  u32 columns_;
  int rows_left_, columns_left_;
  bool is_aligned_;
};

// Any kind of weights has these members, and a reader with those of a RowReader.
struct Bf16Weights {
  const Matrix& weight;

  MIR_DEVICE static u32 bytes() { return RowReader<kTileFeatures>::kBytes; }

  template <class Use>
  MIR_DEVICE void with_reader(u32 first_row, u32 first_column, Use use) const {
    use(RowReader<kTileFeatures>(static_cast<const bf16*>(weight.values), weight.rows, weight.columns, first_row,
                                 first_column));
  }
};

template <u32 kTokens, class Weights>
struct Block {
  static constexpr u32 kSets = kTokens / 8;
  using Input = RowReader<kTokens>;

  const TiledParams& p;
  u32 ring;

  Weights weights{p.product.weight};
  u32 stage_bytes = Input::kBytes + ceil_div(weights.bytes(), 128) * 128, feature = threadIdx.x / 32 * 32;

  template <class Reader>
  MIR_DEVICE void accumulate(Sums (&sums)[2][kSets], Reader reader, const Patch& patch, Span steps) const {
    Input input(p.product.input, patch.end_token, p.product.weight.columns, patch.first_token, steps.begin * kColumns);
    const u32 count = steps.end - steps.begin, last_stage = ring + (p.stages - 1) * stage_bytes;
    auto fetch_unaligned = [&](u32 stage, u32 step) {
      if (step < count) input.fetch_unaligned(stage), reader.fetch_unaligned(stage + Input::kBytes);
    };
    auto fetch = [&](u32 stage, u32 step) {
      reader.fetch(stage + Input::kBytes, step < count), input.fetch(stage, step < count);
      commit_copies();
    };
#pragma unroll 1
    for (u32 step = 0, stage = ring; stage < last_stage; ++step, stage += stage_bytes)
      fetch_unaligned(stage, step), fetch(stage, step);

#pragma unroll 1
    for (u32 step = 0, stage = ring, spare = last_stage; step < count; ++step) {
      wait_for_copies(p.stages - 2);
      __syncthreads();
      fetch_unaligned(spare, step + p.stages - 1);
      auto upper = reader.open(stage + Input::kBytes, 0), lower = reader.open(stage + Input::kBytes, 1);
#pragma unroll
      for (u32 k = 0; k < kColumns / 16; ++k) {
        const Fragment a[2] = {upper(k), lower(k)};
#pragma unroll
        for (u32 n = 0; n < kTokens / 16; ++n) {
          const Fragment b = Tile{stage}.load_b(n, k);
#pragma unroll
          for (u32 j = 0; j < 4; ++j) mma(sums[j / 2][2 * n + j % 2], a[j / 2], b, j % 2);
        }
        if (k == 0) fetch(spare, step + p.stages - 1);
      }
      spare = stage, stage = stage == last_stage ? ring : stage + stage_bytes;
    }
    __syncthreads();
  }

  // The sums pass through the empty ring, so that the epilogue can be a loop: it is long, and every
  // driver compiles it anew.
  MIR_DEVICE void store(const Sums (&sums)[kSets], const Patch& patch, u32 offset) const {
    float4* own = static_cast<float4*>(__cvta_shared_to_generic(ring)) + threadIdx.x;
#pragma unroll
    for (u32 set = 0; set < kSets; ++set)
      own[set * kThreads] = {sums[set][0], sums[set][1], sums[set][2], sums[set][3]};
    const FeaturePair pair = patch.feature_pair(p.product, offset);
    p.is_regular ? store_transposed(own, pair, patch, offset) : store_direct(own, pair, patch);
  }

  // Two outputs at a time, with the old values of several sets in flight. It gives the bits of the other way.
  MIR_DEVICE void store_transposed(const float4* own, const FeaturePair& pair, const Patch& patch, u32 offset) const {
    constexpr u32 kBatch = 4;
    const Epilogue& epilogue = p.product.epilogue;
    const TransposedOutput output(epilogue, patch, offset);
#pragma unroll 1
    for (u32 first = 0; first * 8 < patch.tokens(); first += kBatch) {
      u32 old[kBatch][2] = {};
#pragma unroll
      for (u32 i = 0; i < 2 * kBatch; ++i) {
        const u32 set = first + i / 2, half = i % 2;
        if (epilogue.keep != 0 && output.has(set, half)) old[i / 2][half] = *output.at(set, half);
      }
#pragma unroll
      for (u32 i = 0; i < kBatch; ++i) {
        auto store = [&](u32 half, float even, float odd) {
          const u32 kept = transpose_matrix(old[i][half]);
          const u32 word = transpose_matrix(pack_bf16(fmaf(epilogue.keep, low_bf16(kept), __fmul_rn(even, epilogue.scale)),
                                                      fmaf(epilogue.keep, high_bf16(kept), __fmul_rn(odd, epilogue.scale))));
          if (output.has(first + i, half)) *output.at(first + i, half) = word;
        };
        const float4 values = own[(first + i) * kThreads];
        if (pair.is_fused()) {
          store(0, pair.gated(values.x, values.z), pair.gated(values.y, values.w));
        } else {
          const float2 even = pair.biased(values.x, values.z), odd = pair.biased(values.y, values.w);
          store(0, even.x, odd.x), store(1, even.y, odd.y);
        }
      }
    }
  }

  // It handles every epilogue and alignment.
  MIR_DEVICE void store_direct(const float4* own, const FeaturePair& pair, const Patch& patch) const {
    const u32 token = patch.first_token + lane_id() % 4 * 2;
    uint2 next[2] = {pair.load(token), pair.load(token + 1)};
#pragma unroll 1
    for (u32 set = 0; set * 8 < patch.tokens(); ++set) {
      const uint2 old[2] = {next[0], next[1]};
      if (set + 1 < kSets) next[0] = pair.load(token + set * 8 + 8), next[1] = pair.load(token + set * 8 + 9);
      const float4 values = own[set * kThreads];
      pair.store(token + set * 8, values.x, values.z, old[0]),
          pair.store(token + set * 8 + 1, values.y, values.w, old[1]);
    }
  }

  MIR_DEVICE void run() const {
    const Patches<kTileFeatures, kTokens> patches{p.product};
    for_each_segment(p.split, patches.count(), [&](const Segment& segment) {
      const Patch patch = patches[segment.tile];
      Sums sums[2][kSets] = {};
      weights.with_reader(patch.first_weight_row, segment.steps.begin * kColumns,
                          [&](auto reader) { accumulate(sums, reader, patch, segment.steps); });
#pragma unroll
      for (u32 m = 0; m < 2; ++m) {
        if (p.split.is_across_blocks) {
          store_part(p.split, segment, feature + m * 16, patch.tokens(), sums[m]);
        } else if (fold_part(p.split, segment, feature + m * 16, sums[m])) {
          store(sums[m], patch, feature + m * 16);
        }
      }
      __syncthreads();
    });
  }
};

template <u32 kTokens, class Weights>
MIR_DEVICE void multiply(const TiledParams& p) {
  extern __shared__ __align__(128) char ring[];
  wait_for_previous_kernel();
  Block<kTokens, Weights>{p, shared_address(ring)}.run();
}

}  // namespace tiled

#define MIR_TILED_KERNEL(NAME, WEIGHTS, TOKENS, RESIDENT)                   \
  extern "C" __global__ void __launch_bounds__(tiled::kThreads, RESIDENT)   \
      NAME##_##TOKENS(const __grid_constant__ TiledParams p) {              \
    tiled::multiply<TOKENS, WEIGHTS>(p);                                    \
  }

#define MIR_TILED_KERNELS(NAME, WEIGHTS) \
  MIR_TILED_KERNEL(NAME, WEIGHTS, 32, 4) \
  MIR_TILED_KERNEL(NAME, WEIGHTS, 64, 3) \
  MIR_TILED_KERNEL(NAME, WEIGHTS, 128, 2)
