// BF16 weights in 12 bits, with no loss.
//
// A weight keeps its low byte whole. Of its high byte it keeps the sign, and the other seven bits as
// a number from 0 to 7 above a base, which its row has in each block: a window of 16 exponents. About
// one weight in 12,000 misses that window. It takes the number that ends in its own three bits, and
// its block's record says which of the other four to flip.
#pragma once

#include "device.cuh"

namespace compact {

constexpr u32 kWindow = 8, kMaxMisses = 8;

struct BlockRecord {
  // In the order of `record_place`.
  uint8_t bases[16];
  // The first zero ends them.
  uint16_t misses[kMaxMisses];
};

// A weight outside its window, by its lane and the word and byte that `quad_word` and `quad_byte` give it.
struct Miss {
  u32 bits;

  MIR_DEVICE static Miss of(u32 word, u32 byte, u32 flips) {
    return {lane_id() << 9 | word << 6 | byte << 4 | flips >> 3};
  }

  MIR_DEVICE bool is_in(u32 word) const { return bits >> 6 == lane_id() * 8 + word; }
  MIR_DEVICE u32 flips() const { return bits % 16 << (bits / 16 % 4 * 8 + 3); }
};

constexpr u32 kSignAndNumber = 0x87878787;

// One word has the signs and numbers of two. Those of the lower row fill the gaps of the upper row's.
MIR_DEVICE u32 merge_numbers(u32 upper, u32 lower) { return upper | __funnelshift_l(lower, lower, 4); }

// Four high bytes of the upper (0) or lower (1) row, before any flips.
MIR_DEVICE u32 high_bytes(u32 merged, u32 half, u32 base) {
  return (__funnelshift_r(merged, merged, half * 4) & kSignAndNumber) + base * 0x01010101;
}

}  // namespace compact
