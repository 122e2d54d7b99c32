// Softmax over a set of keys that arrives in parts. Scores are in units of log2.
#pragma once

#include "device.cuh"

// Stands in for -infinity as the maximum of no scores, since the difference of two is still 0.
constexpr float kNoScore = -1e30f;

// One output element over some of the keys. Weights are relative to the largest score.
struct Partial {
  float max = kNoScore, weight = 0, value = 0;

  MIR_DEVICE void merge(const Partial& other) {
    const float top = fmaxf(max, other.max), own = fast_exp2(max - top), theirs = fast_exp2(other.max - top);
    *this = {top, weight * own + other.weight * theirs, value * own + other.value * theirs};
  }

  // A sink takes part in the softmax, but has no value.
  MIR_DEVICE float finish(const float* sinks, u32 head) {
    if (sinks != nullptr) merge({sinks[head] * kLog2e, 1, 0});
    return __fdividef(value, weight);
  }
};
