// Copies logits, with each row's penalties and mask applied.
//
// Grid x counts rows, and grid y slices of the vocabulary. Each block reads its sequence's whole
// history and tallies the tokens of its slice in shared memory, so no table of counts outlives a step.
#include "block.cuh"

constexpr u32 kThreadTokens = 8, kSlice = kThreadTokens * kThreads;
// A tally has this bit if the prompt holds the token. The other bits count it after the prompt.
constexpr u32 kInPrompt = 1u << 31;

MIR_DEVICE void tally_history(const AdjustParams& p, u32 prompt_length, u32* tallies) {
  const Sequence sequence = p.batch.sequences[blockIdx.x];
#pragma unroll 4
  for (u32 position = threadIdx.x; position < sequence.length; position += kThreads) {
    const u32 page = p.batch.pages[sequence.first_page + (position >> p.page_shift)];
    if (page >= p.page_count) {
      raise_fault(p.batch.fault, Fault::Page, page);
      continue;
    }
    const u32 token = p.token_ids[page << p.page_shift | (position & ((1u << p.page_shift) - 1))];
    if (token / kSlice != blockIdx.y) continue;
    if (position < prompt_length) {
      atomicOr(tallies + token % kSlice, kInPrompt);
    } else {
      atomicAdd(tallies + token % kSlice, 1);
    }
  }
}

// Each operation rounds by itself, as on the host.
MIR_DEVICE float penalize(float logit, u32 tally, const AdjustmentRow& row) {
  if (tally == 0) return logit;
  logit = logit > 0 ? __fdiv_rn(logit, row.repetition) : __fmul_rn(logit, row.repetition);
  const u32 count = tally & ~kInPrompt;
  return count == 0 ? logit : logit - (row.presence + __fmul_rn(row.frequency, float(count)));
}

MIR_DEVICE bool is_allowed(const AdjustParams& p, u32 mask, u32 token) {
  if (mask == 0) return true;
  if (mask > p.mask_count) return false;
  return p.masks[u64(mask - 1) * ceil_div(p.logits.vocabulary, 32) + token / 32] >> token % 32 & 1;
}

extern "C" __global__ void __launch_bounds__(kThreads) adjust(const __grid_constant__ AdjustParams p) {
  __shared__ u32 tallies[kSlice];
  for (u32 i = threadIdx.x; i < kSlice; i += kThreads) tallies[i] = 0;
  __syncthreads();
  wait_for_previous_kernel();
  const AdjustmentRow row = p.rows[blockIdx.x];
  const u64 start = u64(blockIdx.x) * p.logits.stride;
  auto token_at = [](u32 i) { return blockIdx.y * kSlice + i * kThreads + threadIdx.x; };

  // These loads are in flight while the history is read.
  bf16 logits[kThreadTokens];
#pragma unroll
  for (u32 i = 0; i < kThreadTokens; ++i) {
    logits[i] = p.logits.values[start + min(token_at(i), p.logits.vocabulary - 1)];
  }
  if (row.repetition != 1 || row.presence != 0 || row.frequency != 0) tally_history(p, row.prompt_length, tallies);
  __syncthreads();

#pragma unroll
  for (u32 i = 0; i < kThreadTokens; ++i) {
    const u32 token = token_at(i);
    if (token >= p.logits.vocabulary) break;
    const float logit = penalize(float(logits[i]), tallies[token % kSlice], row);
    // A mask must not hide NaN, which fails the row.
    p.output[start + token] = bf16(is_allowed(p, row.mask, token) || logit != logit ? logit : -INFINITY);
  }
}
