// How the blocks of decode attention divide the contexts, and how their results are merged.
//
// A team is some queries of a sequence that share a KV head. Each team has a block for each sequence, which
// takes its first split, and then `budget - 1` blocks for further splits. Those left over end at once.
#pragma once

#include "params/attention.h"
#include "sequences.cuh"
#include "softmax.cuh"

class Split {
 public:
  Sequence sequence;
  // A block with nothing to do has a count of 0.
  u32 number = 0, count = 0;
  // The further splits of all earlier sequences.
  u32 earlier = 0;

  // A whole warp finds the work of a team's `block`.
  MIR_DEVICE Split(const Batch& batch, const Splitting& splitting, u32 window, u32 block)
      : batch_(batch), window_(window) {
    if (block < batch.count) {
      sequence = batch.sequences[block];
      count = keys(sequence) > 0;
      if (keys(sequence) <= splitting.max_whole) return;
    }
    const u32 total = sum_over_sequences(batch, batch.count, [&](const Sequence& s) { return keys(s); });
    // Idle blocks end soon, since they share their multiprocessors with the previous kernel.
    if (total <= splitting.max_whole) return;
    const u32 share = max(ceil_div(total, splitting.budget), splitting.min_share);
    auto further = [&](const Sequence& s) {
      return split_count(keys(s), share, splitting.max_whole, splitting.max_count) - 1;
    };
    if (block < batch.count) {
      earlier = sum_over_sequences(batch, block, further);
    } else {
      const Owner owner = find_owner(batch, block - batch.count, further);
      if (owner.index == batch.count) return;
      sequence = batch.sequences[owner.index];
      earlier = owner.first, number = block - batch.count - owner.first + 1;
    }
    count = further(sequence) + 1;
  }

  // Its keys: an even share of the tiles.
  MIR_DEVICE Span span(u32 tile_keys) const {
    const u32 first = sequence.length - keys(sequence), tiles = ceil_div(keys(sequence), tile_keys);
    auto start = [&](u32 split) { return min(first + tiles * split / count * tile_keys, sequence.length); };
    return {start(number), start(number + 1)};
  }

 private:
  // The keys that a sequence's rows see. One with more rows than the batch's width is left out.
  MIR_DEVICE u32 keys(const Sequence& s) const {
    const bool is_taken = s.rows - 1 < batch_.width && has_buffers(batch_, s);
    return is_taken ? s.length - window_begin(s.length - s.rows, window_) : 0;
  }

  const Batch& batch_;
  u32 window_;
};

// Four output elements over some of the keys. Weights are relative to the largest score.
struct Partial {
  float max = kNoScore, weight = 0;
  float4 values = {};

  MIR_DEVICE void add(const Partial& part) {
    const float factor = fast_exp2(part.max - max);
    weight += factor * part.weight;
    values.x += factor * part.values.x, values.y += factor * part.values.y;
    values.z += factor * part.values.z, values.w += factor * part.values.w;
  }

  // Merges `load(i)` in the order of i. kBatch loads are in flight together.
  template <u32 kBatch, class Load>
  MIR_DEVICE static Partial merge(u32 count, Load load) {
    Partial total;
#pragma unroll 1
    for (u32 first = 0; first < count; first += kBatch) {
      Partial parts[kBatch], merged{total.max};
#pragma unroll
      for (u32 i = 0; i < kBatch; ++i) {
        if (first + i < count) parts[i] = load(first + i);
      }
#pragma unroll
      for (const Partial& part : parts) merged.max = fmaxf(merged.max, part.max);
      merged.add(total);
#pragma unroll
      for (const Partial& part : parts) merged.add(part);
      total = merged;
    }
    return total;
  }

  MIR_DEVICE void finish(bf16* target, float scale) const {
    const float factor = __fdividef(scale, weight);
    *reinterpret_cast<uint2*>(target) = {pack_bf16(values.x * factor, values.y * factor),
                                         pack_bf16(values.z * factor, values.w * factor)};
  }
};
