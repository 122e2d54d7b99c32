// Picks one token for each row of logits. Grid x counts rows.
//
// One multiprocessor is slow to read a whole row, so when rows are few, grid y divides the search
// for the best token. The last block to finish goes on alone to draw or to list.
#include <cuda/atomic>

#include "histogram.cuh"

template <class T>
MIR_DEVICE auto device_atomic(T& word) {
  return cuda::atomic_ref<T, cuda::thread_scope_device>(word);
}

// Gives the row's best key to the last of its blocks to arrive, and 0, which is no key, to the others.
MIR_DEVICE u64 meet(const SamplerParams& p, u64 key) {
  __shared__ u64 row_key;
  if (threadIdx.x == 0) {
    const auto best = device_atomic(p.best_keys[blockIdx.x]);
    const auto arrivals = device_atomic(p.arrivals[blockIdx.x]);
    best.fetch_max(key, cuda::memory_order_relaxed);
    const bool is_last = arrivals.fetch_add(1, cuda::memory_order_acq_rel) == gridDim.y - 1;
    if (is_last) arrivals.store(0, cuda::memory_order_relaxed);
    row_key = is_last ? best.exchange(0, cuda::memory_order_relaxed) : 0;
  }
  __syncthreads();
  return row_key;
}

extern "C" __global__ void __launch_bounds__(kThreads) sample(const __grid_constant__ SamplerParams p) {
  const Logits logits(p.logits, blockIdx.x);
  const u32 share = ceil_div(logits.count, gridDim.y * 8) * 8;
  wait_for_previous_kernel();
  const SamplerRow row = p.rows[blockIdx.x];
  u64 key = logits.best_key({min(logits.count, blockIdx.y * share), min(logits.count, (blockIdx.y + 1) * share)});
  if (gridDim.y > 1) key = meet(p, key);
  if (key == 0) return;

  const u32 best = token_of(key);
  const bool lists = p.candidates != nullptr && row.candidates != 0;
  const bool draws = row.temperature > 0 && row.top_k != 1 && row.top_p > 0 && row.candidates == 0;
  if (threadIdx.x == 0 && (best == kNoToken || !draws)) p.tokens[blockIdx.x] = best;
  if (best == kNoToken || (!draws && !lists)) return;

  Histogram histogram(logits, best);
  if (lists) {
    return list_best(logits, histogram, row.candidates, p.candidates, blockIdx.x, [&](u32 id) { return logits[id]; });
  }
  if (row.top_k != 0) histogram.keep_best(row.top_k);
  const u32 token = histogram.token_at(histogram.draw(row));
  if (threadIdx.x == 0) p.tokens[blockIdx.x] = token;
}
