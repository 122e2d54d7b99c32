// The RMS norm of one row, by a whole block.
#pragma once

#include "row.cuh"

// Element i of the row is element `order[i]` of `row`, if there is an order.
MIR_DEVICE Chunk load_in_order(const Row<const bf16>& row, const u32* order, u32 first) {
  if (order == nullptr) return row.load(first);
  return Chunk::of([&](u32 i) { return first + i < row.count ? float(row.values[order[first + i]]) : 0.0f; });
}

// Calls `store(first, element)` for each chunk of the row, normed and put in order. Either step may
// be absent.
template <class Store>
MIR_DEVICE void normalize(const Row<const bf16>& input, const Norm& norm, const u32* order, Store store) {
  if (norm.weight == nullptr) {
    return for_each_chunk(input.count, [&](u32 first) {
      store(first, [values = load_in_order(input, order, first)](int i) { return values[i]; });
    });
  }
  float squares = 0;
  for_each_chunk(input.count, [&](u32 first) { squares += input.load(first).sum_of_squares(); });
  const float factor = inverse_rms(block_sum(squares), input.count, norm);
  for_each_chunk(input.count, [&](u32 first) {
    const Chunk values = load_in_order(input, order, first);
    const Chunk weights = load_in_order(row_of(norm.weight, 0, input.count), order, first);
    store(first, [&](int i) { return values[i] * factor * (weights[i] + norm.offset); });
  });
}
