// Where things lie in memory and how work is divided, for the host and the device.
#pragma once

#include "shared.h"

// The positions from `begin` up to, but without, `end`.
typedef struct Span {
  uint32_t begin, end;
} Span;

typedef struct TileIndex {
  uint32_t feature, token;
} TileIndex;

MIR_SHARED uint32_t ceil_div(uint32_t value, uint32_t divisor) { return (value + divisor - 1) / divisor; }

// The byte offset of a row's 16-byte chunk in a shared-memory tile whose rows are a multiple of
// 128 bytes. The same chunk of eight consecutive rows covers all 32 banks.
MIR_SHARED uint32_t swizzled_offset(uint32_t row, uint32_t chunk, uint32_t row_bytes) {
  return row * row_bytes + (chunk ^ (row & 7)) * 16;
}

// Where row `row` of a gate (half 0) or up (half 1) matrix lies in their fused weight. Halves
// alternate every 8 rows, because an MMA gives one thread the rows r and r + 8.
MIR_SHARED uint32_t gated_row(uint32_t row, uint32_t half) { return row / 8 * 16 + half * 8 + row % 8; }

// The index of a token's vector in a cache laid out as [page][head][token in page].
MIR_SHARED uint32_t kv_slot(uint32_t page, uint32_t head, uint32_t position, uint32_t heads, uint32_t page_shift) {
  return ((page * heads + head) << page_shift) + (position & ((1u << page_shift) - 1));
}

// The first position that a query sees. A window of 0 is unlimited.
MIR_SHARED uint32_t window_begin(uint32_t position, uint32_t window) {
  return window != 0 && position >= window ? position + 1 - window : 0;
}

// How many blocks of decode attention divide `count` keys, each taking about `share`.
MIR_SHARED uint32_t split_count(uint32_t count, uint32_t share, uint32_t max_whole, uint32_t most) {
  const uint32_t nearest = (count + share / 2) / share;
  return count <= max_whole || nearest == 0 ? 1 : nearest < most ? nearest : most;
}

#define BAND_TILES 8

// The token tiles of the band that begins with the `first`.
MIR_SHARED uint32_t band_width(uint32_t first, uint32_t token_tiles) {
  return token_tiles - first < BAND_TILES ? token_tiles - first : BAND_TILES;
}

// Orders the tiles of a product in bands of token tiles. Blocks that run together then share
// both operands through the L2 cache.
MIR_SHARED TileIndex banded_tile(uint32_t tile, uint32_t feature_tiles, uint32_t token_tiles) {
  const uint32_t first = tile / (BAND_TILES * feature_tiles) * BAND_TILES, width = band_width(first, token_tiles);
  const uint32_t within = tile - first * feature_tiles;
  const TileIndex index = {within / width, first + within % width};
  return index;
}

// A tile's place in that order.
MIR_SHARED uint32_t banded_place(uint32_t feature, uint32_t token, uint32_t feature_tiles, uint32_t token_tiles) {
  const uint32_t first = token / BAND_TILES * BAND_TILES;
  return first * feature_tiles + feature * band_width(first, token_tiles) + token - first;
}

// The blocks that have a part of a tile, when each takes a run of the steps of all tiles.
MIR_SHARED Span blocks_of_tile(uint32_t tile, uint32_t tile_steps, uint32_t block_steps) {
  const Span blocks = {tile * tile_steps / block_steps, ceil_div((tile + 1) * tile_steps, block_steps)};
  return blocks;
}

// Quantized weights lie in blocks of 16 rows by 64 columns, in the order of the MMA's A operands.
// A lane holds 16 pairs of neighbouring columns, four for each operand. The first codes of its
// pairs form a bit stream through the low halves of its `bits` words, and the second codes through
// the high halves, so one shift and one mask extract a pair. FP4 codes are scattered: see fp4_place.
MIR_SHARED uint32_t code_lane(uint32_t row, uint32_t column) { return row % 8 * 4 + column % 8 / 2; }
MIR_SHARED uint32_t code_pair(uint32_t row, uint32_t column) { return column % 64 / 8 * 2 + row % 16 / 8; }

// FP8 codes, and the bytes of compact weights, lie otherwise: a word has two pairs of one row, as the A
// operand of an FP8 product does. These give a pair's word, and the byte of its first code.
MIR_SHARED uint32_t quad_word(uint32_t pair) { return pair / 4 * 2 + pair % 2; }
MIR_SHARED uint32_t quad_byte(uint32_t pair) { return pair % 4 / 2 * 2; }

// Where a lane's word lies in its block. Words come in fours if they can, for 16-byte loads.
MIR_SHARED uint32_t code_word(uint32_t bits, uint32_t lane, uint32_t word) {
  return bits % 4 == 0 ? word / 4 * 128 + lane * 4 + word % 4 : word * 32 + lane;
}

// A record holds one group's scales, and any offsets, for 16 rows. Rows r and r + 8 are neighbours.
MIR_SHARED uint32_t record_place(uint32_t row) { return row % 8 * 2 + row % 16 / 8; }
