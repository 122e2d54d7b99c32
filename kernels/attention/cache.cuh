// The paged keys and values: their number types, their slots, and their way to shared memory.
#pragma once

#include "async_copy.cuh"
#include "fp8.cuh"
#include "params/attention.h"

template <class Element>
constexpr bool kIsFp8 = sizeof(Element) == 1;

MIR_DEVICE Chunk load_chunk(u32 address) { return *static_cast<const Chunk*>(__cvta_shared_to_generic(address)); }

// A place in a vector, and how many of the vector's bytes lie from there on. Past its end are zeros.
struct Source {
  const uint8_t* address;
  int bytes;

  MIR_DEVICE Source after(int offset) const { return {address + offset, bytes - offset}; }
  MIR_DEVICE void copy_to(u32 target) const { copy_async(target, address, bytes > 0); }
  MIR_DEVICE void copy_once_to(u32 target) const { copy_once(target, address, bytes > 0); }

  // The load skips the L1 cache, where it would displace the page numbers.
  MIR_DEVICE uint2 load_codes() const { return bytes > 0 ? __ldcg(reinterpret_cast<const uint2*>(address)) : uint2{}; }
};

// The slot of a key that no query sees. It reads as zeros: unused slots may hold NaN, which a
// weight of 0 keeps.
constexpr u32 kNoSlot = 0xffffffff;

// All keys of a cache, or all values.
struct Vectors {
  uint8_t* base;
  u32 bytes;

  MIR_DEVICE static Vectors keys(const KvPages& cache) { return {cache.keys, cache.key_size * cache.element_bytes}; }
  MIR_DEVICE static Vectors values(const KvPages& cache) {
    return {cache.values, cache.value_size * cache.element_bytes};
  }

  MIR_DEVICE uint8_t* at(u32 slot) const { return base + u64(slot) * bytes; }

  MIR_DEVICE Source source(u32 slot, u32 offset) const {
    return {base + offset + u64(slot) * bytes, slot != kNoSlot ? int(bytes - offset) : 0};
  }

  // Finds the sources of rows for a warp whose lane i has the slot of row i.
  MIR_DEVICE auto rows(u32 slots) const {
    return [*this, slots](u32 row, u32 offset) { return source(__shfl_sync(kAllLanes, slots, row), offset); };
  }
};

// A position whose page number is on its way from memory.
struct Lookup {
  u32 position, page;
  bool is_wanted;
};

// Finds the slots of one KV head of one sequence.
struct CachedHead {
  const KvPages& cache;
  const Batch& batch;
  u32 first_page, head;

  MIR_DEVICE Lookup look_up(u32 position, Span wanted) const {
    const bool is_wanted = position >= wanted.begin && position < wanted.end;
    const u32 entry = first_page + (position >> cache.page_shift) * batch.columns;
    return {position, is_wanted ? batch.pages[entry] : 0, is_wanted};
  }

  // A page outside the cache raises a fault, and has no slots.
  MIR_DEVICE u32 slot(const Lookup& lookup) const {
    if (lookup.page >= cache.page_count) raise_fault(batch.fault, Fault::Page, lookup.page);
    if (!lookup.is_wanted || lookup.page >= cache.page_count) return kNoSlot;
    return kv_slot(lookup.page, head, lookup.position, cache.page_heads, cache.page_shift);
  }

  MIR_DEVICE u32 slot(u32 position) const { return slot(look_up(position, {position, position + 1})); }
};

// kRows rows in shared memory, cut into kCount swizzled panels that are 128 bytes wide.
template <u32 kRows, u32 kCount>
struct Panels {
  static constexpr u32 kPanelBytes = kRows * 128, kBytes = kCount * kPanelBytes;

  u32 base;

  MIR_DEVICE u32 at(u32 row, u32 chunk) const {
    return base + chunk / 8 * kPanelBytes + swizzled_offset(row, chunk % 8, 128);
  }

  // A warp visits the chunks of kWarpRows rows from `first_row` on, a multiple of 8. Eight lanes
  // share a row, so that they cover a whole line of the cache. `find(row, offset)` gives a `Source`,
  // whose chunks have kChunkBytes, and `visit` gets a chunk's source, its target and its number.
  template <u32 kWarpRows, u32 kChunkBytes, class Find, class Visit>
  MIR_DEVICE void for_each_chunk(u32 first_row, Find find, Visit visit) const {
    const u32 offset = lane_id() % 8 * kChunkBytes;
#pragma unroll
    for (u32 pass = 0; pass < kWarpRows / 4; ++pass) {
      const u32 target = at(pass % 2 * 4 + lane_id() / 8, lane_id() % 8) + (first_row + pass / 2 * 8) * 128;
      const Source row = find(pass * 4 + lane_id() / 8, offset);
#pragma unroll
      for (u32 panel = 0; panel < kCount; ++panel) {
        visit(row.after(panel * 8 * kChunkBytes), target + panel * kPanelBytes, pass * kCount + panel);
      }
    }
  }

  // A warp starts to copy kWarpRows rows.
  template <u32 kWarpRows, class Find>
  MIR_DEVICE void fetch(u32 first_row, Find find) const {
    for_each_chunk<kWarpRows, 16>(first_row, find, [](Source source, u32 target, u32) { source.copy_to(target); });
  }
};
