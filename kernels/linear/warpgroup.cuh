// The linear layer for more than a few rows on Hopper.
//
// A block computes tiles of 128 features for 16 to 256 tokens. One thread feeds a ring of stages
// by bulk copies, and two warpgroups multiply them. The weights take the product's fixed side of
// 64, so that a small batch wastes nothing. When there are too few tiles to fill the GPU, the
// blocks of a cluster divide the columns of one tile.
#pragma once

#include "warpgroup_output.cuh"
#include "wgmma.cuh"

namespace warpgroup {

constexpr u32 kColumns = 64, kMaxStages = 16;

// The widest tile's consumers need more than an even share of registers. Only a whole warpgroup can
// give its share up, so there the producer has one.
template <u32 kTokens>
constexpr u32 kThreads = kConsumers + (kTokens == 256 ? 128 : 32);

using Operand = SharedTile<kColumns>;

// A stage is the input's tile, and then the weights, which `Weights` fetches and multiplies.
template <u32 kTokens, class Weights>
struct Block {
  static constexpr u32 kInputBytes = kTokens * Operand::kRowBytes;

  const WarpgroupParams& p;
  char* memory;
  Barrier *filled, *emptied;

  Weights weights{p};
  u32 stage_bytes = kInputBytes + ceil_div(weights.bytes(), 1024) * 1024;
  Patches<kFeatures, kTokens> patches{p.product};
  u32 first_tile = blockIdx.x / p.splits, tile_stride = gridDim.x / p.splits;
  Span steps = {step_of(blockIdx.x % p.splits), step_of(blockIdx.x % p.splits + 1)};

  MIR_DEVICE u32 step_of(u32 rank) const { return ceil_div(p.product.weight.columns, kColumns) * rank / p.splits; }
  MIR_DEVICE u32 stage_address(u32 stage) const { return shared_address(memory) + stage * stage_bytes; }

  MIR_DEVICE void fetch_weights(u32 stage, const Patch& patch, u32 step) const {
    filled[stage].arrive_expecting(kInputBytes + weights.bytes());
    weights.fetch(stage_address(stage) + kInputBytes, patch.first_weight_row, step, filled[stage]);
  }

  MIR_DEVICE void produce() const {
    // Weights are constant, so the first lap's are requested while the previous kernel drains.
    u32 primed = p.product.groups == nullptr ? min(p.stages, steps.end - steps.begin) : 0;
    prefetch_map(p.input_map);
    for (u32 stage = 0; stage < primed; ++stage) fetch_weights(stage, patches[first_tile], steps.begin + stage);
    wait_for_previous_kernel();

    RingPosition ring;
    for (u32 index = first_tile; index < patches.count(); index += tile_stride) {
      const Patch patch = patches[index];
      for (u32 step = steps.begin; step < steps.end; ++step, ring.advance(p.stages)) {
        if (primed > 0) {
          --primed;
        } else {
          emptied[ring.stage].wait(ring.parity ^ 1);
          fetch_weights(ring.stage, patch, step);
        }
        load_box(stage_address(ring.stage), p.input_map, step * kColumns, patch.first_token, filled[ring.stage]);
      }
    }
  }

  // One step's products run while the next step's are issued, so a stage is freed one step late.
  template <class Multiplier>
  MIR_DEVICE void accumulate(Sums (&sums)[kTokens / 8], RingPosition& ring, Multiplier multiplier) const {
    u32 previous = 0;
    pin_sums(sums);
    for (u32 step = steps.begin; step < steps.end; ++step, ring.advance(p.stages)) {
      filled[ring.stage].wait(ring.parity);
      multiplier(sums, stage_address(ring.stage) + kInputBytes, Operand{stage_address(ring.stage)});
      if (step > steps.begin && lane_id() == 0) emptied[previous].arrive();
      previous = ring.stage;
    }
    wait_for_wgmma<0>();
    pin_sums(sums);
    if (lane_id() == 0) emptied[previous].arrive();
  }

  MIR_DEVICE void consume() const {
    wait_for_previous_kernel();
    RingPosition ring;
    for (u32 index = first_tile; index < patches.count(); index += tile_stride) {
      Sums sums[kTokens / 8] = {};
      weights.with_multiplier([&](auto multiplier) { accumulate(sums, ring, multiplier); });
      const Output<kTokens> output(p, patches[index]);
      if constexpr (kTokens >= 128) {
        // The widest tile is always staged: its other epilogues would spill registers.
        if (kTokens == 256 || p.is_staged) {
          output.store_staged(sums, stage_address(p.stages));
          continue;
        }
      }
      if (p.splits > 1) {
        output.store_split(sums, reinterpret_cast<float4*>(memory));
      } else {
        output.store_direct(sums);
      }
    }
    wait_for_box_reads<0>();
  }
};

template <u32 kTokens, class Weights>
MIR_DEVICE void multiply(const WarpgroupParams& p) {
  extern __shared__ __align__(1024) char memory[];
  __shared__ Barrier filled[kMaxStages], emptied[kMaxStages];
  if (threadIdx.x < kMaxStages) {
    filled[threadIdx.x].init(1);
    emptied[threadIdx.x].init(kConsumers / 32);
    fence_async_proxy();
  }
  __syncthreads();

  // Which experts have rows is an input too.
  if (p.product.groups != nullptr) wait_for_previous_kernel();
  const Block<kTokens, Weights> block{p, memory, filled, emptied};
  if (warp_id() < kConsumers / 32) {
    if constexpr (kTokens == 256) grow_registers<232>();
    block.consume();
  } else {
    if constexpr (kTokens == 256) shrink_registers<40>();
    if (threadIdx.x == kConsumers) block.produce();
    __syncwarp();
    if (warp_id() == kConsumers / 32) release_next_kernel();
    // The two cluster barriers of store_split count this warp too.
    if (kTokens < 256 && p.splits > 1) sync_cluster(), sync_cluster();
  }
}

}  // namespace warpgroup

#define MIR_WARPGROUP_KERNEL(NAME, WEIGHTS, TOKENS, BLOCKS)                 \
  extern "C" __global__ void __launch_bounds__(warpgroup::kThreads<TOKENS>, BLOCKS) \
      NAME##_##TOKENS(const __grid_constant__ WarpgroupParams p) {          \
    warpgroup::multiply<TOKENS, WEIGHTS>(p);                                \
  }

#define MIR_WARPGROUP_KERNELS(NAME, WEIGHTS)  \
  MIR_WARPGROUP_KERNEL(NAME, WEIGHTS, 16, 2)  \
  MIR_WARPGROUP_KERNEL(NAME, WEIGHTS, 32, 2)  \
  MIR_WARPGROUP_KERNEL(NAME, WEIGHTS, 64, 2)  \
  MIR_WARPGROUP_KERNEL(NAME, WEIGHTS, 128, 1) \
  MIR_WARPGROUP_KERNEL(NAME, WEIGHTS, 256, 1)
