// How a warp of the streaming product fetches and multiplies 16 rows of a weight, a slice at a time.
#pragma once

#include "async_copy.cuh"
#include "quantized.cuh"

namespace streaming {

// Multiplies kSteps x 16 columns of the input by the A operands `weights(step)`.
template <u32 kSteps, class Weights>
MIR_DEVICE void multiply_steps(Sums& sums, u32 operands, Weights weights) {
#pragma unroll
  for (u32 step = 0; step < kSteps; step += 2) {
    const Fragment b = load_matrices(operands + step * 32);
    mma(sums, weights(step), b, 0);
    mma(sums, weights(step + 1), b, 1);
  }
}

// A slice of a row-major matrix: 16 rows of one 128-byte cache line each.
template <u32 kValueBytes>
struct RowMajorSlices {
  using Tile = SharedTile<64>;

  const Matrix& weight;

  MIR_DEVICE static u32 columns() { return Tile::kRowBytes / kValueBytes; }
  MIR_DEVICE static u32 bytes() { return 16 * Tile::kRowBytes; }

  // Rows past the last repeat it. The epilogue drops their sums.
  MIR_DEVICE void fetch(u32 stage, u32 first_row, u32 first_column) const {
    const u32 chunk = lane_id() % 8, column = first_column + chunk * 16 / kValueBytes;
    const bool is_inside = column < weight.columns;
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
      const u32 row = i * 4 + lane_id() / 8;
      const u64 index = u64(min(first_row + row, weight.rows - 1)) * weight.columns + (is_inside ? column : 0);
      copy_async(Tile{stage}.at(row, chunk), static_cast<const char*>(weight.values) + index * kValueBytes, is_inside);
    }
  }
};

struct Bf16Slices : RowMajorSlices<2> {
  MIR_DEVICE void multiply(Sums& sums, u32 stage, u32 operands, u32, u32) const {
    multiply_steps<4>(sums, operands, [&](u32 step) { return Tile{stage}.load_a(0, step); });
  }
};

// A slice is up to 2 KiB of blocks, and then their records.
template <class Formats>
struct QuantizedSlices {
  Matrix weight;

  // A constant width takes a tenth off a small product, whose time goes to finding its slices.
  MIR_DEVICE explicit QuantizedSlices(const Matrix& stored) : weight(stored) { weight.bits = Formats::bits(stored); }

  MIR_DEVICE static constexpr u32 columns_of(u32 bits) { return bits <= 4 ? 256 : 128; }
  MIR_DEVICE u32 columns() const { return columns_of(weight.bits); }
  MIR_DEVICE u32 code_bytes() const { return columns() / kBlockColumns * block_bytes(weight); }
  MIR_DEVICE u32 bytes() const { return code_bytes() + record_bytes(weight, columns()); }

  // What lies past the row's end arrives as zeros, which unpack to finite values.
  MIR_DEVICE void fetch(u32 stage, u32 first_row, u32 column) const {
    const u32 tile = first_row / 16;
    const u32 blocks_left = ceil_div(weight.columns - column, kBlockColumns);
    const u32 groups_left = weight.groups - (column >> weight.group_shift);
    const uint8_t* blocks = find_block(weight, tile, column);
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
      copy(stage, blocks, (i * 32 + lane_id()) * 16, code_bytes(), min(blocks_left, 4) * block_bytes(weight));
    }
    copy(stage + code_bytes(), find_record(weight, tile, column), lane_id() * 16, record_bytes(weight, columns()),
         min(groups_left, 16) * weight.record);
  }

  MIR_DEVICE void multiply(Sums& sums, u32 stage, u32 operands, u32, u32) const {
    Formats::select(weight, [&]<class Format>(Format) {
      // Most checkpoints have groups of 128, which need a quarter of the reads of records.
      if constexpr (Format::kHasWideGroups) {
        if (weight.group_shift >= 7) return multiply_as<Format, 128>(sums, stage, operands);
      }
      multiply_as<Format, Format::kGroup>(sums, stage, operands);
    });
  }

 private:
  MIR_DEVICE static void copy(u32 target, const uint8_t* source, u32 offset, u32 size, u32 available) {
    if (offset < size) copy_async(target + offset, source + (offset < available ? offset : 0), offset < available);
  }

  template <class Format, u32 kGroup>
  MIR_DEVICE void multiply_as(Sums& sums, u32 stage, u32 operands) const {
    constexpr u32 kSteps = columns_of(Format::kBits) / 16;
    const uint8_t* blocks = shared_bytes(stage);
    Unpacker<Format, kGroup> unpack(weight, blocks, blocks + kSteps * 32 * Format::kBits);
    multiply_steps<kSteps>(sums, operands, unpack);
  }
};

struct RowMajorMxFp8Slices : RowMajorSlices<1> {
  MIR_DEVICE void multiply(Sums& sums, u32 stage, u32 operands, u32 first_row, u32 first_column) const {
    multiply_steps<8>(sums, operands, [&](u32 step) {
      return unpack_row_major(weight, first_row, first_column + step * 16, [&](u32 row, u32 column) {
        return *reinterpret_cast<const uint16_t*>(shared_bytes(Tile{stage}.at(row, step) + column));
      });
    });
  }
};

}  // namespace streaming
