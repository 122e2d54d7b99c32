// How each quantized format turns a pair of codes into a pair of BF16 values.
//
// A format has `kBits`; `kGroup`, the fewest columns that share a record; `factors`, which reads a
// lane's part of a record; and `decode`, which gives pair number `index` of a lane's words. Factors
// hold two rows: the lane's upper one, for even pairs, and its lower one.
//
// Unpacking is what limits narrow formats, so codes are not converted. Their bits are read as tiny
// BF16 numbers, which are multiplied by scales that were made huge at load. The result is still too
// small by a power of two, which the epilogue makes up: see `unit_of`.
#pragma once

#include "compact.cuh"
#include "fp8.cuh"
#include "params/products.h"

struct Bf16Pair {
  __nv_bfloat162 values;

  MIR_DEVICE static Bf16Pair of(u32 bits) { return {reinterpret_cast<const __nv_bfloat162&>(bits)}; }
  MIR_DEVICE u32 bits() const { return reinterpret_cast<const u32&>(values); }

  // The value of the upper (0) or lower (1) row, twice. It costs nothing: an operand selects halves.
  MIR_DEVICE Bf16Pair row(u32 half) const { return {half ? __high2bfloat162(values) : __low2bfloat162(values)}; }

  MIR_DEVICE Bf16Pair operator*(Bf16Pair other) const { return {__hmul2_rn(values, other.values)}; }
  MIR_DEVICE Bf16Pair operator-(Bf16Pair other) const { return {__hsub2_rn(values, other.values)}; }
  MIR_DEVICE Bf16Pair times_plus(Bf16Pair factor, Bf16Pair term) const {
    return {__hfma2(values, factor.values, term.values)};
  }
};

constexpr u32 kBothHalves = 0x00010001;

template <int kExponent>
MIR_DEVICE Bf16Pair power_of_two() {
  return Bf16Pair::of(((127 + kExponent) << 7) * kBothHalves);
}

// The lane's two entries of a list of 16 in a record.
MIR_DEVICE Bf16Pair record_values(const uint8_t* list) {
  return Bf16Pair::of(reinterpret_cast<const u32*>(list)[lane_id() / 4]);
}

MIR_DEVICE u32 spread_bytes(u32 two_bytes) { return __byte_perm(two_bytes, 0, 0x4140); }

MIR_DEVICE u32 record_codes(const uint8_t* list) {
  return spread_bytes(reinterpret_cast<const uint16_t*>(list)[lane_id() / 4]);
}

// The two codes of pair `index`. Codes of 3, 5 and 6 bits may go on in the next word.
template <u32 kBits>
MIR_DEVICE u32 code_pair_of(const u32 (&words)[kBits], u32 index) {
  const u32 word = index * kBits / 16, shift = index * kBits % 16, first_bits = min(kBits, 16 - shift);
  const u32 first_mask = ((1 << first_bits) - 1) * kBothHalves, mask = ((1 << kBits) - 1) * kBothHalves;
  const u32 codes = words[word] >> shift & first_mask;
  return first_bits == kBits ? codes : codes | (words[(word + 1) % kBits] << first_bits & mask & ~first_mask);
}

// Eight bits read as BF16 are that integer times 2^-133. Two 4-bit codes fit in them, so the lower
// row's code needs no shift: it counts sixteenfold, and its scale and zero point were stored to match.
MIR_DEVICE constexpr u32 lower_row_factor(u32 bits) { return bits == 4 ? 16 : 1; }

template <u32 kBits>
MIR_DEVICE Bf16Pair integer_pair(const u32 (&words)[kBits], u32 index) {
  if constexpr (kBits != 4) return Bf16Pair::of(code_pair_of(words, index));
  return Bf16Pair::of(words[index / 4] >> index % 4 / 2 * 8 & (index % 2 ? 0x00f000f0 : 0x000f000f));
}

// An affine weight unpacks to its value divided by this.
constexpr float kAffineUnit = 0x1p32f;

// The code whose value a record of biases holds. The middle one lies near zero, so rounding it to
// BF16 loses least. At 4 bits, code 0 saves a third of the instructions.
MIR_DEVICE constexpr u32 biased_code(u32 bits) { return bits == 4 ? 0 : 1 << (bits - 1); }

// `(code - zero) * scale + bias`. The difference is exact, so a value is rounded once.
template <u32 kCodeBits, u32 kGroupColumns = 32>
struct Affine {
  static constexpr u32 kBits = kCodeBits, kGroup = kGroupColumns;

  struct Factors {
    Bf16Pair scale, zero, bias;
  };

