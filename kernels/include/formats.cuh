// How each quantized format turns a pair of codes into a pair of BF16 values.
//
// A format has `kBits`; `kGroup`, the fewest columns that share a record; `factors`, which reads a
// lane's part of a record; and `decode`. Factors hold two rows: the lane's upper and lower one.
#pragma once

#include "device.cuh"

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

// `(code - zero) * scale + bias`. The difference is exact, so a value is rounded once.
template <u32 kCodeBits>
struct Affine {
  static constexpr u32 kBits = kCodeBits, kGroup = 32;
  static constexpr bool kHasWideGroups = true;

  struct Factors {
    Bf16Pair scale, zero, bias;
  };

  MIR_DEVICE static Factors factors(const uint8_t* record, Record kind) {
    const uint8_t* offsets = record + RECORD_SCALES;
    const u32 zero = kind == RECORD_ZERO_POINTS ? record_codes(offsets) : kBothHalves << (kBits - 1);
    return {record_values(record), shifted(zero), kind == RECORD_BIASES ? record_values(offsets) : Bf16Pair::of(0)};
  }

  MIR_DEVICE static Bf16Pair decode(u32 codes, const Factors& f, u32 half) {
    return (shifted(codes) - f.zero.row(half)).times_plus(f.scale.row(half), f.bias.row(half));
  }

 private:
  // The codes plus a constant. An eighth bit lands in the exponent, and there turns 128 into 256.
  MIR_DEVICE static Bf16Pair shifted(u32 codes) {
    if constexpr (kBits < 8) return Bf16Pair::of(integer_pair(codes));
    return Bf16Pair::of(integer_pair(codes & 0x007f007f)) - Bf16Pair::of(integer_pair(~codes & 0x00800080));
  }
};

MIR_DEVICE Bf16Pair fp4_values(u32 codes) { return Bf16Pair::of(fp4_pair(codes)) * power_of_two<126>(); }
MIR_DEVICE Bf16Pair fp8_values(u32 codes) { return Bf16Pair::of(fp8_pair(codes)) * power_of_two<120>(); }

// A small float times a scale.
template <u32 kCodeBits, u32 kGroupColumns>
struct ScaledFloat {
  static constexpr u32 kBits = kCodeBits, kGroup = kGroupColumns;
  static constexpr bool kHasWideGroups = false;
  using Factors = Bf16Pair;

  MIR_DEVICE static Bf16Pair decode(u32 codes, Factors scale, u32 half) {
    return (kBits == 4 ? fp4_values(codes) : fp8_values(codes)) * scale.row(half);
  }
};

struct NvFp4 : ScaledFloat<4, 16> {
  MIR_DEVICE static Factors factors(const uint8_t* record, Record) { return fp8_values(record_codes(record)); }
};

template <u32 kCodeBits>
struct Microscaled : ScaledFloat<kCodeBits, 32> {
  MIR_DEVICE static Bf16Pair factors(const uint8_t* record, Record) {
    return Bf16Pair::of(e8m0_pair(record_codes(record)));
  }
};

struct Fp8 : ScaledFloat<8, 32> {
  MIR_DEVICE static Factors factors(const uint8_t* record, Record kind) {
    return kind == RECORD_NONE ? power_of_two<0>() : record_values(record);
  }
};

// Each of these calls `use` with the format of a repacked weight, among a few. The branches are the
// same for the whole grid, and let one kernel serve several formats.
struct FourBitFormats {
  MIR_DEVICE static u32 bits(const Matrix&) { return 4; }

  template <class Use>
  MIR_DEVICE static void select(const Matrix& weight, Use use) {
    if (weight.format == FORMAT_AFFINE) return use(Affine<4>{});
    return weight.format == FORMAT_NVFP4 ? use(NvFp4{}) : use(Microscaled<4>{});
  }
};

struct EightBitFormats {
  MIR_DEVICE static u32 bits(const Matrix&) { return 8; }

  template <class Use>
  MIR_DEVICE static void select(const Matrix& weight, Use use) {
    if (weight.format == FORMAT_AFFINE) return use(Affine<8>{});
    return weight.format == FORMAT_FP8 ? use(Fp8{}) : use(Microscaled<8>{});
  }
};

struct OtherFormats {
  MIR_DEVICE static u32 bits(const Matrix& weight) { return weight.bits; }

  template <class Use>
  MIR_DEVICE static void select(const Matrix& weight, Use use) {
    if (weight.bits < 4) return weight.bits == 2 ? use(Affine<2>{}) : use(Affine<3>{});
    return weight.bits == 5 ? use(Affine<5>{}) : use(Affine<6>{});
  }
};

template <class Use>
MIR_DEVICE void with_format(const Matrix& weight, Use use) {
  if (weight.bits == 4) return FourBitFormats::select(weight, use);
  return weight.bits == 8 ? EightBitFormats::select(weight, use) : OtherFormats::select(weight, use);
}
