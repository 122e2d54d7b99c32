// What a sequence keeps of one value head in a gated delta layer. No two blocks share any of it.
//
// It is an F32 matrix [value_size, key_size], the last three rows of the head's query, key and value, and a
// journal. A token changes the matrix by an outer product, so a decode step only notes its two vectors there,
// and every fourth writes the matrix. That spares a third of the bytes, and gives the same bits.
#pragma once

#include "async_copy.cuh"
#include "hopper.cuh"
#include "params/delta.h"

constexpr u32 kHeadSize = 128;
constexpr u32 kThreads = 256;
constexpr int kHistory = 3;

// The tokens that the matrix has yet to take, and what each leaves of it.
struct alignas(16) Journal {
  u32 count;
  float kept[DELTA_JOURNAL];

  MIR_DEVICE u32 entries() const { return min(count, DELTA_JOURNAL); }
};

// One element's way through a token.
MIR_DEVICE float updated(float element, float kept, float key, float update) {
  return fmaf(update, key, __fmul_rn(kept, element));
}

// Finds the parts of a state in any `Memory`. Places past the head's sizes are moved inside, and what is loaded
// from there reaches no output.
template <class Memory>
struct State {
  const DeltaParams& p;
  Memory memory;

  template <class Vector>
  MIR_DEVICE Vector load(u32 value, u32 key) const {
    return *matrix<Vector>(value, key);
  }

  template <class Vector>
  MIR_DEVICE void store(u32 value, u32 key, const Vector& elements) const {
    Vector* target = matrix<Vector>(value, key);
    if (has_element(value, key)) *target = elements;
  }

  // Four elements of an earlier row, in which the query, key and value follow each other.
  MIR_DEVICE uint2* history(u32 slot, u32 element) const {
    return at<uint2>(matrix_bytes() + 2 * (slot * history_width() + element));
  }

  MIR_DEVICE Journal* journal() const { return at<Journal>(journal_offset()); }

  // Some elements of a noted token's key, and of its update.
  template <class Vector>
  MIR_DEVICE Vector* noted_key(u32 entry, u32 key) const {
    return at<Vector>(entry_offset(entry) + 4 * (key < p.key_size ? key : 0));
  }

  template <class Vector>
  MIR_DEVICE Vector* noted_update(u32 entry, u32 value) const {
    return at<Vector>(entry_offset(entry) + 4 * (p.key_size + (value < p.value_size ? value : 0)));
  }

  template <class Vector>
  MIR_DEVICE Vector* at(u32 offset) const {
    static_assert(sizeof(Vector) <= 16, "a segment of pages may end after any 16 bytes");
    return reinterpret_cast<Vector*>(memory.at(offset));
  }

  MIR_DEVICE bool has_element(u32 value, u32 key) const { return value < p.value_size && key < p.key_size; }

 private:
  MIR_DEVICE u32 matrix_bytes() const { return 4 * p.value_size * p.key_size; }
  MIR_DEVICE u32 history_width() const { return 2 * p.key_size + p.value_size; }
  MIR_DEVICE u32 journal_offset() const { return matrix_bytes() + 2 * kHistory * history_width(); }
  MIR_DEVICE u32 entry_offset(u32 entry) const {
    return journal_offset() + sizeof(Journal) + entry * 4 * (p.key_size + p.value_size);
  }

  template <class Vector>
  MIR_DEVICE Vector* matrix(u32 value, u32 key) const {
    return at<Vector>(has_element(value, key) ? 4 * (value * p.key_size + key) : 0);
  }
};

// A head's part of its sequence's pages.
struct InPages {
  const DeltaParams& p;
  const u32* pages;
  u32 first_byte;

  MIR_DEVICE uint8_t* at(u32 offset) const {
    const u32 byte = first_byte + offset, segment = byte >> p.states.shift;
    uint8_t* half = segment % 2 ? p.states.odd : p.states.even;
    return half + u64(__ldg(pages + segment / 2)) * p.states.page_bytes + byte % (1u << p.states.shift);
  }

  // The whole block goes through them, and each thread returns the highest that it saw.
  MIR_DEVICE u32 highest() const {
    const u32 first = first_byte >> p.states.shift, last = (first_byte + p.head_bytes - 1) >> p.states.shift;
    u32 highest = 0;
    for (u32 segment = first + threadIdx.x; segment <= last; segment += kThreads) {
      highest = max(highest, __ldg(pages + segment / 2));
    }
    return highest;
  }
};

// A block's copy of that.
struct InSharedMemory {
  MIR_DEVICE static uint8_t* at(u32 offset) {
    extern __shared__ __align__(128) uint8_t copy[];
    return copy + offset;
  }

#if __CUDA_ARCH__ >= 900
  // The whole block calls each in turn, with a barrier after `prepare`, and another after `wait`. Bulk copies do not
  // hold up the small loads of the multiprocessor's other blocks, as others would.
  MIR_DEVICE static void prepare() {
    if (threadIdx.x == 0) has_arrived().init(1), fence_async_proxy();
  }

  MIR_DEVICE static void fetch(const InPages& source) {
    if (threadIdx.x == 0) has_arrived().arrive_expecting(source.p.head_bytes);
    const u32 shift = source.p.states.shift, first = source.first_byte, end = first + source.p.head_bytes;
    for (u32 segment = (first >> shift) + threadIdx.x; segment <= (end - 1) >> shift; segment += kThreads) {
      const u32 offset = max(segment << shift, first) - first, bytes = min((segment + 1) << shift, end) - first - offset;
      load_bytes(shared_address(at(offset)), source.at(offset), bytes, has_arrived());
    }
  }

  MIR_DEVICE static void wait() { has_arrived().wait(0); }

  MIR_DEVICE static Barrier& has_arrived() {
    __shared__ Barrier barrier;
    return barrier;
  }
#else
  MIR_DEVICE static void prepare() {}

  MIR_DEVICE static void fetch(const InPages& source) {
#pragma unroll 6
    for (u32 offset = threadIdx.x * 16; offset < source.p.head_bytes; offset += kThreads * 16) {
      copy_async(shared_address(at(offset)), source.at(offset));
    }
  }

  MIR_DEVICE static void wait() { wait_for_all_copies(); }
#endif
};
