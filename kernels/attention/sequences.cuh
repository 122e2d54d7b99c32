// Divides a batch among blocks. Lengths live on the device, so a graph serves any of them.
// A whole warp calls these, and reads 32 sequences at a time.
#pragma once

#include "scan.cuh"

// The sum of `count(sequence)` over the batch's first `sequences`.
template <class Count>
MIR_DEVICE u32 sum_over_sequences(const Batch& batch, u32 sequences, Count count) {
  u32 sum = 0;
  for (u32 index = lane_id(); index < sequences; index += 32) sum += count(batch.sequences[index]);
  return __reduce_add_sync(kAllLanes, sum);
}

// The last sequence that starts at or before `row`.
MIR_DEVICE Sequence sequence_of(const Batch& batch, u32 row) {
  const u32 started = sum_over_sequences(batch, batch.count, [&](const Sequence& s) { return s.first_row <= row; });
  return batch.sequences[started - 1];
}

// A sequence's index, and the number of its first item.
struct Owner {
  u32 index, first;
};

// Who has item number `item`, if each sequence in turn has `count(sequence)` items. Past the last
// item, the index is the batch's count.
template <class Count>
MIR_DEVICE Owner find_owner(const Batch& batch, u32 item, Count count) {
  for (u32 base = 0, before = 0; base < batch.count; base += 32) {
    const u32 own = base + lane_id() < batch.count ? count(batch.sequences[base + lane_id()]) : 0;
    const u32 total = __reduce_add_sync(kAllLanes, own);
    if (item >= before + total) {
      before += total;
      continue;
    }
    const bool is_earlier = before + lanes_scan(own).before + own <= item;
    return {base + __popc(__ballot_sync(kAllLanes, is_earlier)),
            before + __reduce_add_sync(kAllLanes, is_earlier ? own : 0)};
  }
  return {batch.count, 0};
}

// False if a graph replays with a batch that outgrew its buffers.
MIR_DEVICE bool has_buffers(const Batch& batch, const Sequence& sequence) {
  return sequence.first_row + sequence.rows <= batch.rows;
}

// Reports a graph that replays with a batch whose rows its launches would not all reach.
MIR_DEVICE void check_replay(const Batch& batch) {
  if (blockIdx.x != gridDim.x - 1 || threadIdx.x != 0) return;
  const BatchShape now = *batch.uploaded;
  const bool are_decode = batch.decoding == batch.count && now.decoding == now.sequences;
  const bool is_equal = now.sequences == batch.count && now.rows == batch.rows && now.decoding == batch.decoding;
  if (!is_equal && !(are_decode && now.sequences < batch.count)) raise_fault(batch.fault, Fault::Replay, now.rows);
}
