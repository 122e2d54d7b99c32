// The parameters of latent attention.
#pragma once

#include "attention.h"

#define LATENT_MAX_SIZE 512
#define LATENT_MAX_TURNED 64
/** The queries and the keys that a block of latent attention takes at a time, and its memory for them. */
#define LATENT_TILE 32
#define LATENT_SHARED_BYTES 90112
#define LATENT_MAX_SPLITS 128
#define LATENT_MERGE_THREADS 128
#define HEAD_PRODUCT_FEATURES 64
#define HEAD_PRODUCT_TOKENS 32
#define HEAD_PRODUCT_PADDING 64

/**
 * A token's latent, and then the turned part of its key with each pair side by side. They fill the key
 * of its slot first, and then the value.
 */
typedef struct Latents {
  KvPages pages;
  uint32_t size;
  uint32_t turned_size;
  /** What an FP8 code of 1 stands for in each. */
  float scale;
  float turned_scale;
  Rotation rotation;
} Latents;

typedef struct LatentAppendParams {
  /** Each row has `query_size` elements that go on to `queries`, and then what is kept. */
  const bf16* projections;
  bf16* queries;
  Norm query_norm;
  Norm norm;
  Latents cache;
  Batch batch;
  /** If not null, the fault flag, which is raised for an element that FP8 cannot hold. */
  uint64_t* overflow;
  uint32_t query_size;
} LatentAppendParams;

/** Multiplies the first `columns` of each head of a row by that head's matrix. */
typedef struct HeadProductParams {
  const bf16* input;
  const bf16* weight;
  bf16* output;
  uint32_t rows;
  uint32_t heads;
  uint32_t features;
  uint32_t columns;
  /** The elements of a head of input, and of a row of weight. */
  uint32_t input_stride;
  uint32_t weight_stride;
} HeadProductParams;

/** `[row][head]`: a plain part, and then a part that is yet to turn. */
typedef struct LatentQueries {
  bf16* values;
  uint32_t heads;
  uint32_t plain_size;
} LatentQueries;

typedef struct LatentParams {
  LatentQueries queries;
  /** `[row][head][size]`: the plain parts times their keys' matrices. The weighted latents replace them. */
  bf16* absorbed;
  /** `[2 * budget][row][head][size]`: the same over each split of a context. `splitting.partials` has their log weights. */
  bf16* parts;
  /** If not null, the end of the keys that each row sees. */
  const uint32_t* ends;
  Latents cache;
  Batch batch;
  Splitting splitting;
  float scale;
  /** Prefill leaves out sequences with fewer rows. */
  uint32_t min_rows;
  /** No query sees so many first keys, but for its own. */
  uint32_t skipped;
} LatentParams;

/** The one sequence of the prefill kernel's batch, when it runs on expanded keys. */
typedef struct Stretch {
  BatchShape shape;
  Sequence sequence;
} Stretch;

/** Copies some of a sequence's tokens out of their pages, and describes them for the prefill kernel. */
typedef struct GatherParams {
  /** What the host takes the batch's first sequence to be. */
  Sequence expected;
  Latents cache;
  Batch batch;
  /** Unless their values are null, the sequence's queries are turned in place. */
  LatentQueries queries;
  const uint32_t* ends;
  bf16* output;
  Stretch* stretch;
  uint32_t* stretch_ends;
  uint32_t begin;
  uint32_t end;
} GatherParams;

/** Brings attention over further keys, `[query][size]`, into that over the keys so far. */
typedef struct MixParams {
  const bf16* part;
  const float* part_log_weights;
  bf16* total;
  float* log_weights;
  uint32_t queries;
  uint32_t size;
} MixParams;
