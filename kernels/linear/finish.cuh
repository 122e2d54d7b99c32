// Adds the parts of a split product in a fixed order, and applies a regular epilogue.
//
// A thread takes 8 outputs, and grid y counts rows.
#pragma once

#include "epilogue.cuh"
#include "tile_split.cuh"

struct Octet {
  float values[8];

  MIR_DEVICE static Octet load(const float* source) {
    const float4 low = reinterpret_cast<const float4*>(source)[0], high = reinterpret_cast<const float4*>(source)[1];
    return {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  }

  // The octet whose element i is `element(i)`.
  template <class Element>
  MIR_DEVICE static Octet of(Element element) {
    Octet octet;
#pragma unroll
    for (u32 i = 0; i < 8; ++i) octet.values[i] = element(i);
    return octet;
  }

  MIR_DEVICE float operator[](u32 index) const { return values[index]; }
};

// The parts that are in flight together.
constexpr u32 kBatch = 4;

// The scaled and biased sums of the 8 weight rows from `row`.
MIR_DEVICE Octet add_parts(const FinishParams& p, u32 token, u32 row) {
  const Epilogue& epilogue = p.product.epilogue;
  const u32 tile = banded_place(row / kTileFeatures, token / p.tile_tokens,
                                ceil_div(p.product.weight.features, kTileFeatures), ceil_div(epilogue.rows, p.tile_tokens));
  const Span blocks = blocks_of_tile(tile, p.split.tile_steps, p.split.run_steps);
  const u32 part_len = p.tile_tokens * kTileFeatures;
  const float* part = p.split.partials + tile * part_len + token % p.tile_tokens * kTileFeatures + row % kTileFeatures;
  if (epilogue.row_scales != nullptr) prefetch_to_l1(epilogue.row_scales + row);
  const Chunk bias = epilogue.bias == nullptr ? Chunk{} : Chunk::load(epilogue.bias + row);
  wait_for_previous_kernel();

  Octet sums = {};
#pragma unroll 1
  for (u32 first = blocks.begin; first < blocks.end; first += kBatch) {
    Octet parts[kBatch] = {};
#pragma unroll
    for (u32 i = 0; i < kBatch; ++i) {
      if (first + i < blocks.end) parts[i] = Octet::load(part + (first + i) * part_len);
    }
#pragma unroll
    for (const Octet& next : parts) sums = Octet::of([&](u32 i) { return sums[i] + next[i]; });
  }
  const float unit = unit_of(p.product.weight);
  return Octet::of([&](u32 i) {
    return sums[i] * (epilogue.row_scales == nullptr ? unit : epilogue.row_scales[row + i]) + bias[i];
  });
}

// Returns what it stored, if that is BF16.
MIR_DEVICE Chunk finish_outputs(const FinishParams& p, u32 token, u32 column) {
  const Epilogue& epilogue = p.product.epilogue;
  const u64 index = u64(token) * epilogue.output_stride + column;
  const bool is_gated = epilogue.gating == GATING_FUSED;
  bf16* output = static_cast<bf16*>(epilogue.output) + index;
  // The product waited for all earlier kernels before it let this one start, and writes only parts.
  const bool keeps_bf16 = epilogue.keep != 0 && !epilogue.is_f32;
  const auto old = __builtin_bit_cast(Chunk, keeps_bf16 ? __ldcg(reinterpret_cast<const uint4*>(output)) : uint4{});
  Octet values = add_parts(p, token, is_gated ? gated_row(column, 0) : column);
  if (is_gated) {
    const Octet up = add_parts(p, token, gated_row(column, 1));
    values = Octet::of([&](u32 i) { return apply_gate(epilogue.gate, values[i], up[i]); });
  }
  values = Octet::of([&](u32 i) { return __fmul_rn(values[i], epilogue.scale); });
  if (epilogue.is_f32) {
    float* floats = static_cast<float*>(epilogue.output) + index;
#pragma unroll
    for (u32 i = 0; i < 8; ++i) floats[i] = values[i] + (epilogue.keep == 0 ? 0 : floats[i]);
    return {};
  }
  const Chunk result = Chunk::of([&](u32 i) {
    if (!p.rounds_twice) return values[i] + old[i];
    return keeps_bf16 ? float(bf16(values[i])) + old[i] : values[i];
  });
  result.store(output);
  return result;
}

// Finishes the block's outputs, and applies any norm, for which `row_sum` adds a number from each thread of the row.
template <class RowSum>
MIR_DEVICE void finish_and_norm(const FinishParams& p, RowSum row_sum) {
  const u32 features = p.product.epilogue.output_features, column = (blockIdx.x * blockDim.x + threadIdx.x) * 8;
  const bool is_inside = column < features;
  const Norm& norm = p.normed.norm;
  const Chunk weights = is_inside && norm.weight != nullptr ? Chunk::load(norm.weight + column) : Chunk{};
  const Chunk values = is_inside ? finish_outputs(p, blockIdx.y, column) : Chunk{};
  if (norm.weight == nullptr) return;

  const float factor = inverse_rms(row_sum(values.sum_of_squares()), features, norm);
  if (!is_inside) return;
  Chunk::of([&](u32 i) {
    return values[i] * factor * (weights[i] + norm.offset);
  }).store(p.normed.output + u64(blockIdx.y) * features + column);
}
