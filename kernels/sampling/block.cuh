// Block-wide steps of the sampler. All run in a fixed order, so a result never depends on timing.
#pragma once

#include "device.cuh"

constexpr u32 kThreads = 1024;

// A row of logits at any alignment.
struct Logits {
  const bf16* values;
  u32 count;

  // Calls `visit(token, bits)` for share `share` of `shares` of the tokens in `span`, ascending.
  template <class Visit>
  MIR_DEVICE void visit(Span span, u32 share, u32 shares, Visit visit) const {
    auto visit_singly = [&](u32 begin, u32 end) {
      for (u32 token = begin + share; token < end; token += shares) visit(token, u32(__bfloat16_as_ushort(values[token])));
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

template <class T>
struct Scan {
  T before, total;
};

// The sum of `value` over the threads before this one, and over all.
template <class T>
MIR_DEVICE Scan<T> block_scan(T value) {
  __shared__ T warp_totals[32];
  auto scan_lanes = [](T sum) {
#pragma unroll
    for (u32 distance = 1; distance < 32; distance *= 2) {
      const T earlier = __shfl_up_sync(kAllLanes, sum, distance);
      if (lane_id() >= distance) sum += earlier;
    }
    const T before = __shfl_up_sync(kAllLanes, sum, 1);
    return Scan<T>{lane_id() == 0 ? T(0) : before, __shfl_sync(kAllLanes, sum, 31)};
  };
  const Scan<T> lanes = scan_lanes(value);
  __syncthreads();
  if (lane_id() == 0) warp_totals[threadIdx.x / 32] = lanes.total;
  __syncthreads();
  const Scan<T> warps = scan_lanes(warp_totals[lane_id()]);
  return {__shfl_sync(kAllLanes, warps.before, threadIdx.x / 32) + lanes.before, warps.total};
}

MIR_DEVICE u64 block_max(u64 value) {
  __shared__ u64 warp_maxima[32];
  auto over_lanes = [](u64 best) {
#pragma unroll
    for (u32 bit = 1; bit < 32; bit *= 2) best = max(best, __shfl_xor_sync(kAllLanes, best, bit));
    return best;
  };
  value = over_lanes(value);
  __syncthreads();
  if (lane_id() == 0) warp_maxima[threadIdx.x / 32] = value;
  __syncthreads();
  return over_lanes(warp_maxima[lane_id()]);
}
