// The parameters of products, with and without experts.
#pragma once

#include "common.h"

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
  /** These four have integer codes. */
  FORMAT_AFFINE,
  FORMAT_CURVE,
  FORMAT_NESTED,
  FORMAT_NESTED_CURVE,
  FORMAT_NVFP4,
  FORMAT_MXFP4,
  FORMAT_MXFP8,
  FORMAT_FP8,
  FORMAT_ROW_MAJOR_MXFP8,
  FORMAT_COMPACT_BF16,
} Format;

/** The bytes of a record, which also say what it holds for each of its 16 rows. */
typedef enum Record {
  /** Nothing: there are no groups. */
  RECORD_NONE = 0,
  /** A one-byte scale. */
  RECORD_CODES = 16,
  /** A BF16 scale. */
  RECORD_SCALES = 32,
  /** What `compact.cuh` describes. */
  RECORD_COMPACT = 32,
  /** A BF16 scale, and then a four-bit zero point. Records of this size come in twos. */
  RECORD_SMALL_ZERO_POINTS = 40,
  /** A BF16 scale, and then a one-byte zero point. */
  RECORD_ZERO_POINTS = 48,
  /** A BF16 scale, and then in BF16 the value of one code. */
  RECORD_BIASES = 64,
  /** Those of 8-bit integers are longer by this: they end in a byte that corrects the scale. */
  RECORD_CORRECTIONS = 16,
  /** What `nested.cuh` describes, for a run of 256 columns. */
  RECORD_NESTED_CURVE = 160,
  RECORD_NESTED_SCALES = 288,
  RECORD_NESTED_BIASES = 320,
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

/** The expert that every token takes. It is the last of its bank, and each token's last assignment. */
typedef enum Shared {
  SHARED_NONE,
  /** Its weight is 1. */
  SHARED_PLAIN,
  /** Its weight is the sigmoid of one more logit. */
  SHARED_GATED,
} Shared;

typedef struct RouteParams {
  const float* logits;
  /** If not null, sigmoids weigh the experts, which rank by their sigmoid plus this. */
  const float* biases;
  /** One factor for each expert, or null. */
  const float* expert_scales;
  uint32_t* selected;
  float* weights;
  /** Neither counts a shared expert. */
  uint32_t experts;
  uint32_t selections;
  /** Whether the softmax runs over all experts, or sigmoids go undivided. */
  uint32_t is_among_all;
  /** With sigmoids, the experts of a group, and the groups that a token may choose from. */
  uint32_t group_size;
  uint32_t kept_groups;
  float scale;
  Shared shared;
} RouteParams;

typedef struct StreamingParams {
  Product product;
  Norm norm;
  /**
   * Whether the input was complete before the previous kernel let this one start. The product then runs beside that
   * kernel, and only its stores wait.
   */
  uint32_t is_input_early;
  /** Whether each slice brings its columns of the input along. There is then no norm, and no panel. */
  uint32_t carries_input;
  /** The blocks that share the tiles of up to 8 rows. */
  uint32_t team;
  /** How many slices of the input are in shared memory: all, or one or more for each warp. */
  uint32_t panel_slices;
  /** The slices in each warp's ring: 2 or more. */
  uint32_t stages;
} StreamingParams;

/** The slices in a warp's ring. More would only hold up the loads of the kernels beside it. */
#define VECTOR_STAGES 3

/** The most rows of a plain product. */
#define VECTOR_ROWS 4
/** The bytes after each of several rows of input, in shared memory. */
#define VECTOR_ROW_PADDING 16

typedef struct VectorParams {
  Product product;
  Norm norm;
  /** As in `StreamingParams`. */
  uint32_t is_input_early;
  /** Likewise for the choice of experts, or its logits. */
  uint32_t is_routed_early;
  /** Whether a block keeps the whole input. A norm needs that, and a sum of experts cannot. */
  uint32_t has_panel;
  /** The blocks that share the tiles of a product. The first `full_blocks` have `block_tiles`, and the others one fewer. */
  uint32_t team;
  uint32_t full_blocks;
  uint32_t block_tiles;
  /** Those of a tile, and 256 over that, rounded up. */
  uint32_t slices;
  uint32_t slices_inverse;
  /** 2^31 over the selections, rounded up. The GPU has no instruction for a division. */
  uint32_t selections_inverse;
  /** Used by the kernels of experts. */
  Assignments assignments;
  /** If it has logits, those kernels choose the assignments themselves. */
  RouteParams route;
} VectorParams;

/** Cuts the steps of tiles into runs, which are summed from zero and then added in order. */
typedef struct TileSplit {
  /** Across blocks, `[block + tile][token of the tile][128 features]`. Else a tile's sums for each block. */
  float* partials;
  uint32_t tile_steps;
  uint32_t run_steps;
  /** Whether each block takes one run of the steps of all tiles. If not, blocks take whole tiles in turn. */
  uint32_t is_across_blocks;
} TileSplit;

typedef struct TiledParams {
  Product product;
  TileSplit split;
  /** From 2 to 8. */
  uint32_t stages;
  /** As in `WarpgroupParams`. */
  uint32_t is_regular;
} TiledParams;

typedef struct RoundParams {
  const bf16* input;
  Norm norm;
  Rounding rounding;
  uint32_t features;
} RoundParams;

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
  /** For FP8 inputs, those of their `Rounding`. */
  const float* input_scales;
  uint32_t scale_stride;
  uint32_t stages;
  /** The most stages of weights that are on their way: from 1 to `stages`. */
  uint32_t stages_in_flight;
  /** How many more may be, once the ring has been filled. */
  uint32_t later_in_flight;
  /** Whether the output is aligned BF16 with no softcap, and its gate and up values are fused. */
  uint32_t is_regular;
  /** Whether the weights should leave the L2 cache first. */
  uint32_t is_read_once;
  /**
   * The blocks of a cluster. In the widest tile, up to 2 take neighbouring features and share their input. In tiles of
   * up to 64 tokens, they each take a part of one tile, and the first adds them.
   */
  uint32_t cluster;
  /** The rows from one of the widest tiles to the next: a multiple of 64. */
  uint32_t patch_tokens;
} WarpgroupParams;

typedef struct FinishParams {
  Product product;
  TileSplit split;
  NormedOutput normed;
  uint32_t tile_tokens;
  /** Whether an output is rounded before it is added to the old one, as in the warpgroup product's whole tiles. */
  uint32_t rounds_twice;
} FinishParams;
