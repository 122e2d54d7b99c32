// Turns a BF16 weight into a compact one, with a warp for each block: see compact.cuh.
#include "params/weights.h"
#include "quantized.cuh"

using namespace compact;

// The 16 values that a lane has of one row of a block. Four lanes share the row.
struct RowPart {
  u32 low[4], high[4];

  // Rows past the last are zero.
  MIR_DEVICE RowPart(const Matrix& source, u32 row, u32 column) {
    const u32* pairs =
        static_cast<const u32*>(source.values) + (u64(row) * source.columns + column) / 2 + lane_id() % 4;
#pragma unroll
    for (u32 step = 0; step < 4; ++step) {
      const u32 first = row < source.rows ? pairs[step * 8] : 0, second = row < source.rows ? pairs[step * 8 + 4] : 0;
      low[step] = __byte_perm(first, second, 0x6420), high[step] = __byte_perm(first, second, 0x7531);
    }
  }

  MIR_DEVICE u32 level(u32 index) const { return high[index / 4] >> index % 4 * 8 & 0x7f; }

  // The window that misses fewest, of those that end at the row's few highest levels. So an outlier
  // costs one miss, and not all its neighbours.
  MIR_DEVICE u32 best_base() const {
    u32 best = 0, fewest = ~0u, ceiling = 128;
#pragma unroll 1
    for (u32 turn = 0; turn < kMaxMisses && __any_sync(kAllLanes, fewest != 0); ++turn) {
      u32 top = 0, misses = 0;
#pragma unroll
      for (u32 i = 0; i < 16; ++i) top = max(top, level(i) < ceiling ? level(i) : 0);
      ceiling = lanes_max<1, 2>(top);
      const u32 base = max(ceiling, kWindow - 1) - (kWindow - 1);
#pragma unroll
      for (u32 i = 0; i < 16; ++i) misses += level(i) - base >= kWindow;
      misses = lanes_sum<1, 2>(misses);
      if (misses < fewest) best = base, fewest = misses;
    }
    return best;
  }

  MIR_DEVICE u32 numbers(u32 step, u32 base) const {
    return (__vsub4(high[step], base * 0x01010101) & 0x07070707) | (high[step] & 0x80808080);
  }
};

// The weight's records must be zero beforehand.
extern "C" __global__ void __launch_bounds__(256) compact_blocks(const __grid_constant__ CompactParams p) {
  __shared__ u32 miss_counts[8];
  const u32 number = blockIdx.x * 8 + warp_id(), row_blocks = p.source.columns / kBlockColumns;
  const u32 tile = number / row_blocks, column = number % row_blocks * kBlockColumns, row = tile * 16 + lane_id() / 4;
  if (tile * 16 >= p.target.rows) return;
  u32& miss_count = miss_counts[warp_id()];
  if (lane_id() == 0) miss_count = 0;
  __syncwarp();

  auto* words = reinterpret_cast<u32*>(const_cast<uint8_t*>(find_block(p.target, tile, column)));
  auto* record = reinterpret_cast<BlockRecord*>(const_cast<uint8_t*>(find_record(p.target, tile, column)));
  const RowPart rows[2] = {{p.source, row, column}, {p.source, row + 8, column}};
  const u32 bases[2] = {rows[0].best_base(), rows[1].best_base()};
  if (lane_id() % 4 == 0) record->bases[record_place(row)] = bases[0], record->bases[record_place(row + 8)] = bases[1];

#pragma unroll
  for (u32 word = 0; word < 8; ++word) {
    const u32 step = word / 2, half = word % 2;
    const u32 merged = merge_numbers(rows[0].numbers(step, bases[0]), rows[1].numbers(step, bases[1]));
    words[code_word(Compact::kBits, lane_id(), word)] = rows[half].low[step];
    if (half == 0) words[code_word(Compact::kBits, lane_id(), 8 + step)] = merged;
#pragma unroll 1
    for (u32 flips = high_bytes(merged, half, bases[half]) ^ rows[half].high[step], byte = 0; flips != 0;
         flips >>= 8, ++byte) {
      if (flips % 256 == 0) continue;
      const u32 place = atomicAdd(&miss_count, 1);
      if (place < kMaxMisses) record->misses[place] = Miss::of(word, byte, flips % 256).bits;
      if (place == kMaxMisses) *p.overflows = 1;
    }
  }
}
