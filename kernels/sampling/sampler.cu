// Picks one token for each row of logits, with one block a row.
//
// Tokens are ordered by logit, descending, and then by id. BF16 has so few values that counting
// the tokens at each one replaces a sort: top-k, top-p and the draw are all read off the counts.
#include "logits.cuh"

// The bins reach down 96 powers of two from the best logit. The last takes all that lies below.
constexpr u32 kThreadBins = 12, kBins = kThreadBins * kThreads, kMaxCandidates = 256;

// Larger for a higher logit, and for a lower id among equal logits.
MIR_DEVICE u64 order_key(u32 token, float logit) {
  const u32 bits = __float_as_uint(logit + 0.0f);
  return u64(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~token;
}

// The best token, or kNoToken if there is a NaN or nothing above -infinity.
MIR_DEVICE u32 best_token(const Logits& logits) {
  float best = -INFINITY;
  u32 token = kNoToken;
  bool has_nan = false;
  logits.visit_interleaved([&](u32 id, u32 bits) {
    const float logit = low_bf16(bits);
    has_nan |= logit != logit;
    if (logit > best) best = logit, token = id;
  });
  return ~u32(block_max(has_nan ? u64(kAllLanes) << 32 : order_key(token, best)));
}

// The token of that rank, by id, among those in a bin.
struct Place {
  u32 bin, rank;
};

class Histogram {
 public:
  // Counts the `keep` best tokens. Each thread ends up with kThreadBins consecutive bins.
  MIR_DEVICE Histogram(const Logits& logits, u32 best, u32 keep)
      : logits_(logits), top_level_(bf16_level(__bfloat16_as_ushort(logits.values[best]))) {
    extern __shared__ u32 bins[];
    for (u32 bin = threadIdx.x; bin < kBins; bin += kThreads) bins[bin] = 0;
    __syncthreads();
    logits.visit_interleaved([&](u32, u32 bits) { atomicAdd(bins + bin_of(bits), 1); });
    __syncthreads();

    u32 own = 0;
#pragma unroll
    for (u32 i = 0; i < kThreadBins; ++i) own += counts_[i] = bins[first_bin() + i];
    u32 room = keep - min(keep, block_scan(own).before);
#pragma unroll
    for (u32& count : counts_) count = min(count, room), room -= count;
  }

  MIR_DEVICE u32 bin_of(u32 bits) const { return min(u32(top_level_ - bf16_level(bits)), kBins - 1); }

  // The place of the worst token that was kept.
  MIR_DEVICE Place last() const {
    u64 found = 0;
#pragma unroll
    for (u32 i = 0; i < kThreadBins; ++i) {
      if (counts_[i] != 0) found = encode(i, counts_[i] - 1);
    }
    return decode(block_max(found));
  }

  // Keeps the fewest tokens whose weight reaches `top_p` of the total, and draws among those.
  MIR_DEVICE Place draw(const SamplerRow& row) {
    if (row.top_p < 1) {
      const Place cut = locate(row.temperature, row.top_p, /*must_exceed=*/false);
#pragma unroll
      for (u32 i = 0; i < kThreadBins; ++i) {
        if (first_bin() + i >= cut.bin) counts_[i] = first_bin() + i == cut.bin ? cut.rank + 1 : 0;
      }
    }
    return locate(row.temperature, row.draw, /*must_exceed=*/true);
  }

  // Calls `visit(token)` for the tokens of `bin` whose rank is in `ranks`.
  template <class Visit>
  MIR_DEVICE void visit_ranks(u32 bin, Span ranks, Visit visit) const {
    u32 own = 0;
    logits_.visit_in_runs([&](u32, u32 bits) { own += bin_of(bits) == bin; });
    u32 rank = block_scan(own).before;
    if (own == 0 || rank >= ranks.end || rank + own <= ranks.begin) return;
    logits_.visit_in_runs([&](u32 token, u32 bits) {
      if (bin_of(bits) != bin) return;
      if (rank >= ranks.begin && rank < ranks.end) visit(token);
      ++rank;
    });
  }

 private:
  MIR_DEVICE static u32 first_bin() { return threadIdx.x * kThreadBins; }
  MIR_DEVICE static u64 encode(u32 i, u32 rank) { return u64(first_bin() + i) << 32 | rank; }
  MIR_DEVICE static Place decode(u64 code) { return {u32(code >> 32), u32(code)}; }

  // The weight of one token of this thread's i-th bin.
  MIR_DEVICE float weight(u32 i, float temperature) const {
    const u32 bin = first_bin() + i;
    if (counts_[i] == 0 || bin == kBins - 1) return 0;
    return bin == 0 ? 1 : __expf((level_value(top_level_ - int(bin)) - level_value(top_level_)) / temperature);
  }

  // The first token whose running weight reaches, or exceeds, `fraction` of the total. It is found
  // as the last that starts before that point, so rounding can never pick a token of weight 0.
  MIR_DEVICE Place locate(float temperature, float fraction, bool must_exceed) const {
    float weights[kThreadBins], own = 0;
#pragma unroll
    for (u32 i = 0; i < kThreadBins; ++i) weights[i] = weight(i, temperature), own += weights[i] * float(counts_[i]);
    const Scan<float> scan = block_scan(own);
    float remaining = fraction * scan.total - scan.before;
    u64 found = 0;
#pragma unroll
    for (u32 i = 0; i < kThreadBins; ++i) {
      if (weights[i] > 0 && (must_exceed ? remaining >= 0 : remaining > 0)) {
        const float tokens = remaining / weights[i];
        found = encode(i, min(u32(must_exceed ? tokens : ceilf(tokens) - 1), counts_[i] - 1));
      }
      remaining -= weights[i] * float(counts_[i]);
    }
    return decode(block_max(found));
  }

  const Logits& logits_;
  int top_level_;
  u32 counts_[kThreadBins];
};

// Collects the kept tokens in any order. Each then counts the better ones to find its place.
MIR_DEVICE void list_candidates(const Logits& logits, const Histogram& histogram, u32* list) {
  __shared__ u32 count;
  __shared__ u64 keys[kMaxCandidates];
  if (threadIdx.x == 0) count = 0;
  const Place last = histogram.last();
  auto collect = [&](u32 token) { keys[atomicAdd(&count, 1)] = order_key(token, float(logits.values[token])); };
  logits.visit_interleaved([&](u32 token, u32 bits) {
    if (histogram.bin_of(bits) < last.bin) collect(token);
  });
  histogram.visit_ranks(last.bin, {0, last.rank + 1}, collect);
  __syncthreads();

  if (threadIdx.x >= count) return;
  u32 place = 0;
  for (u32 other = 0; other < count; ++other) place += keys[other] > keys[threadIdx.x];
  const u32 token = ~u32(keys[threadIdx.x]);
  list[2 * place] = token, list[2 * place + 1] = __float_as_uint(float(logits.values[token]));
}

extern "C" __global__ void __launch_bounds__(kThreads) sample(const __grid_constant__ SamplerParams p) {
  wait_for_previous_kernel();
  const SamplerRow row = p.rows[blockIdx.x];
  const Logits logits{p.logits + u64(blockIdx.x) * p.stride, p.vocabulary};
  const u32 best = best_token(logits);

  const u32 candidates = p.candidates == nullptr ? 0 : min(row.candidates, kMaxCandidates);
  const bool draws = row.temperature > 0 && row.top_k != 1 && row.top_p > 0 && row.candidates == 0;
  if (threadIdx.x == 0 && (best == kNoToken || !draws)) p.tokens[blockIdx.x] = best;
  if (best == kNoToken || (!draws && candidates == 0)) return;

  Histogram histogram(logits, best, draws ? (row.top_k == 0 ? p.vocabulary : row.top_k) : candidates);
  if (!draws) return list_candidates(logits, histogram, p.candidates + u64(blockIdx.x) * 2 * kMaxCandidates);
  const Place place = histogram.draw(row);
  histogram.visit_ranks(place.bin, {place.rank, place.rank + 1}, [&](u32 token) { p.tokens[blockIdx.x] = token; });
}
