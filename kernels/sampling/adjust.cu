// Copies logits, with each row's biases, penalties and mask applied.
//
// Grid x counts rows, and grid y slices of the vocabulary. Each block reads its sequence's whole
// history and tallies the tokens of its slice in shared memory, so no table of counts outlives a step.
#include "../attention/history.cuh"
#include "block.cuh"
#include "params/sampling.h"

constexpr u32 kThreadTokens = 8, kSlice = kThreadTokens * kThreads;
// A thread looks at each of a row's biases.
constexpr u32 kMaxBiases = kThreads;
// The marks of a tally. Its other bits count the token after the prompt.
constexpr u32 kInPrompt = 1u << 31, kBanned = 1u << 30, kForced = 1u << 29, kBiased = 1u << 28, kCount = kBiased - 1;
constexpr float kLargestBf16 = 0x1.fep127f;

// The tokens of the block's sequence, up to its row.
struct OwnHistory : History {
  const AdjustParams& p;

  MIR_DEVICE explicit OwnHistory(const AdjustParams& p) : History{p.batch, p.token_ids}, p(p) {
    const Chooser chooser(p.batch, blockIdx.x);
    sequence = chooser.sequence, sequence.length = chooser.length_at(blockIdx.x);
  }

  // Whether it ends in the `count` tokens of `run` from `start` on.
  template <class Run>
  MIR_DEVICE bool ends_in(const Run& run, u32 start, u32 count) const {
    if (count > sequence.length) return false;
#pragma unroll 1
    for (u32 i = 1; i <= count; ++i) {
      if ((*this)[sequence.length - i] != run[start + count - i]) return false;
    }
    return true;
  }

  // Whether the token at `position` would repeat the run of `size` that it ends, if it came next.
  MIR_DEVICE bool would_repeat(u32 position, u32 size) const {
    return size != 0 && position + 1 >= size && ends_in(*this, position + 1 - size, size - 1);
  }
};

struct Slice {
  u32 tallies[kSlice];
  // The token of each of the row's finite biases, where it applies.
  u32 biased[kMaxBiases];

  MIR_DEVICE static bool holds(u32 token) { return token / kSlice == blockIdx.y; }
  MIR_DEVICE void mark(u32 token, u32 bit) { atomicOr(tallies + token % kSlice, bit); }

  MIR_DEVICE void tally(const OwnHistory& history, const AdjustmentRow& row) {
#pragma unroll 4
    for (u32 position = threadIdx.x; position < history.sequence.length; position += kThreads) {
      const u32 token = history[position];
      if (!holds(token)) continue;
      const bool is_prompt = position < row.prompt_length;
      is_prompt ? mark(token, kInPrompt) : void(atomicAdd(tallies + token % kSlice, 1));
      if (history.would_repeat(position, row.no_repeat_ngram)) mark(token, kBanned);
      if (is_prompt && history.would_repeat(position, row.no_prompt_ngram)) mark(token, kBanned);
    }
  }

  MIR_DEVICE void note(const OwnHistory& history, const TokenBias& bias) {
    const AdjustParams& p = history.p;
    const bool is_listed = u64(bias.prefix_start) + bias.prefix_length <= p.prefix_count;
    if (!holds(bias.token) || !is_listed || !history.ends_in(p.prefixes, bias.prefix_start, bias.prefix_length)) return;
    mark(bias.token, isfinite(bias.value) ? kBiased : bias.value < 0 ? kBanned : kForced);
    if (isfinite(bias.value)) biased[threadIdx.x] = bias.token;
  }
};

MIR_DEVICE float saturate(float logit) { return fminf(fmaxf(logit, -kLargestBf16), kLargestBf16); }

// Each operation rounds by itself, and biases are taken in their order, as on the host.
MIR_DEVICE float penalize(float logit, u32 token, const Slice& slice, const AdjustmentRow& row, const TokenBias* biases,
                          u32 bias_count) {
  const u32 tally = slice.tallies[token % kSlice], count = tally & kCount;
  auto for_each_bias = [&](auto change) {
#pragma unroll 1
    for (u32 i = 0; i < (tally & kBiased ? bias_count : 0); ++i) {
      if (slice.biased[i] == token) logit = saturate(logit + change(biases[i]));
    }
  };
  for_each_bias([](const TokenBias& bias) { return bias.value; });
  if (tally & kInPrompt) {
    logit = saturate(logit > 0 ? __fmul_rn(logit, row.prompt_boost) : __fdiv_rn(logit, row.prompt_boost));
  }
  if (tally & (kInPrompt | kCount)) {
    logit = saturate(logit > 0 ? __fdiv_rn(logit, row.repetition) : __fmul_rn(logit, row.repetition));
  }
  if (count != 0) logit = saturate(logit - (row.presence + __fmul_rn(row.frequency, float(count))));
  for_each_bias([&](const TokenBias& bias) { return __fmul_rn(fabsf(logit), bias.growth); });
  return logit;
}

MIR_DEVICE bool is_allowed(const AdjustParams& p, u32 mask, u32 token) {
  if (mask == 0) return true;
  if (mask > p.mask_count) return false;
  return p.masks[u64(mask - 1) * ceil_div(p.logits.vocabulary, 32) + token / 32] >> token % 32 & 1;
}

MIR_DEVICE bool reads_history(const AdjustmentRow& row) {
  return row.repetition != 1 || row.presence != 0 || row.frequency != 0 || row.prompt_boost != 1 ||
         row.no_repeat_ngram != 0 || row.no_prompt_ngram != 0;
}

extern "C" __global__ void __launch_bounds__(kThreads) adjust(const __grid_constant__ AdjustParams p) {
  __shared__ Slice slice;
  for (u32 i = threadIdx.x; i < kSlice; i += kThreads) slice.tallies[i] = 0;
  slice.biased[threadIdx.x] = kNoToken;
  __syncthreads();
  wait_for_previous_kernel();
  const AdjustmentRow& row = p.rows[blockIdx.x];
  const u64 start = u64(blockIdx.x) * p.logits.stride;
  auto token_at = [](u32 i) { return blockIdx.y * kSlice + i * kThreads + threadIdx.x; };

  // These loads are in flight while the history is read.
  bf16 logits[kThreadTokens];
#pragma unroll
  for (u32 i = 0; i < kThreadTokens; ++i) {
    logits[i] = p.logits.values[start + min(token_at(i), p.logits.vocabulary - 1)];
  }
  const OwnHistory history(p);
  const u32 first_bias = min(row.first_bias, p.bias_count), mask = row.mask;
  const u32 bias_count = min(min(row.bias_count, p.bias_count - first_bias), kMaxBiases);
  if (reads_history(row)) slice.tally(history, row);
  if (threadIdx.x < bias_count) slice.note(history, p.biases[first_bias + threadIdx.x]);
  __syncthreads();

#pragma unroll
  for (u32 i = 0; i < kThreadTokens; ++i) {
    const u32 token = token_at(i), tally = slice.tallies[token % kSlice];
    if (token >= p.logits.vocabulary) break;
    float logit = float(logits[i]);
    if (tally != 0 && isfinite(logit)) logit = penalize(logit, token, slice, row, p.biases + first_bias, bias_count);
    const float ruled = tally & kForced ? kLargestBf16 : tally & kBanned ? -INFINITY : logit;
    // Nothing may hide NaN, which fails the row.
    p.output[start + token] = bf16(logit != logit ? logit : is_allowed(p, mask, token) ? ruled : -INFINITY);
  }
}
