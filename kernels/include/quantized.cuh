// Finds the blocks of a quantized weight, and unpacks them into A operands.
#pragma once

#include "mma.cuh"
#include "nested.cuh"

constexpr u32 kBlockColumns = 64;

MIR_DEVICE u32 block_bytes(const Matrix& weight) { return 16 * kBlockColumns / 8 * weight.bits; }

// The records that `columns` columns need, from a multiple of that power of two.
MIR_DEVICE u32 record_bytes(const Matrix& weight, u32 columns) {
  return max(columns >> weight.group_shift, 1) * weight.record;
}

MIR_DEVICE const uint8_t* find_block(const Matrix& weight, u32 tile, u32 column) {
  const u64 block = u64(tile) * ceil_div(weight.columns, kBlockColumns) + column / kBlockColumns;
  return static_cast<const uint8_t*>(weight.values) + block * block_bytes(weight);
}

MIR_DEVICE const uint8_t* find_record(const Matrix& weight, u32 tile, u32 column) {
  return weight.records + (u64(tile) * weight.groups + (column >> weight.group_shift)) * weight.record;
}

MIR_DEVICE const uint8_t* shared_bytes(u32 address) {
  return static_cast<const uint8_t*>(__cvta_shared_to_generic(address));
}

// A warp's reader of consecutive blocks from `column` on, 16 columns a step. Steps must be asked for in order, with
// constant numbers.
template <class Format>
class Unpacker {
 public:
  MIR_DEVICE Unpacker(const Matrix& weight, const uint8_t* blocks, const uint8_t* records, u32 column)
      : weight_(weight), blocks_(reinterpret_cast<const u32*>(blocks)), records_(records), column_(column) {}

  // What a lane has read for one step.
  struct Codes {
    u32 words[Format::kBits], step;
    typename Format::Factors factors;

    MIR_DEVICE Fragment unpacked() const {
      Fragment a;
#pragma unroll
      for (u32 i = 0; i < 4; ++i) a.words[i] = Format::decode(words, step % 4 * 4 + i, factors).bits();
      return a;
    }
  };

  MIR_DEVICE const Codes& read(u32 step) {
    if (step % 4 == 0) load_words(blocks_ + step / 4 * 32 * kBits);
    if (step * 16 % kGroup == 0) load_factors(step * 16);
    codes_.step = step;
    return codes_;
  }

  MIR_DEVICE Fragment operator()(u32 step) { return read(step).unpacked(); }

 private:
  static constexpr u32 kBits = Format::kBits, kGroup = Format::kGroup;
  static constexpr bool kIsCompact = kBits == Compact::kBits;

  MIR_DEVICE u32 record_offset(u32 column) const {
    if constexpr (requires { Format::kHasFixedGroups; }) return column / kGroup * RECORD_CODES;
    if constexpr (kIsCompact) return column / kGroup * RECORD_COMPACT;
    return (column >> weight_.group_shift) * weight_.record;
  }

  MIR_DEVICE void load_factors(u32 column) {
    if constexpr (requires { Format::kRecord; }) {
      if (column % (4 * kGroup) == 0) own_factors_ = Format::factors(records_, column_ + column);
      codes_.factors = own_factors_.of_lane(column / kGroup % 4);
    } else if constexpr (kIsCompact) {
      codes_.factors = Format::factors(records_ + record_offset(column), codes_.words);
    } else {
      codes_.factors = Format::factors(records_ + record_offset(column), weight_.record);
    }
  }

  MIR_DEVICE void load_words(const u32* block) {
    auto& words = codes_.words;
#pragma unroll
    for (u32 word = 0; word < kBits; word += kBits % 4 == 0 ? 4 : 1) {
      const u32* source = block + code_word(kBits, lane_id(), word);
      if constexpr (kBits % 4 == 0) {
        const uint4 four = *reinterpret_cast<const uint4*>(source);
        words[word] = four.x, words[word + 1] = four.y, words[word + 2] = four.z, words[word + 3] = four.w;
      } else {
        words[word] = *source;
      }
    }
  }

  const Matrix& weight_;
  const u32* blocks_;
  const uint8_t* records_;
  u32 column_;
  Codes codes_;
  // A nested format's lanes each have those of another group.
  typename Format::Factors own_factors_;
};

// The A operand at `column` of a row-major MXFP8 weight. `two_codes(row, column)` reads codes, with
// both counted within the operand. Rows past the last repeat it, and columns past it are zero.
template <class TwoCodes>
MIR_DEVICE Fragment unpack_row_major(const Matrix& weight, u32 first_row, u32 column, TwoCodes two_codes) {
  Fragment a = {};
  if (column >= weight.columns) return a;
  auto scale = [&](u32 row) -> u32 {
    return __ldg(weight.records + u64(min(first_row + row, weight.rows - 1)) * weight.groups + column / 32);
  };
  const Bf16Pair scales = Bf16Pair::of(e8m0_pair(scale(lane_id() / 4) | scale(lane_id() / 4 + 8) << 16));
#pragma unroll
  for (u32 i = 0; i < 4; ++i) {
    const u32 codes = spread_bytes(two_codes(i % 2 * 8 + lane_id() / 4, i / 2 * 8 + lane_id() % 4 * 2));
    // Nothing has checked these codes. All exponent bits with a mantissa make a NaN.
    const u32 nan = (((codes & 0x007f007f) + kBothHalves) >> 7 & kBothHalves) * 0x7fc0;
    a.words[i] = (Bf16Pair::of(widen_pair<0, 2>(codes)) * scales.row(i % 2)).bits() | nan;
  }
  return a;
}
