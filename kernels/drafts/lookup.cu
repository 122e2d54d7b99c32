// Guesses what followed a sequence's last tokens the time before. A block takes a sequence.
#include "../attention/history.cuh"
#include "block.cuh"
#include "params/drafts.h"
#include "tokens.cuh"

// Longer matches are all as good.
constexpr u32 kMostMatch = 16;

extern "C" __global__ void __launch_bounds__(kThreads) look_up_drafts(const __grid_constant__ LookupParams p) {
  release_next_kernel();
  wait_for_previous_kernel();
  const History history{p.batch, p.token_ids, p.batch.sequences[blockIdx.x]};
  const Tail tail = p.batch.tails[blockIdx.x];
  if (tail.drafts == 0 || tail.first_choice + tail.drafts >= p.choices) return;

  // The newest token has not run yet, so it has no slot.
  const u32 length = history.sequence.length - tail.drafts;
  auto token_at = [&](u32 position) {
    return position + 1 < length ? history[position] : resolve_token(p.tokens[tail.first_choice], p.sampled, p.sampled_count);
  };
  __shared__ u32 backwards[kMostMatch];
  if (threadIdx.x < min(length, kMostMatch)) backwards[threadIdx.x] = token_at(length - 1 - threadIdx.x);
  __syncthreads();

  // The longest match wins, and among equals the latest.
  u64 best = 0;
  for (u32 end = 1 + threadIdx.x; end < length; end += kThreads) {
    u32 equal = 0;
    while (equal < min(end, kMostMatch) && history[end - 1 - equal] == backwards[equal]) ++equal;
    best = max(best, u64(equal) << 32 | end);
  }
  // A copy that reaches the end goes on with what it has copied.
  const u32 source = u32(block_max(best));
  for (u32 draft = threadIdx.x; draft < tail.drafts; draft += kThreads) {
    p.guesses[tail.first_choice + 1 + draft] = token_at(source + draft % (length - source));
  }
}
