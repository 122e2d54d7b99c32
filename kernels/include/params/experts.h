// The parameters of the kernels that bring rows to their experts and back.
#pragma once

#include "products.h"

typedef struct SortParams {
  Assignments assignments;
  /** Each assignment's row, once they are sorted by expert. */
  uint32_t* positions;
  Group* groups;
  uint32_t* group_count;
  uint32_t count;
  /** The most rows of a group. */
  uint32_t group_rows;
  /** An expert's first row is a multiple of this. */
  uint32_t alignment;
} SortParams;

/** Which row of a buffer belongs to an assignment. */
typedef enum RowOrder {
  ROW_OF_TOKEN,
  ROW_OF_ASSIGNMENT,
  ROW_OF_POSITION,
} RowOrder;

typedef struct MoveParams {
  const bf16* source;
  bf16* target;
  Assignments assignments;
  const uint32_t* positions;
  /** If not null, `[expert][feature]`: the source feature that each target feature comes from. */
  const uint32_t* orders;
  Norm norm;
  /** The experts' first weights, of which each block prefetches `prefetched_bytes`. */
  const uint8_t* bank;
  uint64_t expert_bytes;
  uint32_t prefetched_bytes;
  RowOrder source_order;
  RowOrder target_order;
  /** The consecutive assignments of one block, which must have the same source row. */
  uint32_t copies;
  uint32_t features;
  /** For `move_rounded_rows`, in the place of the target. */
  Rounding rounding;
} MoveParams;

/** Each row goes to its position once, with no column order. Experts' rows have an alignment of 1. */
typedef struct SortRowsParams {
  SortParams sort;
  MoveParams move;
} SortRowsParams;

/** `output = keep * output + scale * (the weighted sum of a token's sorted rows)`. */
typedef struct CombineParams {
  const bf16* source;
  bf16* output;
  NormedOutput normed;
  Assignments assignments;
  const uint32_t* positions;
  uint32_t features;
  float scale;
  float keep;
} CombineParams;