  MIR_DEVICE static Factors factors(const uint8_t* record, Record kind) {
    const uint8_t* offsets = record + RECORD_SCALES;
    Factors f = {record_values(record), Bf16Pair::of(kBothHalves << (kBits - 1)), Bf16Pair::of(0)};
    if (kBits == 4 || kind == RECORD_ZERO_POINTS) {
      f.zero = Bf16Pair::of(record_codes(offsets));
    } else if (kind == RECORD_BIASES) {
      f.bias = record_values(offsets);
    } else if (kBits == 2 && kind == RECORD_SMALL_ZERO_POINTS) {
      f.zero = Bf16Pair::of(offsets[lane_id() / 4] * 0x1001 & 0x000f000f);
    }
    return f;
  }

  MIR_DEVICE static Bf16Pair decode(const u32 (&words)[kBits], u32 index, const Factors& f) {
    return (integer_pair(words, index) - f.zero.row(index % 2))
        .times_plus(f.scale.row(index % 2), f.bias.row(index % 2));
  }
};

template <u32 kGroupColumns>
using ZeroPoint4 = Affine<4, kGroupColumns>;

// A BF16 scale would be off by a third of an 8-bit code's own error. So a byte adds to it, in steps of 2^-15
// of itself, and a value is again rounded only once.
struct Affine8 {
  static constexpr u32 kBits = 8, kGroup = 32;

  struct Factors : Affine<8>::Factors {
    Bf16Pair rest;
  };

  MIR_DEVICE static Factors factors(const uint8_t* record, Record length) {
    const Record kind = Record(length - RECORD_CORRECTIONS);
    const auto f = Affine<8>::factors(record, kind);
    const Bf16Pair steps = Bf16Pair::of(record_codes(record + kind)) - Bf16Pair::of(128 * kBothHalves);
    return {f, steps * power_of_two<133 - 15>() * f.scale};
  }

  MIR_DEVICE static Bf16Pair decode(const u32 (&words)[8], u32 index, const Factors& f) {
    const u32 row = index % 2;
    const Bf16Pair codes = integer_pair(words, index) - f.zero.row(row);
    return codes.times_plus(f.scale.row(row), codes.times_plus(f.rest.row(row), f.bias.row(row)));
  }
};

// `code * scale + bias`, for 4 bits with no zero points. A symmetric bias, -8 scales, is exact.
template <u32 kGroupColumns>
struct Biased4 {
  static constexpr u32 kBits = 4, kGroup = kGroupColumns;

  struct Factors {
    Bf16Pair scale, bias;
  };

  MIR_DEVICE static Factors factors(const uint8_t* record, Record kind) {
    // With a choice between a load and a product, the second load would wait for the first.
    const bool has_biases = kind == RECORD_BIASES;
    const Bf16Pair factor = has_biases ? power_of_two<0>() : Bf16Pair::of(0x80808008);
    return {record_values(record), record_values(record + (has_biases ? RECORD_SCALES : 0)) * factor};
  }

  MIR_DEVICE static Bf16Pair decode(const u32 (&words)[4], u32 index, const Factors& f) {
    return integer_pair(words, index).times_plus(f.scale.row(index % 2), f.bias.row(index % 2));
  }
};

// An FP4 code times a scale. The row's scale holds the power of two that the product lacks.
template <u32 kGroupColumns>
struct Fp4 {
  static constexpr u32 kBits = 4, kGroup = kGroupColumns;
  static constexpr bool kHasFixedGroups = true;
  using Factors = Bf16Pair;

  MIR_DEVICE static Bf16Pair decode(const u32 (&words)[4], u32 index, Factors scale) {
    return Bf16Pair::of(fp4_pair(words[index / 4], index % 4)) * scale.row(index % 2);
  }
};

struct NvFp4 : Fp4<16> {
  static constexpr float kUnit = 0x1p8f;

  MIR_DEVICE static Factors factors(const uint8_t* record, Record) {
    return Bf16Pair::of(widened_scale_pair(record_codes(record)));
  }
};

// A row's exponents are raised until the largest is BF16's.
struct MxFp4 : Fp4<32> {
  static constexpr int kLargestExponent = 254;

  MIR_DEVICE static Factors factors(const uint8_t* record, Record) { return Bf16Pair::of(record_codes(record) << 7); }
};

// An FP8 code alone. Its row's scale is the epilogue's.
struct PlainFp8 {
  static constexpr u32 kBits = 8, kGroup = 64;
  struct Factors {};

  MIR_DEVICE static Factors factors(const uint8_t*, Record) { return {}; }

  MIR_DEVICE static Bf16Pair decode(const u32 (&words)[8], u32 index, Factors = {}) {
    const u32 codes = words[quad_word(index)];
    return Bf16Pair::of(quad_byte(index) == 0 ? widen_pair<0, 1>(codes) : widen_pair<2, 3>(codes));
  }
};

// An FP8 code times a scale.
struct ScaledFp8 {
  static constexpr u32 kBits = 8, kGroup = 32;
  using Factors = Bf16Pair;

