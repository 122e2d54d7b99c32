// From a drafter's logits to the tokens of a step. A guess that failed becomes token 0, as good as any.
#include "../attention/sequences.cuh"
#include "../sampling/logits.cuh"
#include "params/drafts.h"
#include "tokens.cuh"

constexpr u32 kCandidateWords = 2 * 256;

MIR_DEVICE u32 token_of_row(const HeadTokens& head, u32 row) {
  return row >= head.count ? 0 : head.tokens == nullptr ? row : head.tokens[row];
}

// A thread takes a guess.
extern "C" __global__ void place_drafts(const __grid_constant__ PlaceDraftsParams p) {
  release_next_kernel();
  wait_for_previous_kernel();
  const u32 index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= p.count || u64(p.origins[index]) + p.distance >= p.choices) return;
  const u32 choice = p.origins[index] + p.distance, guess = token_of_row(p.head, p.guesses[index]);
  const u32 token = guess < p.vocabulary ? guess : 0;
  p.tail_tokens[choice] = token;
  if (p.tail_rows[choice] < p.rows) p.tokens[p.tail_rows[choice]] = token;
}

// A block takes a row.
extern "C" __global__ void __launch_bounds__(kThreads) best_in_clusters(const __grid_constant__ ClusterParams p) {
  release_next_kernel();
  wait_for_previous_kernel();
  const u32 vocabulary = p.clusters * p.size;
  u64 best = 0;
  for (u32 i = threadIdx.x; i < p.kept * p.size; i += kThreads) {
    const u32 cluster = min(p.candidates[blockIdx.x * kCandidateWords + i / p.size * 2], p.clusters - 1);
    const u32 token = min(p.members[cluster * p.size + i % p.size], vocabulary - 1);
    best = max(best, order_key(token, float(p.logits[u64(blockIdx.x) * vocabulary + token])));
  }
  best = block_max(best);
  if (threadIdx.x == 0) p.guesses[blockIdx.x] = token_of(best);
}

// A block takes a sequence's drafts in turn, and a warp a candidate.
extern "C" __global__ void __launch_bounds__(kThreads) select_path(const __grid_constant__ SelectPathParams p) {
  const Sequence sequence = p.batch.sequences[blockIdx.x];
  release_next_kernel();
  wait_for_previous_kernel();
  if (sequence.rows == 0 || !has_buffers(p.batch, sequence)) return;
  auto code = [&](const bf16* table, u32 token) { return table + u64(min(token, p.vocabulary - 1)) * p.rank; };
  u32 last = resolve_token(p.tokens[sequence.first_row], p.sampled, p.sampled_count);
  for (u32 row = sequence.first_row + 1; row < sequence.first_row + sequence.rows; ++row) {
    const bf16 *context = p.contexts + u64(row) * p.rank, *previous = code(p.previous, last);
    u64 best = 0;
    for (u32 i = warp_id(); i < p.kept; i += kThreads / 32) {
      const u32* candidate = p.candidates + u64(row) * kCandidateWords + 2 * i;
      const bf16* next = code(p.next, token_of_row(p.head, candidate[0]));
      float sum = 0;
      for (u32 j = lane_id(); j < p.rank; j += 32) sum += float(context[j]) * float(previous[j]) * float(next[j]);
      best = max(best, order_key(candidate[0], __uint_as_float(candidate[1]) + lanes_sum(sum)));
    }
    const u32 guess = token_of(block_max(best));
    if (threadIdx.x == 0) p.guesses[row] = guess;
    last = token_of_row(p.head, guess);
  }
}
