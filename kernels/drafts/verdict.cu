// Decides which drafts stand, and moves the next step back over the others.
#include "../attention/sequences.cuh"
#include "params/drafts.h"

MIR_DEVICE u32 thread_number() { return blockIdx.x * blockDim.x + threadIdx.x; }

// A thread takes a sequence.
extern "C" __global__ void accept_drafts(const __grid_constant__ AcceptParams p) {
  release_next_kernel();
  wait_for_previous_kernel();
  check_replay(p.batch);
  const u32 index = thread_number();
  if (index >= p.batch.count) return;
  const Tail tail = p.batch.tails[index];
  const bool has_tail = p.batch.sequences[index].rows != 0 && tail.first_choice + tail.drafts < p.choices;
  const u32 drafts = has_tail ? tail.drafts : 0, assumed = p.assumed == nullptr ? ~0u : p.assumed[index];
  const u32 *chosen = p.chosen + tail.first_choice, *guessed = p.tokens + tail.first_choice + 1;
  auto is_right = [&](u32 i) { return chosen[i] != kNoToken && (assumed == ~0u ? chosen[i] == guessed[i] : i < assumed); };
  u32 accepted = 0;
  while (accepted < drafts && is_right(accepted)) ++accepted;
  p.accepted[index] = accepted, p.rejected[index] = drafts - accepted;
  p.next_tokens[index] = has_tail ? chosen[accepted] : kNoToken;
}

// A thread takes a sequence.
extern "C" __global__ void rewind_batch(const __grid_constant__ RewindBatchParams p) {
  const u32 index = thread_number();
  if (index >= p.count || p.sources[index] >= p.rejected_count) return;
  const u32 distance = min(p.rejected[p.sources[index]], p.tails[index].slack);
  p.sequences[index].length -= distance;
  p.tails[index].slack -= distance;
}

// A block makes one correction.
extern "C" __global__ void correct_words(const __grid_constant__ CorrectParams p) {
  const Correction c = p.corrections[blockIdx.x];
  const u32 rejected = c.source < p.rejected_count ? p.rejected[c.source] : 0;
  const u64 end = c.first + u64(rejected) * c.len;
  if (rejected == 0 || end > p.alternative_count || u64(c.target) + c.len > p.word_count) return;
  for (u32 i = threadIdx.x; i < c.len; i += blockDim.x) p.words[c.target + i] = p.alternatives[end - c.len + i];
}
