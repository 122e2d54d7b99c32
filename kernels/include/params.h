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

typedef enum Gating {
  /** Each weight row gives one output. */
  GATING_NONE,
  /** Gate rows and up rows alternate in the weight. */
  GATING_FUSED,
  /** They alternate, and a row of output has all gate values and then all up values. */
  GATING_APART,
  /** The weight has the gate rows, and the output holds the up values. */
  GATING_OUTPUT,
} Gating;

/** Turns sums into `keep * output + softcap(scale * gate(sum * row_scale + bias))`. */
typedef struct Epilogue {
  void* output;
  /** One value for each weight row, or null. */
  const bf16* bias;
  /** One value for each weight row, or null. */
  const float* row_scales;
  uint32_t rows;
  uint32_t output_features;
  uint32_t output_stride;
  uint32_t is_f32;
  Gating gating;
  Gate gate;
  /** 0 means none. */
  float softcap;
  float scale;
  float keep;
} Epilogue;

typedef enum Format {
  FORMAT_BF16,
  FORMAT_AFFINE,
  FORMAT_NVFP4,
  FORMAT_MXFP4,
  FORMAT_MXFP8,
  FORMAT_FP8,
  FORMAT_ROW_MAJOR_MXFP8,
} Format;

/** The bytes of a record, which also say what it holds for each of its 16 rows. */
typedef enum Record {
  /** Nothing: there are no groups. */
  RECORD_NONE = 0,
  /** A one-byte scale. */
  RECORD_CODES = 16,
  /** A BF16 scale. */
  RECORD_SCALES = 32,
  /** That, and then a four-bit zero point. Records of this size come in twos. */
  RECORD_SMALL_ZERO_POINTS = 40,
  /** A BF16 scale, and then a one-byte zero point. */
  RECORD_ZERO_POINTS = 48,
  /** A BF16 scale, and then in BF16 the value of one code. */
  RECORD_BIASES = 64,
} Record;

/** One or more matrices `[features, columns]`. BF16 is row-major; `layout.h` has quantized blocks. */
typedef struct Matrix {
  /** Quantized: `[tile of 16 rows][block of 64 columns]`. */
  const void* values;
  /** `[tile of 16 rows][group]`. */
  const uint8_t* records;
  uint32_t features;
  uint32_t columns;
  /** The rows from one matrix to the next. */
  uint32_t matrix_rows;
  /** The rows of all matrices. */
  uint32_t rows;
  Format format;
  uint32_t bits;
  Record record;
  /** A column's group is the column shifted right by this. */
  uint32_t group_shift;
  uint32_t groups;
} Matrix;

/** Consecutive rows of a product's input and output that belong to one expert. */
typedef struct Group {
  uint32_t expert;
  uint32_t first_row;
  uint32_t rows;
} Group;

/** `input` `[epilogue.rows, weight.columns]` times the transpose of `weight`. */
typedef struct Product {
  const bf16* input;
  Matrix weight;
  Epilogue epilogue;
  /** If not null, the rows to multiply, in groups of at most a tile's tokens. */
  const Group* groups;
  const uint32_t* group_count;
  /** Whether the previous kernel writes them. If not, they were complete before it let this one start. */
  uint32_t follows_sort;
} Product;

/** Assignment `a` sends token `a / selections` to expert `selected[a]`, with `weights[a]`. */
typedef struct Assignments {
  const uint32_t* selected;
  const float* weights;
  uint64_t* fault;
  uint32_t selections;
  uint32_t experts;
} Assignments;

typedef struct RouteParams {
  const float* logits;
  /** One factor for each expert, or null. */
  const float* expert_scales;
  uint32_t* selected;
  float* weights;
  uint32_t experts;
  uint32_t selections;
  /** Whether the softmax runs over all experts, and not only the selected ones. */
  uint32_t is_among_all;
} RouteParams;

typedef struct StreamingParams {
  Product product;
  /** Used by the kernels of experts. */
  Assignments assignments;
  /** If it has logits, those kernels choose the assignments themselves. */
  RouteParams route;
  /** Whether the choice of experts, or its logits, were complete before the previous kernel let this one start. */
  uint32_t is_routed_early;
  /** The blocks that share the tiles of one token, or of up to 8 rows of a plain product. */
  uint32_t team;
  Norm norm;
  /** How many slices of the input are in shared memory: all, or one or more for each warp. */
  uint32_t panel_slices;
  /** The slices in each warp's ring: 2 to 4. */
  uint32_t stages;
} StreamingParams;

/** Blocks take equal runs of the steps of all tiles, one tile after the other. */
typedef struct TileSplit {
  /** `[block + tile][token of the tile][128 features]`, or null if blocks take whole tiles. */
  float* partials;
  uint32_t tile_steps;
  uint32_t block_steps;
} TileSplit;

/**
 * Copies boxes of a matrix's rows. A bulk copy takes about 20 cycles to fill a row past the matrix
 * with zeros, so the last box has a map of its own.
 */
typedef struct RowBoxes {
  TensorMap whole;
  TensorMap last;
  /** Where the last box starts, and its rows. */
  uint32_t last_row;
  uint32_t last_rows;
} RowBoxes;

typedef struct WarpgroupParams {
  RowBoxes weight_boxes;
  /** Used when the weight has records. */
  TensorMap record_map;
  RowBoxes input_boxes;
  /** Used for a regular output from tiles of 128 tokens or more. */
  TensorMap output_map;
  Product product;
  TileSplit split;
  uint32_t stages;
  /** The most stages of weights that are on their way: from 1 to `stages`. */
  uint32_t stages_in_flight;
  /** How many more may be, once the ring has been filled. */
  uint32_t later_in_flight;
  /** Whether the output is aligned BF16 with no softcap, and its gate and up values are fused. */
  uint32_t is_regular;
  /** Whether the weights should leave the L2 cache first. */
  uint32_t is_read_once;
  /** The blocks of a cluster, 1 or 2. They take neighbouring features, and share their input. */
  uint32_t cluster;
} WarpgroupParams;

