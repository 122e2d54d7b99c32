// The RMS norm of one row, by a whole block.
#pragma once

#include "row.cuh"

// With more, a block would not fit beside those of the previous kernel.
constexpr u32 kMaxNormThreads = 512;

// Making it requests the weights. A null weight leaves rows as they are.
class RowNorm {
 public:
  MIR_DEVICE RowNorm(const Norm& norm, u32 features)
      : norm_(norm), features_(features), weights_(norm.weight, 0, features) {}

  MIR_DEVICE bool is_none() const { return norm_.weight == nullptr; }

  // The whole block finds the factor of the row whose chunks are `load(first)`. Each call in a kernel
  // needs a number of its own.
  template <u32 kCall = 0, class Load>
  MIR_DEVICE void measure(Load load) {
    if (is_none()) return;
    float squares = 0;
    for_each_chunk(features_, [&](u32 first) { squares += load(first).sum_of_squares(); });
    set_squares<kCall>(squares);
  }

  // The same from each thread's part of the sum of squares.
  template <u32 kCall = 0>
  MIR_DEVICE void set_squares(float part) {
    if (!is_none()) factor_ = inverse_rms(block_sum<kCall>(part), features_, norm_);
  }

  MIR_DEVICE Chunk apply(const Chunk& values, u32 first) const { return apply(values, weights_.load(first)); }

  // Calls `store(first, chunk)` for the normed row.
  template <u32 kCall = 0, class Store>
  MIR_DEVICE void normalize(const HeldRow& row, Store store) {
    measure<kCall>([&](u32 first) { return row.load(first); });
    for_each_chunk(features_, [&](u32 first) { store(first, apply(row.load(first), first)); });
  }

  // Likewise for row `index` of a matrix. If there is an order, element i comes from element `order[i]`.
  template <class Store>
  MIR_DEVICE void normalize(const bf16* matrix, u32 index, const u32* order, Store store) {
    const HeldRow row(matrix, index, features_);
    if (order == nullptr) return normalize(row, store);
    measure([&](u32 first) { return row.load(first); });
    for_each_chunk(features_, [&](u32 first) {
      auto gather = [&](const bf16* values) {
        return Chunk::of([&](u32 i) { return first + i < features_ ? float(values[order[first + i]]) : 0.0f; });
      };
      store(first, apply(gather(matrix + u64(index) * features_), is_none() ? Chunk{} : gather(norm_.weight)));
    });
  }

 private:
  MIR_DEVICE Chunk apply(const Chunk& values, const Chunk& weights) const {
    return is_none() ? values : Chunk::of([&](int i) { return values[i] * factor_ * (weights[i] + norm_.offset); });
  }

  const Norm& norm_;
  u32 features_;
  HeldRow weights_;
  float factor_ = 1;
};
