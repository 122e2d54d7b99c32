// The parameters of the kernels of a vision tower.
#pragma once

#include "attention.h"

/** The rows of `heads` are an image's patches. Its rotation is that of half a head. */
typedef struct GridRotationParams {
  Heads heads;
  uint32_t kv_heads;
  uint32_t head_size;
  uint32_t columns;
  /** Whether the halves of a head turn with each other, and not each within itself. */
  uint32_t is_whole;
} GridRotationParams;

typedef struct CutParams {
  /** `[row][column][3]`. */
  const uint8_t* pixels;
  /** A row for each column of patches, and for each row of them. Or a square table, and null. */
  const bf16* tables[2];
  bf16* patches;
  bf16* positions;
  /** The patches in a row. */
  uint32_t columns;
  uint32_t patch_size;
  uint32_t features;
  uint32_t table_side;
  uint32_t frames;
  uint32_t is_planar;
  /** A channel's byte becomes `byte * factor + offset`. */
  float factors[3];
  float offsets[3];
} CutParams;

/** The rows of each square of `size` by `size` patches leave together. */
typedef struct LayerNormParams {
  const bf16* input;
  const float* weight;
  const float* bias;
  bf16* output;
  /** The patches in a row. */
  uint32_t columns;
  uint32_t size;
  uint32_t features;
  float epsilon;
} LayerNormParams;

typedef struct GeluParams {
  bf16* values;
  uint32_t features;
  uint32_t is_exact;
} GeluParams;

/** `output = (factor * (the sum of a block of patches) - bias) * scale`. */
typedef struct PoolParams {
  const bf16* input;
  /** One value for each feature, or both null. */
  const float* bias;
  const float* scale;
  bf16* output;
  /** The patches in a row. */
  uint32_t columns;
  uint32_t size;
  uint32_t features;
  float factor;
} PoolParams;
