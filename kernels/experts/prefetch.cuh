// Requests the first weights of the chosen experts.
#pragma once

#include "device.cuh"
#include "params/experts.h"

// Memory would be idle until their product starts. A whole block calls it, and each token requests a
// different part of an expert.
MIR_DEVICE void prefetch_expert(const MoveParams& p, u32 assignment, u32 expert) {
  const u64 part = u64(assignment / p.assignments.selections) * p.prefetched_bytes;
  const uint8_t* weights = p.bank + expert * p.expert_bytes + part;
  for (u32 i = threadIdx.x * 64; i < p.prefetched_bytes; i += blockDim.x * 64) prefetch_to_l2(weights + i);
}
