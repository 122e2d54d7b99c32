// What the parameters of all kernels are made of.
#pragma once

#include <stdint.h>

#ifdef __CUDACC__
#include <cuda_bf16.h>
typedef __nv_bfloat16 bf16;
#else
typedef struct bf16 {
  uint16_t bits;
} bf16;
#endif

typedef struct __attribute__((aligned(64))) TensorMap {
  uint64_t opaque[16];
} TensorMap;

/** An RMS norm that multiplies by `offset + weight`. A null weight means no norm. */
typedef struct Norm {
  const bf16* weight;
  float offset;
  float epsilon;
} Norm;

/** A second output: the rows of the first, normed. */
typedef struct NormedOutput {
  bf16* output;
  Norm norm;
} NormedOutput;

/** The columns that share a scale of FP8 inputs, where a row has several. */
#define SCALED_COLUMNS 128

typedef enum Scaling {
  /** Rows stay BF16. */
  SCALING_NONE,
  SCALING_FIXED,
  SCALING_TOKEN,
  SCALING_GROUP,
} Scaling;

/** How rows become the inputs of an FP8 product, and where they go. */
typedef struct Rounding {
  uint8_t* codes;
  /** `[group][stride]`: a row's scale for all its columns, or for each `SCALED_COLUMNS` of them. */
  float* scales;
  uint32_t groups;
  /** The rows, up to a multiple of 4. */
  uint32_t stride;
  Scaling scaling;
  /** The fixed one. */
  float scale;
} Rounding;

/** The token in each KV slot. */
typedef struct TokenIds {
  /** `[page][token in page]`. */
  const uint32_t* ids;
  uint32_t page_count;
  uint32_t page_shift;
} TokenIds;

/** The rows of one sequence are its last `rows` of `length` tokens. Padding has no rows. */
typedef struct __attribute__((aligned(16))) Sequence {
  uint32_t first_row;
  uint32_t rows;
  uint32_t length;
  /** Where its page numbers would begin in the batch's list, if it left none out. It may wrap. */
  uint32_t first_page;
} Sequence;

/** A sequence's last rows, which choose tokens: its drafts, and the row before them. */
typedef struct __attribute__((aligned(16))) Tail {
  uint32_t drafts;
  /** The number of its first row among those of all tails, and among those of the tails that have drafts. */
  uint32_t first_choice;
  uint32_t first_kept;
  /** How far its rows may be moved back. */
  uint32_t slack;
} Tail;

/** The most rows of a sequence in a padded batch. */
#define MAX_BATCH_WIDTH 16

/** What a launch is sized for. A decode batch has three equal counts. */
typedef struct BatchShape {
  uint32_t sequences;
  uint32_t rows;
  /** The sequences of up to `width` rows. */
  uint32_t decoding;
  uint32_t width;
} BatchShape;

/** Kernels may read a batch before their input is ready. */
typedef struct Batch {
  const Sequence* sequences;
  const Tail* tails;
  const uint32_t* pages;
  /** That of the latest upload, which differs from the counts below when a graph replays. */
  const BatchShape* uploaded;
  uint64_t* fault;
  uint32_t count;
  uint32_t rows;
  uint32_t decoding;
  uint32_t width;
  /** The entries of `pages` from one page of a sequence to its next. */
  uint32_t columns;
} Batch;
