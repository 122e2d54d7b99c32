// A product with a matrix for each head: from a query to the latents' space, and from there to a value.
//
// A block takes 64 features of one head, for up to 32 rows. Its weights are few enough to reach
// registers while the previous kernel runs. A lane takes 8 neighbouring columns of both operands, which
// only reorders the sum.
#include "async_copy.cuh"
#include "mma.cuh"
#include "params/latent.h"

constexpr u32 kThreads = HEAD_PRODUCT_FEATURES / 16 * 32;

template <u32 kColumns>
MIR_DEVICE void head_product(const HeadProductParams& p) {
  constexpr u32 kSteps = kColumns / 32, kChunks = kColumns / 8, kRowBytes = kColumns * 2 + HEAD_PRODUCT_PADDING;
  extern __shared__ __align__(128) char memory[];
  const u32 head = blockIdx.y, g = lane_id() / 4, t = lane_id() % 4;
  const u32 first_feature = blockIdx.z * HEAD_PRODUCT_FEATURES + warp_id() * 16;
  const u32 first_row = blockIdx.x * HEAD_PRODUCT_TOKENS, rows = min(p.rows - first_row, HEAD_PRODUCT_TOKENS);

  Chunk weights[kSteps][2];
#pragma unroll
  for (u32 i = 0; i < 2 * kSteps; ++i) {
    const u32 feature = first_feature + i % 2 * 8 + g, column = i / 2 * 32 + t * 8;
    const bf16* source = p.weight + u64(head * p.features + feature) * p.weight_stride + column;
    weights[i / 2][i % 2] = feature < p.features && column < p.columns ? Chunk::load(source) : Chunk{};
  }
  // The wait comes first, so that attention can read the latents as soon as it starts.
  wait_and_release();

  for (u32 i = threadIdx.x; i < rows * kChunks; i += kThreads) {
    const u32 row = i / kChunks, column = i % kChunks * 8;
    const bf16* source = p.input + (u64(first_row + row) * p.heads + head) * p.input_stride + column;
    copy_async(shared_address(memory) + row * kRowBytes + column * 2, source, column < p.columns);
  }
  wait_for_all_copies();
  __syncthreads();

#pragma unroll 2
  for (u32 row = g; row < rows + g; row += 8) {
    const Chunk* input = reinterpret_cast<const Chunk*>(memory + min(row, rows - 1) * kRowBytes) + t;
    Sums sums[2] = {};
#pragma unroll
    for (u32 step = 0; step < kSteps; ++step) {
      const Chunk x = input[step * 4];
      const u32 *low = weights[step][0].words, *high = weights[step][1].words;
      mma(sums[0], {low[0], high[0], low[1], high[1]}, x.words[0], x.words[1]);
      mma(sums[1], {low[2], high[2], low[3], high[3]}, x.words[2], x.words[3]);
    }
    bf16* output = p.output + (u64(first_row + row) * p.heads + head) * p.features;
#pragma unroll
    for (u32 half = 0; half < 2; ++half) {
      const u32 feature = first_feature + half * 8 + t * 2, i = 2 * half;
      const u32 pair = transpose_matrix(pack_bf16(sums[0][i] + sums[1][i], sums[0][i + 1] + sums[1][i + 1]));
      if (row < rows && feature < p.features) *reinterpret_cast<u32*>(output + feature) = pair;
    }
  }
}

#define MIR_HEAD_PRODUCT(COLUMNS)                                              \
  extern "C" __global__ void __launch_bounds__(kThreads)                       \
      head_product_##COLUMNS(const __grid_constant__ HeadProductParams p) {    \
    head_product<COLUMNS>(p);                                                  \
  }

MIR_HEAD_PRODUCT(256)
MIR_HEAD_PRODUCT(512)
