// A sequence's tokens, as they lie beside its KV slots.
#pragma once

#include "sequences.cuh"

struct History {
  const Batch& batch;
  const TokenIds& slots;
  Sequence sequence;

  // A page outside the pool raises a fault, and has none.
  MIR_DEVICE u32 operator[](u32 position) const {
    const u32 page = batch.pages[sequence.first_page + (position >> slots.page_shift) * batch.columns];
    if (page < slots.page_count) return slots.ids[page << slots.page_shift | (position & ((1u << slots.page_shift) - 1))];
    raise_fault(batch.fault, Fault::Page, page);
    return kNoToken;
  }
};
