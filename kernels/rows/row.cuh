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

// A row of which each thread keeps its first chunk, the only one at usual widths. A short kernel's
// time is that of its trips to the L2 cache, and rows that are made together take one.
class HeldRow {
 public:
  // A null matrix reads as zeros. A row that is not yet written is not read now.
  MIR_DEVICE HeldRow(const bf16* matrix, u32 row, u32 columns, bool is_written = true)
      : row_(row_of(matrix, row, matrix == nullptr ? 0 : columns)),
        own_(is_written ? fetch(threadIdx.x * 8) : Chunk{}) {}

  MIR_DEVICE Chunk load(u32 first) const { return first == threadIdx.x * 8 ? own_ : fetch(first); }

  // Notes a chunk that this thread has stored.
  MIR_DEVICE void update(u32 first, const Chunk& chunk) {
    if (first == threadIdx.x * 8) own_ = chunk;
  }

 private:
  MIR_DEVICE Chunk fetch(u32 first) const { return first < row_.count ? row_.load(first) : Chunk{}; }

  Row<const bf16> row_;
  Chunk own_;
};

// The first turn is apart from the loop, so that it has no code to read what a HeldRow holds.
template <class Visit>
MIR_DEVICE void for_each_chunk(u32 count, Visit visit) {
  if (threadIdx.x * 8 < count) visit(threadIdx.x * 8);
#pragma unroll 1
  for (u32 first = (threadIdx.x + blockDim.x) * 8; first < count; first += blockDim.x * 8) visit(first);
}