  MIR_DEVICE static Bf16Pair decode(const u32 (&words)[8], u32 index, Factors scale) {
    return PlainFp8::decode(words, index) * scale.row(index % 2);
  }
};

struct MxFp8 : ScaledFp8 {
  static constexpr bool kHasFixedGroups = true;

  MIR_DEVICE static Factors factors(const uint8_t* record, Record) {
    return Bf16Pair::of(e8m0_pair(record_codes(record)));
  }
};

struct GroupedFp8 : ScaledFp8 {
  MIR_DEVICE static Factors factors(const uint8_t* record, Record) { return record_values(record); }
};

// The first eight words have low bytes, and the factors have their high bytes: see compact.cuh.
struct Compact {
  static constexpr u32 kBits = 12, kGroup = 64;

  struct Factors {
    u32 high[8];
  };

  MIR_DEVICE static Factors factors(const uint8_t* bytes, const u32 (&words)[12]) {
    const auto& record = *reinterpret_cast<const compact::BlockRecord*>(bytes);
    const u32 bases[2] = {record.bases[lane_id() / 4 * 2], record.bases[lane_id() / 4 * 2 + 1]};
    compact::Miss miss = {record.misses[0]};
    Factors f;
#pragma unroll
    for (u32 word = 0; word < 8; ++word)
      f.high[word] = compact::high_bytes(words[8 + word / 2], word % 2, bases[word % 2]);
#pragma unroll 1
    for (u32 next = 1; miss.bits != 0; miss.bits = next < compact::kMaxMisses ? record.misses[next++] : 0) {
#pragma unroll
      for (u32 word = 0; word < 8; ++word) f.high[word] ^= miss.is_in(word) ? miss.flips() : 0;
    }
    return f;
  }

  MIR_DEVICE static Bf16Pair decode(const u32 (&words)[12], u32 index, const Factors& f) {
    const u32 word = quad_word(index);
    return Bf16Pair::of(__byte_perm(words[word], f.high[word], quad_byte(index) == 0 ? 0x5140 : 0x7362));
  }
};

MIR_DEVICE bool has_integers(const Matrix& weight) {
  return weight.format >= FORMAT_AFFINE && weight.format <= FORMAT_NESTED_CURVE;
}

// What multiplies the unpacked values of a weight that has no row scales.
MIR_DEVICE float unit_of(const Matrix& weight) { return has_integers(weight) ? kAffineUnit : 1; }

// Each of these calls `use` with the format of a repacked weight, among a few. The branches are the
// same for the whole grid, and let one kernel serve several formats.
template <template <u32> class Format>
struct FourBitIntegers {
  static constexpr u32 kBits = 4;

  // Most checkpoints have groups of 128, which need a quarter of the reads of records.
  template <class Use>
  MIR_DEVICE static void select(const Matrix& weight, Use use) {
    return weight.group_shift >= 7 ? use(Format<128>{}) : use(Format<32>{});
  }
};

using Biased4Formats = FourBitIntegers<Biased4>;
using ZeroPoint4Formats = FourBitIntegers<ZeroPoint4>;

struct Fp4Formats {
  static constexpr u32 kBits = 4;

  template <class Use>
  MIR_DEVICE static void select(const Matrix& weight, Use use) {
    return weight.format == FORMAT_NVFP4 ? use(NvFp4{}) : use(MxFp4{});
  }
};

struct EightBitFormats {
  static constexpr u32 kBits = 8;

  template <class Use>
  MIR_DEVICE static void select(const Matrix& weight, Use use) {
    return weight.format == FORMAT_AFFINE ? use(Affine8{}) : use(MxFp8{});
  }
};

struct Fp8Formats {
  static constexpr u32 kBits = 8;

  template <class Use>
  MIR_DEVICE static void select(const Matrix& weight, Use use) {
    return weight.record == RECORD_NONE ? use(PlainFp8{}) : use(GroupedFp8{});
  }
};

template <class Format>
struct OneFormat {
  static constexpr u32 kBits = Format::kBits;

  template <class Use>
  MIR_DEVICE static void select(const Matrix&, Use use) {
    use(Format{});
  }
};

using CompactFormats = OneFormat<Compact>;

struct OtherFormats {
  // Its widths differ.
  static constexpr u32 kBits = 0;

  template <class Use>
  MIR_DEVICE static void select(const Matrix& weight, Use use) {
    if (weight.bits < 4) return weight.bits == 2 ? use(Affine<2>{}) : use(Affine<3>{});
    return weight.bits == 5 ? use(Affine<5>{}) : use(Affine<6>{});
  }
};

// A copy of `weight` whose width is a constant where the formats have one.
template <class Formats>
MIR_DEVICE Matrix with_known_width(Matrix weight) {
  if (Formats::kBits != 0) weight.bits = Formats::kBits;
  return weight;
}
