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
