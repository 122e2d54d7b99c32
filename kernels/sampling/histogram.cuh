// Orders a row's tokens by logit, descending, and then by id, with one block.
//
// BF16 has so few values that counting the tokens at each one replaces a sort: top-k, top-p and the
// draw are all read off the counts. Counts are integers, so no sum depends on timing or alignment.
#pragma once

#include "logits.cuh"

// The bins reach down 96 powers of two from the best logit. The last takes all that lies below.
constexpr u32 kThreadBins = 12, kBins = kThreadBins * kThreads, kMaxCandidates = 256;

// The token of that rank, by id, among those in a bin.
struct Place {
  u32 bin, rank;
};

// The weight of one token in each of a thread's bins. The best token weighs 1.
struct Weights {
  float of_token[kThreadBins];
};

class Histogram {
 public:
  // Counts all tokens. Each thread ends up with kThreadBins consecutive bins.
  MIR_DEVICE Histogram(const Logits& logits, u32 best)
      : logits_(logits), top_level_(bf16_level(__bfloat16_as_ushort(logits.values[best]))) {
    extern __shared__ u32 bins[];
    for (u32 bin = threadIdx.x; bin < kBins; bin += kThreads) bins[bin] = 0;
    __syncthreads();
    logits.visit_interleaved([&](u32, u32 bits) { atomicAdd(bins + bin_of(bits), 1); });
    __syncthreads();
#pragma unroll
    for (u32 i = 0; i < kThreadBins; ++i) counts_[i] = bins[first_bin() + i];
  }

  MIR_DEVICE void keep_best(u32 tokens) {
    u32 own = 0;
#pragma unroll
    for (const u32 count : counts_) own += count;
    u32 room = tokens - min(tokens, block_scan(own).before);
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

  MIR_DEVICE Weights weigh(float temperature) const {
    Weights weights;
#pragma unroll
    for (u32 i = 0; i < kThreadBins; ++i) weights.of_token[i] = weight(i, temperature);
    return weights;
  }

  // The weight of the bins before this thread's, and of all.
  MIR_DEVICE Scan<float> sum(const Weights& weights) const {
    float own = 0;
#pragma unroll
    for (u32 i = 0; i < kThreadBins; ++i) own += weights.of_token[i] * float(counts_[i]);
    return block_scan(own);
  }

  // Drops the tokens that weigh less than `min_p`, keeps the fewest whose weight reaches `top_p` of
  // what is left, and draws among those.
  MIR_DEVICE Place draw(const SamplerRow& row) {
    const Weights weights = weigh(row.temperature);
#pragma unroll
    for (u32 i = 0; i < kThreadBins; ++i) {
      if (weights.of_token[i] < row.min_p) counts_[i] = 0;
    }
    if (row.top_p < 1) {
      const Place cut = locate(weights, row.top_p, /*must_exceed=*/false);
#pragma unroll
      for (u32 i = 0; i < kThreadBins; ++i) {
        if (first_bin() + i >= cut.bin) counts_[i] = first_bin() + i == cut.bin ? cut.rank + 1 : 0;
      }
    }
    return locate(weights, row.draw, /*must_exceed=*/true);
  }

  // Each round, the warps count the bin's tokens in 32 parts of a span, which keeps a warp's loads
  // contiguous. The last part that starts at or before the place is the next round's span.
  MIR_DEVICE u32 token_at(Place place) const {
    Span span = {0, logits_.count};
    while (span.end - span.begin > 1) {
      const u32 share = ceil_div(span.end - span.begin, kThreads / 32);
      const u32 begin = min(span.end, span.begin + warp_id() * share);
      u32 own = 0;
      logits_.visit({begin, min(span.end, begin + share)}, lane_id(), 32,
                    [&](u32, u32 bits) { own += bin_of(bits) == place.bin; });
      const u32 before = block_scan(own).before, in_part = __reduce_add_sync(kAllLanes, own);
      // Warp 0 always qualifies, so the span shrinks whatever the counts are.
      const bool qualifies = lane_id() == 0 && (threadIdx.x == 0 || (in_part > 0 && before <= place.rank));
      const u64 holder = block_max(qualifies ? u64(begin) << 32 | before : 0);
      span = {u32(holder >> 32), min(span.end, u32(holder >> 32) + share)};
      place.rank -= u32(holder);
    }
    return span.begin;
  }

 private:
  MIR_DEVICE static u32 first_bin() { return threadIdx.x * kThreadBins; }
  MIR_DEVICE static u64 encode(u32 i, u32 rank) { return u64(first_bin() + i) << 32 | rank; }
  MIR_DEVICE static Place decode(u64 code) { return {u32(code >> 32), u32(code)}; }

  MIR_DEVICE float weight(u32 i, float temperature) const {
    const u32 bin = first_bin() + i;
    if (counts_[i] == 0 || bin == kBins - 1) return 0;
    return bin == 0 ? 1 : __expf((level_value(top_level_ - int(bin)) - level_value(top_level_)) / temperature);
  }

  // The first token whose running weight reaches, or exceeds, `fraction` of the total. It is found
  // as the last that starts before that point, so rounding can never pick a token of weight 0.
  MIR_DEVICE Place locate(const Weights& weights, float fraction, bool must_exceed) const {
    const Scan<float> scan = sum(weights);
    float remaining = fraction * scan.total - scan.before;
    u64 found = 0;
#pragma unroll
    for (u32 i = 0; i < kThreadBins; ++i) {
      const float each = weights.of_token[i];
      if (each > 0 && counts_[i] != 0 && (must_exceed ? remaining >= 0 : remaining > 0)) {
        const float tokens = remaining / each;
        found = encode(i, min(u32(must_exceed ? tokens : ceilf(tokens) - 1), counts_[i] - 1));
      }
      remaining -= each * float(counts_[i]);
    }
    return decode(block_max(found));
  }

  const Logits& logits_;
  int top_level_;
  u32 counts_[kThreadBins];
};

// Lists the best `wanted` tokens of row `row`, each with `value(token)`. They are collected in any
// order, and each then counts the better ones to find its place.
template <class Value>
MIR_DEVICE void list_best(const Logits& logits, Histogram& histogram, u32 wanted, u32* lists, u32 row, Value value) {
  __shared__ u32 count;
  __shared__ u64 keys[kMaxCandidates];
  if (threadIdx.x == 0) count = 0;
  histogram.keep_best(min(wanted, kMaxCandidates));
  const Place last = histogram.last();
  const u32 last_token = histogram.token_at(last);
  logits.visit_interleaved([&](u32 token, u32 bits) {
    if (histogram.bin_of(bits) >= last.bin + (token <= last_token)) return;
    keys[atomicAdd(&count, 1)] = order_key(token, low_bf16(bits));
  });
  __syncthreads();

  if (threadIdx.x >= count) return;
  u32 place = 0;
  for (u32 other = 0; other < count; ++other) place += keys[other] > keys[threadIdx.x];
  const u32 token = token_of(keys[threadIdx.x]);
  u32* entry = lists + 2 * (u64(row) * kMaxCandidates + place);
  entry[0] = token, entry[1] = __float_as_uint(value(token));
}
