// Moves a checkpoint's rows into a weight at load, with a block for each row.
#include "quantized.cuh"
#include "row.cuh"

MIR_DEVICE u32 placed_row(const Placement& placement) {
  const u32 row = placement.first_row + blockIdx.x;
  return placement.matrix_row + (placement.is_gated ? gated_row(row, placement.half) : row);
}

extern "C" __global__ void __launch_bounds__(kThreads) place_rows(const __grid_constant__ PlaceParams p) {
  const auto source = row_of(p.source, blockIdx.x, p.columns);
  const auto target = row_of(p.target, placed_row(p.placement), p.columns);
  for_each_chunk(p.columns, [&](u32 first) { target.store(first, source.load(first)); });
}

// The code of a column, from a row that is a little-endian bit stream. Padding columns are zero.
MIR_DEVICE u32 read_code(const Matrix& weight, const u32* codes, u32 column) {
  if (column >= weight.columns) return 0;
  const u64 bit = u64(column) * weight.bits;
  const u32 shift = bit % 32, next = shift + weight.bits > 32 ? codes[bit / 32 + 1] : 0;
  return __funnelshift_r(codes[bit / 32], next, shift) & ((1 << weight.bits) - 1);
}

// A thread writes the eight pairs that one lane holds of the row in one block. They share their
// words with the row 8 further on, which another block writes.
MIR_DEVICE void repack_codes(const Matrix& weight, const u32* codes, u32 row) {
  for (u32 i = threadIdx.x; i < ceil_div(weight.columns, kBlockColumns) * 4; i += kThreads) {
    const u32 first = i / 4 * kBlockColumns + i % 4 * 2, lane = code_lane(row, first);
    u32* block = reinterpret_cast<u32*>(const_cast<uint8_t*>(find_block(weight, row / 16, first)));
    unsigned __int128 low = 0, high = 0, mask = 0;
#pragma unroll
    for (u32 pair = 0; pair < 8; ++pair) {
      const u32 column = first + pair * 8, shift = code_pair(row, column) * weight.bits;
      low |= static_cast<unsigned __int128>(read_code(weight, codes, column)) << shift;
      high |= static_cast<unsigned __int128>(read_code(weight, codes, column + 1)) << shift;
      mask |= static_cast<unsigned __int128>((1 << weight.bits) - 1) << shift;
    }
    for (u32 word = 0; word < weight.bits; ++word, low >>= 16, high >>= 16, mask >>= 16) {
      u32* target = block + code_word(weight.bits, lane, word);
      atomicAnd(target, ~(u32(mask & 0xffff) * kBothHalves));
      atomicOr(target, u32(low & 0xffff) | u32(high) << 16);
    }
  }
}

// A bias is stored as the value of the middle code. That lies near zero, so rounding it to BF16
// loses little, and an error in the scale is multiplied by half as much.
MIR_DEVICE void repack_records(const RepackParams& p, u32 row) {
  const Matrix& weight = p.target;
  for (u32 group = threadIdx.x; group < p.source_groups; group += kThreads) {
    const u64 source = u64(blockIdx.x) * p.source_groups + group;
    uint8_t* record = const_cast<uint8_t*>(find_record(weight, row / 16, group << weight.group_shift));
    bf16* values = reinterpret_cast<bf16*>(record);
    const u32 place = record_place(row);
    if (weight.record == RECORD_CODES) record[place] = p.scale_codes[source];
    if (weight.record >= RECORD_SCALES) values[place] = bf16(p.scales[source]);
    if (weight.record == RECORD_ZERO_POINTS) record[RECORD_SCALES + place] = uint8_t(p.offsets[source]);
    if (weight.record == RECORD_BIASES) {
      values[16 + place] = bf16(p.offsets[source] + p.scales[source] * float(1 << (weight.bits - 1)));
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads) repack_rows(const __grid_constant__ RepackParams p) {
  const u32 row = placed_row(p.placement);
  const u64 row_words = (u64(p.target.columns) * p.target.bits + 31) / 32;
  repack_codes(p.target, p.codes + blockIdx.x * row_words, row);
  repack_records(p, row);
  if (p.target_row_scales != nullptr && threadIdx.x == 0) p.target_row_scales[row] = p.row_scales[blockIdx.x];
}
