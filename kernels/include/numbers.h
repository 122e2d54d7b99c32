// Number formats and scalar arithmetic, for the host and the device.
#pragma once

#include <math.h>
#include <string.h>

#include "shared.h"

MIR_SHARED float float_from_bits(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// The two BF16 values of a 32-bit word. The low one comes first in memory.
MIR_SHARED float low_bf16(uint32_t word) { return float_from_bits(word << 16); }
MIR_SHARED float high_bf16(uint32_t word) { return float_from_bits(word & 0xffff0000u); }

// The bits of 2^-24. Two fifths of all BF16 values are smaller, and a softmax cannot tell them
// from zero, so they share one level.
enum { SMALLEST_LEVEL_BITS = 0x3380 };

// Numbers the BF16 values in ascending order with consecutive integers, zero at level 0.
MIR_SHARED int32_t bf16_level(uint32_t bits) {
  int32_t steps = (int32_t)(bits & 0x7fff) - (SMALLEST_LEVEL_BITS - 1);
  if (steps < 0) steps = 0;
  return bits & 0x8000 ? -steps : steps;
}

// The inverse of bf16_level, for levels from that of -infinity to that of +infinity.
MIR_SHARED float level_value(int32_t level) {
  if (level == 0) return 0.0f;
  const float magnitude = low_bf16((uint32_t)(level < 0 ? -level : level) + SMALLEST_LEVEL_BITS - 1);
  return level < 0 ? -magnitude : magnitude;
}

// Brings an angle of up to 2^24 radians near [-pi, pi], where the hardware's sine is accurate.
// 2 pi is split into two floats, and each fused multiply-add rounds once.
MIR_SHARED float reduce_angle(float angle) {
  const float turns = rintf(angle * 0.15915494f);
  return fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831855f, angle));
}

// The functions below take two codes, in the low bits of each half of a word, and give the bits of
// two BF16 values. A small float's fields move to BF16's, which leaves its exponent's bias behind:
// the result is too small by a fixed power of two, and subnormals need no special case.

// E2M1, times 2^-126. Each half holds four codes, placed by fp4_place, and `index` picks one. Three
// are a shift away from their fields. The product makes three copies of the fourth's scattered bits.
MIR_SHARED uint32_t fp4_pair(uint32_t codes, uint32_t index) {
  return (index < 3 ? codes << 3 * index : (codes >> 8 & 0x006c006c) * 0x1042) & 0x81c081c0;
}

MIR_SHARED uint32_t fp4_place(uint32_t code, uint32_t index) {
  return index < 3 ? ((code & 8) << 12 | (code & 7) << 6) >> 3 * index : (code & 3) << 13 | code >> 2 << 10;
}

// E8M0, exactly. Code 0 is 2^-127, a subnormal in BF16, and code 255 is NaN.
MIR_SHARED uint32_t e8m0_pair(uint32_t codes) {
  const uint32_t is_zero = (0x01000100 - codes) & 0x01000100, is_nan = (codes + 0x00010001) & 0x01000100;
  return codes << 7 | (is_zero | is_nan) >> 2;
}

// An E4M3 scale that is not zero, without its sign, with five bits of exponent and no subnormals.
MIR_SHARED uint32_t widen_scale(uint32_t code) {
  uint32_t magnitude = code & 0x7f, exponent = 3;
  for (; exponent > 0 && magnitude < 8; magnitude *= 2) --exponent;
  return magnitude + exponent * 8;
}

// Two widened scales, times 2^118.
MIR_SHARED uint32_t widened_scale_pair(uint32_t codes) { return codes * 16 + 0x75807580; }
