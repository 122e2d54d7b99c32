// How the sampler's block walks through a row of logits.
#pragma once

#include "block.cuh"

// A row of logits at any alignment.
struct Logits {
  const bf16* values;
  u32 count;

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

  // Each thread takes a run of tokens, so that thread order is token order.
  template <class Visit>
  MIR_DEVICE void visit_in_runs(Visit visitor) const {
    const u32 run = ceil_div(count, kThreads * 8) * 8;
    visit({min(count, threadIdx.x * run), min(count, (threadIdx.x + 1) * run)}, 0, 1, visitor);
  }
};
