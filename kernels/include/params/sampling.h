// The parameters of the kernels that take logits.
#pragma once

#include "common.h"

/** Rows of logits, each with padding after its tokens. */
typedef struct LogitRows {
  const bf16* values;
  uint32_t stride;
  uint32_t vocabulary;
} LogitRows;

/** How one row is sampled. */
typedef struct SamplerRow {
  /** 0 means greedy. */
  float temperature;
  float top_p;
  float min_p;
  /** The random number, from 0 up to 1. */
  float draw;
  /** 0 means all tokens. */
  uint32_t top_k;
  /** How many of the best tokens to list. A row that lists any is greedy. */
  uint32_t candidates;
} SamplerRow;

typedef struct SamplerParams {
  LogitRows logits;
  const SamplerRow* rows;
  uint32_t* tokens;
  /** `[row][256]` pairs of a token and its logit's F32 bits, or null. */
  uint32_t* candidates;
  /** Where the blocks that share a row meet: one of each for a row, zero between launches. */
  uint64_t* best_keys;
  uint32_t* arrivals;
} SamplerParams;

typedef struct ScoreParams {
  LogitRows logits;
  /** 0 skips a row. Otherwise it is one more than the number of tokens to list. */
  const uint32_t* rows;
  const uint32_t* tokens;
  float* chosen;
  /** `[row][256]` pairs of a token and its log-probability's F32 bits. */
  uint32_t* best;
} ScoreParams;

/** Adds `value`, and then `growth` times the logit's magnitude. Infinite values ban and force. */
typedef struct TokenBias {
  uint32_t token;
  float value;
  float growth;
  /** It applies only where the sequence ends in this run of the list of prefixes. */
  uint32_t prefix_start;
  uint32_t prefix_length;
} TokenBias;

/** The biases, the penalties and the mask of one row. */
typedef struct AdjustmentRow {
  float repetition;
  float presence;
  float frequency;
  float prompt_boost;
  /** Presence and frequency count the tokens from this position on. */
  uint32_t prompt_length;
  /** The lengths of the runs that may not recur: any of the sequence, and any of its prompt. 0 means none. */
  uint32_t no_repeat_ngram;
  uint32_t no_prompt_ngram;
  uint32_t first_bias;
  uint32_t bias_count;
  /** 0 means none. Otherwise it is one more than the mask's index. */
  uint32_t mask;
} AdjustmentRow;

typedef struct AdjustParams {
  LogitRows logits;
  const AdjustmentRow* rows;
  Batch batch;
  TokenIds token_ids;
  /** `[mask][word]`, with a bit for each token. */
  const uint32_t* masks;
  const TokenBias* biases;
  const uint32_t* prefixes;
  bf16* output;
  uint32_t mask_count;
  uint32_t bias_count;
  uint32_t prefix_count;
} AdjustParams;
