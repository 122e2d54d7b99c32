// The rows that a block of the chunked rule takes: all of a sequence's, or in a relay one chunk.
//
// Most of a chunk's work needs no state, so the blocks of a relay overlap. Each warp then waits for the
// same warp of the chunk before. That one's block has a lower number, and so has started.
#pragma once

#include "head.cuh"
#include "mma.cuh"

class Leg {
 public:
  // A block with nothing to do gets a sequence without rows.
  Sequence sequence = {};
  u32 begin = 0, end = 0;

  // A whole warp must make it.
  MIR_DEVICE explicit Leg(const DeltaParams& p) : p_(p) {
    const bool is_relay = p.relayed != nullptr;
    auto legs = [&](const Sequence& s) { return min(ceil_div(share_of(p, s).rows, DELTA_CHUNK), is_relay ? ~0u : 1); };
    const u32 number = blockIdx.x / p.value_heads;
    const Owner owner = find_owner(p.batch, number, legs);
    if (owner.index == p.batch.count) return;
    const Sequence own = share_of(p, p.batch.sequences[owner.index]);
    const u32 relay = sum_over_sequences(p.batch, owner.index, [&](const Sequence& s) { return legs(s) > 1; });
    if (legs(p.batch.sequences[owner.index]) > 1 && relay >= DELTA_RELAYS) {
      raise_fault(p.batch.fault, Fault::Replay, p.batch.rows);
      return;
    }
    sequence = own, begin = (number - owner.first) * DELTA_CHUNK;
    end = is_relay ? min(begin + DELTA_CHUNK, own.rows) : own.rows;
    place_ = (relay * p.value_heads + blockIdx.x % p.value_heads) * DELTA_RELAY_COUNTERS + warp_id();
  }

  MIR_DEVICE bool is_first() const { return begin == 0; }
  MIR_DEVICE bool is_last() const { return end == sequence.rows; }

  // Both take `part(i)`, the lane's sums number i.
  template <class Part>
  MIR_DEVICE void receive(Part part) const {
    for (u32 done = 0; done != begin / DELTA_CHUNK;) {
      asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(done) : "l"(p_.relay_counters + place_) : "memory");
    }
#pragma unroll
    for (u32 i = 0; i < kParts; ++i) {
      const float4 sums = __ldcg(sums_at(i));
      part(i)[0] = sums.x, part(i)[1] = sums.y, part(i)[2] = sums.z, part(i)[3] = sums.w;
    }
  }

  template <class Part>
  MIR_DEVICE void hand_on(Part part) const {
    if (is_first() && is_last()) return;
    if (!is_last()) {
#pragma unroll
      for (u32 i = 0; i < kParts; ++i) __stcg(sums_at(i), float4{part(i)[0], part(i)[1], part(i)[2], part(i)[3]});
    }
    __syncwarp();
    const u32 done = is_last() ? 0 : end / DELTA_CHUNK;
    if (lane_id() == 0) asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(p_.relay_counters + place_), "r"(done) : "memory");
  }

 private:
  static constexpr u32 kParts = DELTA_RELAY_FLOATS / kThreads / 4;
  static_assert(DELTA_RELAY_COUNTERS == kThreads / 32 && DELTA_RELAY_FLOATS == kHeadSize * kHeadSize);

  MIR_DEVICE float4* sums_at(u32 i) const { return reinterpret_cast<float4*>(p_.relayed) + (place_ * kParts + i) * 32 + lane_id(); }

  const DeltaParams& p_;
  u32 place_ = 0;
};
