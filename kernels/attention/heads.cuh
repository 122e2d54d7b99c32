// What happens to a head between its projection and attention: norm, rotation, and its KV slot.
#pragma once

#include "device.cuh"

// A warp's view of heads of up to kSize elements at one position. Each lane holds pairs of
// elements: those that turn together, and after them neighbours that pass through.
template <u32 kSize>
class HeadRotor {
 public:
  MIR_DEVICE HeadRotor(const Rotation& rotation, u32 position) : pairs_(rotation.pairs) {
#pragma unroll
    for (u32 i = 0; i < kPairs; ++i) {
      const u32 pair = i * 32 + lane_id();
      turns_[i] = {1, 0};
      if (pair >= pairs_) continue;
      const float angle = reduce_angle(__fmul_rn(float(position), rotation.frequencies[pair]));
      turns_[i] = {__cosf(angle) * rotation.amplitude, __sinf(angle) * rotation.amplitude};
    }
  }

  // `target` may be `source`.
  MIR_DEVICE void apply(const bf16* source, bf16* target, u32 size, const Norm& norm) const {
    float2 values[kPairs] = {}, weights[kPairs] = {};
    float squares = 0;
    for_each_pair(size, [&](u32 i, u32 first, u32 second) {
      values[i] = {float(source[first]), float(source[second])};
      if (norm.weight != nullptr) weights[i] = {float(norm.weight[first]), float(norm.weight[second])};
    });
    if (norm.weight != nullptr) {
#pragma unroll
      for (u32 i = 0; i < kPairs; ++i) squares += values[i].x * values[i].x + values[i].y * values[i].y;
      const float factor = inverse_rms(lanes_sum(squares), size, norm);
#pragma unroll
      for (u32 i = 0; i < kPairs; ++i) {
        values[i].x *= factor * (weights[i].x + norm.offset);
        values[i].y *= factor * (weights[i].y + norm.offset);
      }
    }
    for_each_pair(size, [&](u32 i, u32 first, u32 second) {
      target[first] = bf16(values[i].x * turns_[i].x - values[i].y * turns_[i].y);
      target[second] = bf16(values[i].y * turns_[i].x + values[i].x * turns_[i].y);
    });
  }

 private:
  static constexpr u32 kPairs = kSize / 64;

  template <class Visit>
  MIR_DEVICE void for_each_pair(u32 size, Visit visit) const {
#pragma unroll
    for (u32 i = 0; i < kPairs; ++i) {
      const u32 pair = i * 32 + lane_id();
      const bool turns = pair < pairs_;
      if (2 * pair < size) visit(i, turns ? pair : 2 * pair, turns ? pair + pairs_ : 2 * pair + 1);
    }
  }

  u32 pairs_;
  float2 turns_[kPairs];
};

// The cached keys and values of one KV head of one sequence.
struct CachedHead {
  const KvPages& cache;
  const Batch& batch;
  u32 first_page, head;

  // A page outside the cache raises a fault, and page 0 is read in its place.
  MIR_DEVICE u32 slot(u32 position) const {
    const u32 page = page_of(position);
    if (page >= cache.page_count) raise_fault(batch.fault, Fault::Page, page);
    return kv_slot(page < cache.page_count ? page : 0, head, position, cache.heads, cache.page_shift);
  }

  MIR_DEVICE bool can_write(u32 position) const { return page_of(position) < cache.page_count; }
  MIR_DEVICE u32 page_of(u32 position) const { return batch.pages[first_page + (position >> cache.page_shift)]; }
  MIR_DEVICE bf16* key(u32 slot) const { return cache.keys + u64(slot) * cache.key_size; }
  MIR_DEVICE bf16* value(u32 slot) const { return cache.values + u64(slot) * cache.value_size; }

  // A warp stores the key of `row`, normed and rotated.
  template <u32 kSize>
  MIR_DEVICE void append_key(const Heads& heads, u32 row, u32 slot, const HeadRotor<kSize>& rotor) const {
    const bf16* source = heads.keys + u64(row) * heads.key_stride + head * cache.key_size;
    rotor.apply(source, key(slot), cache.key_size, heads.key_norm);
  }

  MIR_DEVICE void append_value(const Heads& heads, u32 row, u32 slot) const {
    const bf16* source = heads.values + u64(row) * heads.value_stride + head * cache.value_size;
    float factor = 1;
    if (heads.value_epsilon >= 0) {
      float squares = 0;
      for (u32 i = lane_id() * 8; i < cache.value_size; i += 32 * 8)
        squares += Chunk::load(source + i).sum_of_squares();
      factor = inverse_rms(lanes_sum(squares), cache.value_size, Norm{.epsilon = heads.value_epsilon});
    }
    for (u32 i = lane_id() * 8; i < cache.value_size; i += 32 * 8) {
      const Chunk values = Chunk::load(source + i);
      Chunk::of([&](int e) { return values[e] * factor; }).store(value(slot) + i);
    }
  }
};

MIR_DEVICE bf16* query_of(const Heads& heads, u32 row, u32 head, u32 size) {
  return heads.queries + u64(row) * heads.query_stride + head * size;
}

// The last sequence of the batch whose `start(index)` is at most `target`. Starts must not decrease.
template <class Start>
MIR_DEVICE u32 find_sequence(const Batch& batch, u32 target, Start start) {
  u32 low = 0, high = batch.count;
  while (high - low > 1) {
    const u32 middle = (low + high) / 2;
    (start(middle) <= target ? low : high) = middle;
  }
  return low;
}
