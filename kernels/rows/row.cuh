// A block's access to one row of a matrix.
#pragma once

#include "device.cuh"

constexpr u32 kThreads = 256;

// A row that is read and written 8 elements at a time, whatever its length and alignment.
template <class Element>
struct Row {
  Element* values;
  u32 count;

  MIR_DEVICE bool has_whole_chunks() const { return count % 8 == 0 && are_aligned(values); }

  MIR_DEVICE Chunk load(u32 first) const {
    if (has_whole_chunks()) return Chunk::load(values + first);
    return Chunk::of([&](u32 i) { return first + i < count ? float(values[first + i]) : 0.0f; });
  }

  MIR_DEVICE void store(u32 first, const Chunk& chunk) const {
    if (has_whole_chunks()) return chunk.store(values + first);
#pragma unroll
    for (u32 i = 0; i < 8; ++i) {
      if (first + i < count) values[first + i] = __ushort_as_bfloat16(chunk.bits(i));
    }
  }
};

template <class Element>
MIR_DEVICE Row<Element> row_of(Element* matrix, u32 row, u32 columns) {
  return {matrix + u64(row) * columns, columns};
}

template <class Visit>
MIR_DEVICE void for_each_chunk(u32 count, Visit visit) {
#pragma unroll 2
  for (u32 first = threadIdx.x * 8; first < count; first += kThreads * 8) visit(first);
}
