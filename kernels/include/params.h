// Every kernel's parameters. `cargo xtask ptx` derives the Rust declarations from this file.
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

/** With g and u clamped by `limit`: `(u + up_offset) * g * sigmoid(g * (linear + cubic * g * g))`. */
typedef struct Gate {
  float linear;
  float cubic;
  float limit;
  float up_offset;
} Gate;

/** Turns a product's sums into `keep * output + scale * softcap(gate(sum + bias))`. */
typedef struct Epilogue {
  void* output;
  /** One value for each weight row, or null. */
  const bf16* bias;
  uint32_t rows;
  uint32_t output_features;
  uint32_t is_f32;
  uint32_t is_gated;
  Gate gate;
  /** 0 means none. */
  float softcap;
  float scale;
  float keep;
} Epilogue;

/** `input` `[epilogue.rows, columns]` times the transpose of `weight` `[features, columns]`. */
typedef struct Product {
  const bf16* input;
  const void* weight;
  uint32_t features;
  uint32_t columns;
  Epilogue epilogue;
} Product;

typedef struct StreamingParams {
  Product product;
  Norm norm;
  /** How many rounds of input columns fit in shared memory. */
  uint32_t panel_rounds;
} StreamingParams;

typedef struct WarpgroupParams {
  TensorMap weight_map;
  TensorMap input_map;
  /** Used when `is_staged`. */
  TensorMap output_map;
  Product product;
  uint32_t stages;
  /** The blocks of a cluster, which divide the columns between them. */
  uint32_t splits;
  /** Whether the output leaves through shared memory, by bulk copies. */
  uint32_t is_staged;
} WarpgroupParams;

/** Copies `rows` rows into a fused weight. */
typedef struct PlaceParams {
  const bf16* source;
  bf16* target;
  uint32_t first_row;
  uint32_t columns;
  uint32_t is_gated;
  uint32_t half;
} PlaceParams;

typedef struct NormParams {
  const bf16* input;
  bf16* output;
  Norm norm;
  uint32_t features;
  uint32_t accumulate;
} NormParams;

typedef struct EmbeddingParams {
  const bf16* table;
  const uint32_t* tokens;
  /** If not null, a token with its top bit set is an index into this list. */
  const uint32_t* sampled;
  bf16* output;
  uint64_t* fault;
  uint32_t sampled_count;
  uint32_t vocabulary;
  uint32_t features;
  float scale;
} EmbeddingParams;

/** Element i turns with element `i + pairs`, by `position * frequencies[i]`. */
typedef struct Rotation {
  const float* frequencies;
  uint32_t pairs;
  float amplitude;
} Rotation;

typedef struct RopeParams {
  const bf16* input;
  bf16* output;
  const uint32_t* positions;
  Rotation rotation;
  uint32_t heads;
  uint32_t head_size;
} RopeParams;

/** One layer's keys and values, each laid out as `[page][head][token in page][element]`. */
typedef struct KvPages {
  bf16* keys;
  bf16* values;
  uint32_t page_count;
  uint32_t page_shift;
  uint32_t heads;
  uint32_t key_size;
  uint32_t value_size;
} KvPages;

/** The rows of one sequence are its last `rows` of `length` tokens. Padding has no rows. */
typedef struct __attribute__((aligned(16))) Sequence {
  uint32_t first_row;
  uint32_t rows;
  uint32_t length;
  /** Where its page numbers begin in the batch's list. */
  uint32_t first_page;
} Sequence;

/** Only copies from the host write a batch, so kernels may read it before their input is ready. */
typedef struct Batch {
  const Sequence* sequences;
  const uint32_t* pages;
  uint64_t* fault;
  uint32_t count;
  uint32_t rows;
} Batch;

/** The projections of a step's tokens, and what happens to them on the way to attention. */
typedef struct Heads {
  bf16* queries;
  /** Null if the cache already holds this step's keys and values. */
  const bf16* keys;
  const bf16* values;
  uint32_t query_heads;
  uint32_t query_stride;
  uint32_t key_stride;
  uint32_t value_stride;
  Norm query_norm;
  Norm key_norm;
  Rotation rotation;
} Heads;

typedef struct AppendParams {
  Heads heads;
  KvPages cache;
  Batch batch;
} AppendParams;

typedef struct AttentionParams {
  Heads heads;
  KvPages cache;
  Batch batch;
  bf16* output;
  /** One logit for each query head, or null. */
  const float* sinks;
  /** Decode only: `[row][query head][split][value_size + 2]`. */
  float* partials;
  /** Decode only: one for each block of grid x, zero between launches. */
  uint32_t* arrivals;
  float scale;
  /** 0 means unlimited. */
  uint32_t window;
} AttentionParams;

/** How one row is sampled. */
typedef struct SamplerRow {
  /** 0 means greedy. */
  float temperature;
  float top_p;
  /** The random number, from 0 up to 1. */
  float draw;
  /** 0 means all tokens. */
  uint32_t top_k;
  /** How many of the best tokens to list. A row that lists any is greedy. */
  uint32_t candidates;
} SamplerRow;

typedef struct SamplerParams {
  const bf16* logits;
  const SamplerRow* rows;
  uint32_t* tokens;
  /** `[row][256]` pairs of a token and its logit's F32 bits, or null. */
  uint32_t* candidates;
  uint32_t stride;
  uint32_t vocabulary;
} SamplerParams;
