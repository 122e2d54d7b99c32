// Moves a drafter's rows along their sequences, with a block for each row.
#include "../attention/sequences.cuh"
#include "../rows/row.cuh"
#include "params/drafts.h"

// Making it waits for the previous kernel.
struct OwnRow {
  Sequence sequence;
  u32 index, number, position;

  MIR_DEVICE explicit OwnRow(const Batch& batch) : index(index_of(batch, blockIdx.x)) {
    sequence = batch.sequences[index];
    number = blockIdx.x - sequence.first_row, position = sequence.length - sequence.rows + number;
    release_next_kernel();
    wait_for_previous_kernel();
    check_replay(batch);
  }

  MIR_DEVICE bool is_padding() const { return number >= sequence.rows; }

  // The row that the page of a position carries. A page outside the pool raises a fault, and has none.
  MIR_DEVICE bf16* carried(const FeatureParams& p, u32 at) const {
    const u32 page = p.batch.pages[sequence.first_page + (at >> p.page_shift) * p.batch.columns];
    if (page < p.page_count) return p.carried + u64(page) * p.width;
    raise_fault(p.batch.fault, Fault::Page, page);
    return nullptr;
  }
};

// A null source reads as zeros.
MIR_DEVICE void copy_row(const bf16* source, bf16* target, u32 width) {
  const HeldRow row(source, 0, width);
  for_each_chunk(width, [&](u32 first) { Row<bf16>{target, width}.store(first, row.load(first)); });
}

extern "C" __global__ void __launch_bounds__(kThreads) shift_features(const __grid_constant__ FeatureParams p) {
  const OwnRow row(p.batch);
  const bf16* source = nullptr;
  if (!row.is_padding() && row.number == 0 && row.position != 0) source = row.carried(p, row.position - 1);
  if (!row.is_padding() && row.number != 0 && p.features != nullptr) source = p.features + u64(blockIdx.x - 1) * p.width;
  copy_row(source, p.output + u64(blockIdx.x) * p.width, p.width);
}

extern "C" __global__ void __launch_bounds__(kThreads) carry_features(const __grid_constant__ FeatureParams p) {
  const OwnRow row(p.batch);
  if (row.is_padding()) return;
  const u32 drafts = p.batch.tails[row.index].drafts;
  const u32 last = row.sequence.rows - 1 - drafts + (drafts == 0 ? 0 : min(p.accepted[row.index], drafts));
  const bool ends_page = (row.position + 1) % (1u << p.page_shift) == 0;
  if (row.number > last || (row.number != last && !ends_page)) return;
  if (bf16* target = row.carried(p, row.position)) copy_row(p.features + u64(blockIdx.x) * p.width, target, p.width);
}

extern "C" __global__ void __launch_bounds__(kThreads) convolve_rows(const __grid_constant__ ConvolveParams p) {
  const OwnRow row(p.batch);
  if (row.is_padding()) return;
  const u64 start = u64(blockIdx.x) * p.features;
  const bf16* changes = p.changes + u64(blockIdx.x) * p.change_stride;
  for (u32 feature = threadIdx.x; feature < p.features; feature += kThreads) {
    float sum = p.adds ? float(p.output[start + feature]) : 0;
    for (u32 back = 0; back < min(p.taps, row.number + 1); ++back) {
      const float change = float(changes[back * p.groups + feature / (p.features / p.groups)]);
      sum += (p.base[back * p.features + feature] + change) * float(p.input[start + feature - back * p.features]);
    }
    p.output[start + feature] = bf16(sum);
  }
}
