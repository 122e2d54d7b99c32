// How a warp of a product for few rows fetches and multiplies 16 rows of a weight, a slice at a time.
//
// `with_multiplier` passes on what adds a slice's product to some sums: `multiplier(sums, stage, operands, place)`.
#pragma once

#include "async_copy.cuh"
#include "quantized.cuh"

namespace streaming {

// Where a slice lies in the weight.
struct Place {
  u32 first_row, column;
};

// Multiplies kSteps x 16 columns of the input by the A operands `weights(step)`. An MMA takes longer
// than unpacking its operand, so odd steps have sums of their own.
template <u32 kSteps, class Weights>
MIR_DEVICE void multiply_steps(Sums& sums, u32 operands, Weights weights) {
  Sums odd = {};
#pragma unroll
  for (u32 step = 0; step < kSteps; step += 2) {
    const Fragment b = load_matrices(operands + step * 32);
    mma(sums, weights(step), b, 0);
    mma(odd, weights(step + 1), b, 1);
  }
#pragma unroll
  for (u32 i = 0; i < 4; ++i) sums[i] += odd[i];
}

// A slice of a row-major matrix: 16 rows of one 128-byte cache line each.
template <u32 kValueBytes>
struct RowMajorSlices {
  using Tile = SharedTile<64>;

  const Matrix& weight;

  MIR_DEVICE static u32 columns() { return Tile::kRowBytes / kValueBytes; }
  MIR_DEVICE static u32 bytes() { return 16 * Tile::kRowBytes; }

  // Rows past the last repeat it. The epilogue drops their sums.
  MIR_DEVICE void fetch(u32 stage, Place place) const {
    const u32 chunk = lane_id() % 8, column = place.column + chunk * 16 / kValueBytes;
    const char* first = static_cast<const char*>(weight.values) + u64(column) * kValueBytes;
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
      const u32 row = i * 4 + lane_id() / 8;
      const char* source = first + u64(min(place.first_row + row, weight.rows - 1)) * (weight.columns * kValueBytes);
      copy_once(Tile{stage}.at(row, chunk), source, column < weight.columns);
    }
  }
};

struct Bf16Slices : RowMajorSlices<2> {
  MIR_DEVICE void with_multiplier(auto use) const {
    use([](Sums& sums, u32 stage, u32 operands, Place) {
      multiply_steps<4>(sums, operands, [&](u32 step) { return Tile{stage}.load_a(0, step); });
    });
  }
};

// A slice is up to 3 KiB of blocks, and then their records.
template <class Formats>
struct QuantizedSlices {
  Matrix weight;
  // The bytes of a tile's codes and records, and of a slice's records.
  u32 tile_codes = held(ceil_div(weight.columns, kBlockColumns) * block_bytes(weight));
  u32 tile_records = held(weight.groups * weight.record), slice_records = held(record_bytes(weight, columns()));

  // A constant width takes a tenth off a small product, whose time goes to finding its slices.
  MIR_DEVICE explicit QuantizedSlices(const Matrix& stored) : weight(with_known_width<Formats>(stored)) {}

  // A nested format's slice is a run. Those of 5 and 6 bits are the only ones of that width to have kernels of their own.
  MIR_DEVICE static constexpr u32 columns_of(u32 bits) {
    return bits <= 4 || Formats::kBits == 5 || Formats::kBits == 6 ? kRunColumns : 128;
  }
  MIR_DEVICE u32 columns() const { return columns_of(weight.bits); }
  MIR_DEVICE u32 code_bytes() const { return columns() / kBlockColumns * block_bytes(weight); }
  MIR_DEVICE u32 bytes() const { return code_bytes() + slice_records; }

  // What lies past the row's end arrives as zeros, which unpack to finite values.
  MIR_DEVICE void fetch(u32 stage, Place place) const {
    const u32 tile = place.first_row / 16, column = place.column, own = lane_id() * 16;
    const u32 code = column / kBlockColumns * block_bytes(weight) + own;
    const uint8_t* codes = static_cast<const uint8_t*>(weight.values) + u64(tile) * tile_codes + code;
    const u32 target = opaque_address(stage + own);
#pragma unroll
    for (u32 offset = 0; offset < (Formats::kBits == 0 ? 2048 : code_bytes()); offset += 512) {
      const bool is_wanted = Formats::kBits != 0 || offset + own < code_bytes();
      copy_once_if(is_wanted, target + offset, codes + offset, code + offset < tile_codes);
    }
    const u32 record = (column >> weight.group_shift) * weight.record + own;
    const uint8_t* records = weight.records + u64(tile) * tile_records + record;
    const u32 record_target = opaque_address(stage + code_bytes() + own);
    copy_once_if(own < slice_records, record_target, records, record < tile_records);
  }

  MIR_DEVICE void with_multiplier(auto use) const {
    Formats::select(weight, [&]<class Format>(Format) {
      use([&](Sums& sums, u32 stage, u32 operands, Place) {
        constexpr u32 kSteps = columns_of(Format::kBits) / 16;
        const uint8_t* blocks = shared_bytes(stage);
        multiply_steps<kSteps>(sums, operands, Unpacker<Format>(weight, blocks, blocks + kSteps * 32 * Format::kBits, 0));
      });
    });
  }
};

struct RowMajorMxFp8Slices : RowMajorSlices<1> {
  MIR_DEVICE void with_multiplier(auto use) const {
    use([&](Sums& sums, u32 stage, u32 operands, Place place) {
      multiply_steps<8>(sums, operands, [&](u32 step) {
        return unpack_row_major(weight, place.first_row, place.column + step * 16, [&](u32 row, u32 column) {
          return *reinterpret_cast<const uint16_t*>(shared_bytes(Tile{stage}.at(row, step) + column));
        });
      });
    });
  }
};

}  // namespace streaming

// Both give KERNEL a name and the slices of each family of formats, and any further arguments.
#define MIR_FOR_QUANTIZED_SLICES(KERNEL, NAME, ...)                                         \
  KERNEL(NAME##_biased4, QuantizedSlices<Biased4Formats> __VA_OPT__(, ) __VA_ARGS__)        \
  KERNEL(NAME##_zero_point4, QuantizedSlices<ZeroPoint4Formats> __VA_OPT__(, ) __VA_ARGS__) \
  KERNEL(NAME##_fp4, QuantizedSlices<Fp4Formats> __VA_OPT__(, ) __VA_ARGS__)                \
  KERNEL(NAME##_8bit, QuantizedSlices<EightBitFormats> __VA_OPT__(, ) __VA_ARGS__)          \
  KERNEL(NAME##_fp8, QuantizedSlices<Fp8Formats> __VA_OPT__(, ) __VA_ARGS__)                \
  KERNEL(NAME##_compact, QuantizedSlices<CompactFormats> __VA_OPT__(, ) __VA_ARGS__)        \
  KERNEL(NAME##_other, QuantizedSlices<OtherFormats> __VA_OPT__(, ) __VA_ARGS__)

#define MIR_FOR_NESTED_SLICES(KERNEL, NAME, ...)                                     \
  KERNEL(NAME##_nested4, QuantizedSlices<Nested4Formats> __VA_OPT__(, ) __VA_ARGS__) \
  KERNEL(NAME##_nested5, QuantizedSlices<Nested5Formats> __VA_OPT__(, ) __VA_ARGS__) \
  KERNEL(NAME##_nested6, QuantizedSlices<Nested6Formats> __VA_OPT__(, ) __VA_ARGS__) \
  KERNEL(NAME##_rare, QuantizedSlices<RareFormats> __VA_OPT__(, ) __VA_ARGS__)
