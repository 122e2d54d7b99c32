// The parameters of the gated delta rule.
#pragma once

#include "common.h"

/** A sequence's state is cut into segments of `1 << shift` bytes. Each of its pages has two. */
typedef struct States {
  uint8_t* even;
  uint8_t* odd;
  uint32_t page_bytes;
  uint32_t page_count;
  uint32_t shift;
} States;

/** The most tokens that wait in a state's journal. */
#define DELTA_JOURNAL 3
#define DELTA_CHUNK 64
#define DELTA_CHUNKED_SHARED_BYTES 70912
/** The most sequences whose chunks blocks take in relay, and the floats and counters of each of their heads. */
#define DELTA_RELAYS 4
#define DELTA_RELAY_FLOATS 16384
#define DELTA_RELAY_COUNTERS 8

/** The rows that a launch runs. A sequence's end is its tail if it has drafts, its row if it has only one, and else nothing. */
#define DELTA_BODIES 0
/** Those with drafts leave the state as it is, and their inputs are kept. */
#define DELTA_ENDS 1
/** The accepted ones of those kept inputs, for the state alone. */
#define DELTA_ACCEPTED 2
/** All, and no state changes. */
#define DELTA_TRIAL 3

typedef struct DeltaParams {
  const bf16* projections;
  bf16* output;
  /** Four for each channel, of which the last weighs the token itself. */
  const float* taps;
  const float* log_rates;
  const float* step_biases;
  Norm norm;
  States states;
  Batch batch;
  /** If not null, each chunk has a block of its own, which hands the state on through these. */
  float* relayed;
  /** How many chunks have done so. They are zero between launches. */
  uint32_t* relay_counters;
  /** Rows of projections without their values' gates. */
  bf16* kept;
  /** Each sequence's number of accepted drafts. */
  const uint32_t* accepted;
  uint32_t kept_rows;
  uint32_t key_heads;
  uint32_t value_heads;
  uint32_t key_size;
  uint32_t value_size;
  /** The elements of a row of projections. */
  uint32_t stride;
  float query_scale;
  uint32_t stage;
  /** One head's part of a state. */
  uint32_t head_bytes;
  /** Whether the states were complete before the previous kernel let this one start. */
  uint32_t are_states_settled;
} DeltaParams;
