// Takes the heads of one row from their projections through norm and rotation.
#pragma once

#include "rotor.cuh"

MIR_DEVICE bf16* query_of(const Heads& heads, u32 row, u32 head, u32 size) {
  return heads.queries + u64(row) * heads.query_stride + head * size;
}

MIR_DEVICE u32 first_visible(const AttentionParams& p, u32 position) {
  return max(window_begin(position, p.window), min(p.skipped, position));
}

// One head of a row. Past the last head, its size is 0.
struct HeadTask {
  bool is_query, is_value;
  // Its number among the queries, the keys or the values that are taken.
  u32 index;
  const bf16* source;
  Treatment treatment;
};

// Some of a row's query heads, and some of its KV heads.
template <u32 kSize>
struct RowHeads {
  using Lanes = HeadLanes<kSize>;

  const Heads& heads;
  const KvPages& cache;
  u32 row, position;
  Span query_heads, kv_heads;
  // The first head that the lane takes.
  u32 first_number = threadIdx.x / Lanes::kCount;

  // Making it starts the loads of all constants that the first heads need.
  u32 queries = query_heads.end - query_heads.begin, keys = kv_heads.end - kv_heads.begin;
  Lanes lanes{heads.rotation};
  Frequencies<kSize> frequencies{heads.rotation};
  Positions positions = Positions::of_row<kSize>(heads.rotation, row, position);
  HeadTask first_task = describe(first_number);

  // The block waits for the previous kernel, and calls `deliver(task, pairs)` for each head. Keys
  // and values go to the cache, unless `first_slot`, that of the first KV head, is kNoSlot.
  template <class Deliver>
  MIR_DEVICE void transform(u32 first_slot, bool as_fp8, Deliver deliver) const {
    const HeadRotor<kSize> rotor(frequencies, positions);
    wait_for_previous_kernel();
    HeadTask task = first_task;
#pragma unroll 1
    for (u32 done = blockDim.x / Lanes::kCount;; done += blockDim.x / Lanes::kCount) {
      perform(task, rotor, first_slot, as_fp8, deliver);
      if (done >= queries + 2 * keys) return;
      task = describe(done + threadIdx.x / Lanes::kCount);
    }
  }

  // The same for the first head alone, in a warp whose other lanes may have other rows.
  template <class Deliver>
  MIR_DEVICE void transform_first(u32 first_slot, bool as_fp8, Deliver deliver) const {
    const HeadRotor<kSize> rotor(frequencies, positions);
    wait_for_previous_kernel();
    perform(first_task, rotor, first_slot, as_fp8, deliver);
  }

  template <class Deliver>
  MIR_DEVICE void perform(const HeadTask& task, const HeadRotor<kSize>& rotor, u32 first_slot, bool as_fp8,
                          Deliver deliver) const {
    const u32 size = task.treatment.size;
    Pairs pairs = rotor.apply(lanes.load(task.source, size), task.treatment);
    if (heads.growth != 0 && task.is_query) pairs = grown(pairs);
    if (as_fp8) pairs = encode(task, pairs);
    if (size != 0) deliver(task, pairs);
    if (size != 0 && !task.is_query && first_slot != kNoSlot) {
      const Vectors vectors = task.is_value ? Vectors::values(cache) : Vectors::keys(cache);
      lanes.store(pairs, vectors.at(first_slot + (task.index << cache.page_shift)), size, as_fp8);
    }
  }

  MIR_DEVICE Pairs grown(const Pairs& pairs) const {
    const float factor = fmaf(heads.growth, __logf(1 + position / heads.growth_period), 1);
    auto scale = [&](const Chunk& half) { return Chunk::of([&](u32 i) { return half[i] * factor; }); };
    return {scale(pairs.halves[0]), scale(pairs.halves[1])};
  }

  // Brings a head to the form in which an FP8 cache holds it, or in which it meets that cache's keys.
  MIR_DEVICE Pairs encode(const HeadTask& task, Pairs pairs) const {
    if (heads.spreads) {
      const Pairs mixed = spread(lanes, pairs);
      if (!task.is_value) pairs = mixed;
    }
    if (task.is_query) return pairs;
    const float factor = task.is_value ? heads.value_factor : heads.key_factor;
    float largest = 0;
    auto scale = [&](const Chunk& half) {
      return Chunk::of([&](u32 i) { return largest = fmaxf(largest, fabsf(half[i] * factor)), half[i] * factor; });
    };
    pairs = {scale(pairs.halves[0]), scale(pairs.halves[1])};
    if (largest > kLargestFp8 && heads.overflow != nullptr) raise_fault(heads.overflow, Fault::Overflow, position);
    return pairs;
  }

  // Queries come first, then keys, then values.
  MIR_DEVICE HeadTask describe(u32 number) const {
    const bool is_query = number < queries, is_value = number >= queries + keys;
    auto by_role = [&](auto query, auto key, auto value) { return is_query ? query : is_value ? value : key; };
    const u32 index = number - by_role(0, queries, queries + keys);
    const u32 head = (is_query ? query_heads.begin : kv_heads.begin) + index;
    const u32 size = number >= queries + 2 * keys ? 0 : is_value ? cache.value_size : cache.key_size;
    const bf16* rows = by_role(heads.queries, heads.keys, heads.values);
    const u32 stride = by_role(heads.query_stride, heads.key_stride, heads.value_stride);
    Treatment treatment = treatment_of(lanes, by_role(heads.query_norm, heads.key_norm, Norm{nullptr, 1}), size);
    if (is_value) treatment.epsilon = heads.value_epsilon, treatment.turns = false;
    return {is_query, is_value, index, rows + u64(row) * stride + head * size, treatment};
  }
};
