// The parameters of kernels that take each row alone.
#pragma once

#include "common.h"

typedef struct NormParams {
  const bf16* input;
  bf16* output;
  /** If not null, the input feature that each output feature comes from. */
  const uint32_t* order;
  Norm norm;
  uint32_t features;
  uint32_t output_stride;
} NormParams;

/** Norms two neighbouring parts of each row in place. */
typedef struct NormPartsParams {
  bf16* rows;
  Norm norms[2];
  uint32_t features[2];
  uint32_t stride;
} NormPartsParams;

/** `output[part][row] = (norm(projected[row][part]) + added[row][part]) * scale`. */
typedef struct DealParams {
  const bf16* projected;
  const bf16* added;
  bf16* output;
  Norm norm;
  uint32_t rows;
  uint32_t parts;
  uint32_t features;
  float scale;
} DealParams;

/** Rows, and a norm of them that may be none. */
typedef struct NormedInput {
  const bf16* values;
  Norm norm;
} NormedInput;

/** `residual = (residual + norm(the sum of the parts)) * scale`. The second part's values may be null. */
typedef struct JoinParams {
  NormedInput parts[2];
  Norm norm;
  bf16* residual;
  NormedOutput normed;
  uint32_t features;
  float scale;
} JoinParams;

/** One page's copy in one pool. */
typedef struct PageMove {
  const uint32_t* source;
  uint32_t* target;
  uint64_t words;
} PageMove;

typedef struct PageCopyParams {
  PageMove moves[128];
} PageCopyParams;

typedef struct GateParams {
  bf16* values;
  const bf16* gates;
  uint32_t features;
  uint32_t gate_stride;
  /** Whether a row has one gate for all its values. */
  uint32_t is_shared;
} GateParams;
