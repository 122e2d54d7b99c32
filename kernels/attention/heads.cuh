// Takes the heads of one row from their projections through norm and rotation.
#pragma once

#include "rotor.cuh"

MIR_DEVICE bf16* query_of(const Heads& heads, u32 row, u32 head, u32 size) {
  return heads.queries + u64(row) * heads.query_stride + head * size;
}

// One head of a row. Past the last head, its size is 0.
struct HeadTask {
  bool is_query, is_value;
  // Its number among the queries, the keys or the values.
  u32 index;
  const bf16* source;
  // A key's or value's place in the cache, or null.
  uint8_t* cached;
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
  // That of the first KV head, or kNoSlot to leave the cache alone.
  u32 first_slot;

  u32 queries = query_heads.end - query_heads.begin, keys = kv_heads.end - kv_heads.begin;
  Lanes lanes{heads.rotation};

  // The block stores keys and values in the cache, and calls `deliver(task, pairs)` for each head.
  // It waits for the previous kernel only when nothing but the first heads themselves is missing.
  template <class Deliver>
  MIR_DEVICE void transform(bool as_fp8, Deliver deliver) const {
    const u32 stride = blockDim.x / Lanes::kCount, own = threadIdx.x / Lanes::kCount;
    const HeadRotor<kSize> rotor(heads.rotation, position);
#pragma unroll 1
    for (u32 first = 0; first < queries + 2 * keys; first += stride) {
      const HeadTask task = describe(first + own);
      wait_for_previous_kernel();
      const Pairs pairs = rotor.apply(lanes.load(task.source, task.treatment.size), task.treatment);
      if (task.treatment.size != 0) deliver(task, pairs);
      if (task.cached != nullptr) lanes.store(pairs, task.cached, task.treatment.size, as_fp8);
    }
  }

  // Queries come first, then keys, then values.
  MIR_DEVICE HeadTask describe(u32 number) const {
    const bool is_query = number < queries, is_value = number >= queries + keys, exists = number < queries + 2 * keys;
    auto by_role = [&](auto query, auto key, auto value) { return is_query ? query : is_value ? value : key; };
    const u32 kv_number = number - queries - (is_value ? keys : 0);
    const u32 index = is_query ? query_heads.begin + number : kv_heads.begin + kv_number;
    const u32 size = !exists ? 0 : is_value ? cache.value_size : cache.key_size;
    const bf16* rows = by_role(heads.queries, heads.keys, heads.values);
    const u32 stride = by_role(heads.query_stride, heads.key_stride, heads.value_stride);
    const Vectors vectors = is_value ? Vectors::values(cache) : Vectors::keys(cache);
    const bool is_cached = exists && !is_query && first_slot != kNoSlot;
    const Norm norm = by_role(heads.query_norm, heads.key_norm, Norm{nullptr, 1, heads.value_epsilon});
    return {is_query,
            is_value,
            index,
            rows + u64(row) * stride + index * size,
            is_cached ? vectors.at(first_slot + (kv_number << cache.page_shift)) : nullptr,
            {.weights = lanes.load(norm.weight, norm.weight != nullptr ? size : 0),
             .offset = norm.offset,
             .epsilon = is_value || norm.weight != nullptr ? norm.epsilon : -1,
             .size = size,
             .turns = !is_value}};
  }
};
