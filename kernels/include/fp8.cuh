// Conversions between BF16 and FP8 (E4M3).
#pragma once

#include <cuda_fp8.h>

#include "device.cuh"

using fp8 = __nv_fp8_e4m3;

constexpr float kLargestFp8 = 448;

// Bytes kLow and kHigh of four E4M3 codes, exactly, as two BF16 values. The permutation extends
// each code's sign, so one shift puts all fields in place, and the product corrects the bias.
// Hopper's own conversion gives F16, and Ampere has none.
template <u32 kLow, u32 kHigh>
MIR_DEVICE u32 widen_pair(u32 codes) {
  constexpr u32 kSign = 8, kTwoTo120 = 0x7b807b80, kMinusZero = 0x80008000;
  u32 pair;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(codes), "n"(kLow * 0x11 | kHigh * 0x1100 | kSign * 0x1010));
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(pair << 4 & 0x87f087f0), "r"(kTwoTo120), "r"(kMinusZero));
  return pair;
}

MIR_DEVICE Chunk widen(uint2 codes) {
  return {widen_pair<0, 1>(codes.x), widen_pair<2, 3>(codes.x), widen_pair<0, 1>(codes.y), widen_pair<2, 3>(codes.y)};
}

// Rounds each value times `factor` to the nearest E4M3 value, and saturates.
MIR_DEVICE uint2 narrow(const Chunk& values, float factor = 1) {
  auto at = [&](int i) { return values[i] * factor; };
  auto four = [&](int i) { return __nv_fp8x4_e4m3(float4{at(i), at(i + 1), at(i + 2), at(i + 3)}).__x; };
  return {four(0), four(4)};
}
