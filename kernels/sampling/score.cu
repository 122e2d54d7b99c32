// The log-probabilities of a row's chosen token and of its best ones, with one block a row.
#include "histogram.cuh"

extern "C" __global__ void __launch_bounds__(kThreads, 1) score(const __grid_constant__ ScoreParams p) {
  wait_for_previous_kernel();
  const u32 wanted = p.rows[blockIdx.x], chosen = p.tokens[blockIdx.x];
  if (wanted == 0) return;
  const Logits logits(p.logits, blockIdx.x);
  const u32 best = token_of(logits.best_key({0, logits.count}));
  if (best == kNoToken || chosen >= logits.count) {
    if (threadIdx.x == 0) p.chosen[blockIdx.x] = NAN;
    return;
  }

  Histogram histogram(logits, best);
  const float top = logits[best], log_total = logf(histogram.sum(histogram.weigh(1)).total);
  // The comparison keeps an infinite best logit from giving NaN.
  auto log_probability = [&](u32 token) { return (logits[token] == top ? 0 : logits[token] - top) - log_total; };
  if (threadIdx.x == 0) p.chosen[blockIdx.x] = log_probability(chosen);
  if (wanted > 1) list_best(logits, histogram, wanted - 1, p.best, blockIdx.x, log_probability);
}