/** A second output: the rows of the first, normed. */
typedef struct NormedOutput {
  bf16* output;
  Norm norm;
} NormedOutput;

typedef struct FinishParams {
  Product product;
  TileSplit split;
  NormedOutput normed;
  uint32_t tile_tokens;
} FinishParams;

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

/** Where consecutive rows go in a weight. */
typedef struct Placement {
  /** The first row of their matrix. */
  uint32_t matrix_row;
  uint32_t first_row;
  uint32_t is_gated;
  /** 0 for gate rows, 1 for up rows. */
  uint32_t half;
} Placement;

typedef struct PlaceParams {
  const bf16* source;
  bf16* target;
  Placement placement;
  uint32_t columns;
} PlaceParams;

/** Row-major codes and scales, of which a format uses some, and the weight that receives them. */
typedef struct RepackParams {
  const uint32_t* codes;
  const float* scales;
  const uint8_t* scale_codes;
  const float* offsets;
  const float* row_scales;
  float* target_row_scales;
  Matrix target;
  Placement placement;
  uint32_t source_groups;
} RepackParams;

typedef struct NormParams {
  const bf16* input;
  bf16* output;
  /** If not null, the input feature that each output feature comes from. */
  const uint32_t* order;
  Norm norm;
  uint32_t features;
} NormParams;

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

typedef struct EmbeddingParams {
  Matrix table;
  /** One value for each row of the table, or null. */
  const float* row_scales;
  const uint32_t* tokens;
  /** If not null, a token with its top bit set is an index into this list. */
  const uint32_t* sampled;
  /** If not null, each token is also written to `token_ids[slots[row]]`, where that exists. */
  const uint32_t* slots;
  uint32_t* token_ids;
  bf16* output;
  uint64_t* fault;
  uint32_t sampled_count;
  uint32_t slot_count;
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
  uint8_t* keys;
  uint8_t* values;
  /** 2 for BF16, and 1 for E4M3. */
  uint32_t element_bytes;
  uint32_t page_count;
  uint32_t page_shift;
  uint32_t heads;
  /** The heads from one page to the next. Those past `heads` belong to other layers. */
  uint32_t page_heads;
  uint32_t key_size;
  uint32_t value_size;
} KvPages;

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
  /** The epsilon of a weightless norm of each value head. Negative means none. */
  float value_epsilon;
  /** For an FP8 cache whose keys fill its kernels' head size: whether queries and keys are spread. */
  uint32_t spreads;
  /** For an FP8 cache: they multiply keys and values on their way into it. */
  float key_factor;
  float value_factor;
  /** If not null, the fault flag, which is raised for an element that FP8 cannot hold. */
  uint64_t* overflow;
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
  /** The query heads of a KV head. */
  uint32_t group;
  /** They multiply the scores, and the output. */
  float scale;
  float value_scale;
  /** 0 means unlimited. */
  uint32_t window;
} AttentionParams;

typedef struct PrefillParams {
  AttentionParams attention;
  /** If not null, the end of the keys that each row sees. It does not fall within a sequence. */
  const uint32_t* ends;
  /** Sequences with fewer rows are left out. */
  uint32_t min_rows;
} PrefillParams;

/** How decode attention divides long contexts among blocks. */
typedef struct Splitting {
  /** `[2 * budget][team][head of the team][value_size + 4]`. */
  float* partials;
  /** `[budget][team]`, zero between launches. */
  uint32_t* arrivals;
  /** The keys of the whole batch are cut into at most this many shares. */
  uint32_t budget;
  uint32_t min_share;
  /** A context of up to this many keys stays whole. */
  uint32_t max_whole;
} Splitting;

typedef struct DecodeParams {
  AttentionParams attention;
  Splitting splitting;
  /** Whether no kernel that may still run writes the cache. */
  uint32_t is_cache_settled;
} DecodeParams;

/** The rows of `heads` are an image's patches. Its rotation is that of half a head. */
typedef struct GridRotationParams {
  Heads heads;
  uint32_t kv_heads;
  uint32_t head_size;
  uint32_t columns;
} GridRotationParams;

typedef struct CutParams {
  /** `[row][column][3]`. */
  const uint8_t* pixels;
  const bf16* column_embeddings;
  const bf16* row_embeddings;
  bf16* patches;
  bf16* positions;
  /** The patches in a row. */
  uint32_t columns;
  uint32_t patch_size;
  uint32_t features;
} CutParams;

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
  /** `[page][token in page]`. */
  const uint32_t* token_ids;
  /** `[mask][word]`, with a bit for each token. */
  const uint32_t* masks;
  const TokenBias* biases;
  const uint32_t* prefixes;
  bf16* output;
  uint32_t page_count;
  uint32_t page_shift;
  uint32_t mask_count;
  uint32_t bias_count;
  uint32_t prefix_count;
} AdjustParams;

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

/** A sequence's state is cut into segments of `1 << shift` bytes. Each of its pages has two. */
typedef struct States {
  uint8_t* even;
  uint8_t* odd;
  uint32_t page_bytes;
  uint32_t page_count;
  uint32_t shift;
} States;

#define DELTA_CHUNKED_SHARED_BYTES 70912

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
  uint32_t key_heads;
  uint32_t value_heads;
  uint32_t key_size;
  uint32_t value_size;
  /** The elements of a row of projections. */
  uint32_t stride;
  float query_scale;
  /** The launch leaves sequences with fewer or more rows to another. */
  uint32_t min_rows;
  uint32_t max_rows;
} DeltaParams;
