// How a block walks through a row of logits.
#pragma once

#include "block.cuh"
#include "params/sampling.h"

// Larger for a higher logit, and for a lower id among equal logits.
MIR_DEVICE u64 order_key(u32 token, float logit) {
  const u32 bits = __float_as_uint(logit + 0.0f);
  return u64(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~token;
}

MIR_DEVICE u32 token_of(u64 key) { return ~u32(key); }

// A row of logits at any alignment.
struct Logits {
  const bf16* values;
  u32 count;

  MIR_DEVICE Logits(const LogitRows& rows, u32 row)
      : values(rows.values + u64(row) * rows.stride), count(rows.vocabulary) {}

  MIR_DEVICE float operator[](u32 token) const { return float(values[token]); }

  // Calls `visit(token, bits)` for share `share` of `shares` of the tokens in `span`, ascending.
  template <class Visit>
  MIR_DEVICE void visit(Span span, u32 share, u32 shares, Visit visit) const {
    auto visit_singly = [&](u32 begin, u32 end) {
      for (u32 token = begin + share; token < end; token += shares)
        visit(token, u32(__bfloat16_as_ushort(values[token])));
    };
    const u32 begin = min(span.end, span.begin + u32(-u64(values + span.begin) % 16 / 2));
    const u32 end = begin + (span.end - begin) / 8 * 8;
    visit_singly(span.begin, begin);
#pragma unroll 4
    for (u32 first = begin + share * 8; first < end; first += shares * 8) {
      const Chunk chunk = Chunk::load(values + first);
#pragma unroll
      for (u32 i = 0; i < 8; ++i) visit(first + i, chunk.bits(i));
    }
    visit_singly(end, span.end);
  }

  // The threads take turns, which makes the loads of a warp contiguous.
  template <class Visit>
  MIR_DEVICE void visit_interleaved(Visit visitor) const {
    visit({0, count}, threadIdx.x, kThreads, visitor);
  }

  // The largest order_key in `span`. It names kNoToken if there is nothing above -infinity, and
  // also, outranking every other key, if there is a NaN.
  MIR_DEVICE u64 best_key(Span span) const {
    float best = -INFINITY;
    u32 token = kNoToken;
    bool has_nan = false;
    visit(span, threadIdx.x, kThreads, [&](u32 id, u32 bits) {
      const float logit = low_bf16(bits);
      has_nan |= logit != logit;
      if (logit > best) best = logit, token = id;
    });
    return block_max(has_nan ? u64(kAllLanes) << 32 : order_key(token, best));
  }
};
