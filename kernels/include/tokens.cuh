// Tokens that the host did not know when it described a step.
#pragma once

#include "device.cuh"

// A token with its top bit set is an index into `sampled`.
MIR_DEVICE u32 resolve_token(u32 token, const u32* sampled, u32 count) {
  const u32 index = token ^ 1u << 31;
  return index < count ? sampled[index] : token;
}
