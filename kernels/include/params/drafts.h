// The parameters of the kernels that make and accept drafts.
#pragma once

#include "common.h"

typedef struct AcceptParams {
  Batch batch;
  /** For each row of the tails: its token, and the one that it chose. */
  const uint32_t* tokens;
  const uint32_t* chosen;
  /** For each sequence: how many drafts count as right, or all ones to compare them. It may be null. */
  const uint32_t* assumed;
  uint32_t* accepted;
  uint32_t* rejected;
  uint32_t* next_tokens;
  uint32_t choices;
} AcceptParams;

typedef struct RewindBatchParams {
  Sequence* sequences;
  Tail* tails;
  /** Each sequence's index into `rejected`. */
  const uint32_t* sources;
  const uint32_t* rejected;
  uint32_t count;
  uint32_t rejected_count;
} RewindBatchParams;

/** If `rejected[source]` is r above 0, run r - 1 of the alternatives from `first` on replaces the words at `target`. */
typedef struct Correction {
  uint32_t source;
  uint32_t target;
  uint32_t first;
  uint32_t len;
} Correction;

typedef struct CorrectParams {
  const Correction* corrections;
  const uint32_t* alternatives;
  const uint32_t* rejected;
  uint32_t* words;
  uint32_t rejected_count;
  uint32_t alternative_count;
  uint32_t word_count;
} CorrectParams;

/** Each page has a row of `carried`: the feature of its latest token. */
typedef struct FeatureParams {
  Batch batch;
  const bf16* features;
  bf16* carried;
  bf16* output;
  const uint32_t* accepted;
  uint32_t width;
  uint32_t page_count;
  uint32_t page_shift;
} FeatureParams;

/** Rows of a head may stand for only some tokens. */
typedef struct HeadTokens {
  /** Null if each row is its own token. */
  const uint32_t* tokens;
  uint32_t count;
} HeadTokens;

typedef struct PlaceDraftsParams {
  /** For each guess: a row of the head, and the row of the tails that it was made in, or all ones. */
  const uint32_t* guesses;
  const uint32_t* origins;
  HeadTokens head;
  /** For each row of the tails: its token, and its row in the step. */
  uint32_t* tail_tokens;
  const uint32_t* tail_rows;
  uint32_t* tokens;
  uint32_t count;
  uint32_t choices;
  uint32_t rows;
  /** How far a draft lies behind its origin. */
  uint32_t distance;
  uint32_t vocabulary;
} PlaceDraftsParams;

typedef struct LookupParams {
  Batch batch;
  TokenIds token_ids;
  /** For each row of the tails: its token, which may refer to `sampled`, and a guess at it. */
  const uint32_t* tokens;
  const uint32_t* sampled;
  uint32_t* guesses;
  uint32_t sampled_count;
  uint32_t choices;
} LookupParams;

typedef struct ClusterParams {
  const bf16* logits;
  /** `[row][256]` pairs of a cluster and its score. */
  const uint32_t* candidates;
  /** `[cluster][size]`. */
  const uint32_t* members;
  uint32_t* guesses;
  uint32_t kept;
  uint32_t clusters;
  uint32_t size;
} ClusterParams;

typedef struct SelectPathParams {
  Batch batch;
  /** `[row][256]` pairs of a row of the head and its logit. */
  const uint32_t* candidates;
  HeadTokens head;
  /** `[row][rank]`, and twice `[token][rank]`. */
  const bf16* contexts;
  const bf16* previous;
  const bf16* next;
  const uint32_t* tokens;
  const uint32_t* sampled;
  uint32_t* guesses;
  uint32_t sampled_count;
  uint32_t kept;
  uint32_t rank;
  uint32_t vocabulary;
} SelectPathParams;

typedef struct ConvolveParams {
  Batch batch;
  const bf16* input;
  /** `[tap][feature]`, and in each row `[tap][group]`. */
  const float* base;
  const bf16* changes;
  bf16* output;
  uint32_t change_stride;
  uint32_t taps;
  uint32_t groups;
  uint32_t features;
  /** Whether it adds to the output. */
  uint32_t adds;
} ConvolveParams;
