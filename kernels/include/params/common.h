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

/** The rows of one sequence are its last `rows` of `length` tokens. Padding has no rows. */
typedef struct __attribute__((aligned(16))) Sequence {
  uint32_t first_row;
  uint32_t rows;
  uint32_t length;
  /** Where its page numbers would begin in the batch's list, if it left none out. It may wrap. */
  uint32_t first_page;
} Sequence;

/** What a launch is sized for. A decode batch has three equal counts. */
typedef struct BatchShape {
  uint32_t sequences;
  uint32_t rows;
  /** The sequences of one row. */
  uint32_t decoding;
} BatchShape;

/** Only copies from the host write a batch, so kernels may read it before their input is ready. */
typedef struct Batch {
  const Sequence* sequences;
  const uint32_t* pages;
  /** That of the latest upload, which differs from the counts below when a graph replays. */
  const BatchShape* uploaded;
  uint64_t* fault;
  uint32_t count;
  uint32_t rows;
  uint32_t decoding;
  /** The entries of `pages` from one page of a sequence to its next. */
  uint32_t columns;
} Batch;
