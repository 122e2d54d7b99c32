// The linear layer for more than a few rows on Hopper.
//
// A block computes tiles of 128 features for 16 to 256 tokens. Two threads feed a ring of stages
// by bulk copies, and two warpgroups multiply them. The weights take the product's fixed side of
// 64, so that a small batch wastes nothing. When there are too few tiles to fill the GPU, blocks
// take equal runs of their steps instead. A pair of blocks may add its halves, and else finish.cu adds the parts.
//
// A long product is limited by power, so the widest tile saves energy twice: it skips the
// tokens that it does not have, and two blocks share one read of their input.
#pragma once

#include <type_traits>

#include "warpgroup_output.cuh"
#include "wgmma.cuh"

namespace warpgroup {

// The widest tile's consumers need more than an even share of registers. Only a whole warpgroup can
// give its share up, so there the producers have one.
template <u32 kTokens>
constexpr u32 kThreads = kConsumers + (kTokens == 256 ? 128 : 64);

template <u32... kWidths>
struct TokenWidths {};

// What kinds of weights share, unless they say otherwise. Each also has `kInputColumns`, a step's input
// in pairs of bytes; `bytes` and `fetch` for its part of a stage; and `with_multiplier`.
struct AnyWeights {
  // The numbers of tokens that the widest tile can multiply. Each is a loop for each format, and with over eight
  // in one kernel the compiler runs out of registers and waits for each product.
  using Widths = TokenWidths<64, 128, 160, 192, 224, 256>;
  // Whether a multiplier returns when its own step's products are done, and not only the previous step's.
  static constexpr bool kEndsItsSteps = false;

  struct TokenScales {
    MIR_DEVICE TokenScales(const WarpgroupParams&, const Patch&) {}
    MIR_DEVICE void apply(auto&) const {}
  };

  const WarpgroupParams& p;

  MIR_DEVICE static void begin_consuming() {}
  MIR_DEVICE static void end_consuming() {}

  // Fetches what else the previous kernel wrote for a step, and returns its bytes.
  MIR_DEVICE static u32 fetch_with_input(u32, const Patch&, u32, Barrier&) { return 0; }
};

// A stage is one step of the input, in tiles of 64 columns, and then of the weights, which
// `Weights` fetches and multiplies.
template <u32 kTokens, class Weights>
struct Block {
  static constexpr u32 kColumns = Weights::kInputColumns, kInputBytes = kTokens * kColumns * 2;
  static constexpr bool kIsWide = kTokens == 256;

  const WarpgroupParams& p;
  u32 memory;
  StageBarriers* barriers;

  Weights weights{p};
  u32 stage_bytes = held(kInputBytes + ceil_div(weights.bytes(), 1024) * 1024);
  u32 cluster = kIsWide ? p.cluster : 1;
  Patches<kFeatures, kTokens> patches{p.product, cluster, kIsWide ? p.patch_tokens : kTokens};

  MIR_DEVICE u32 stage_address(u32 stage) const { return memory + stage * stage_bytes; }

  // Calls `fetch(patch, step, stage)` for each step, once its stage is free. Any wait for the previous kernel
  // comes after the divisions that find a patch.
  template <bool kWaits>
  MIR_DEVICE void produce(auto fetch) const {
    RingPosition ring;
    for_each_segment(p.split, patches.count(), [&](const Segment& segment) {
      const Patch patch = patches[segment.tile];
      if (kWaits) wait_and_release();
#pragma unroll 1
      for (u32 step = segment.steps.begin; step < segment.steps.end; ++step, ring.advance(p.stages)) {
        barriers[ring.stage].is_free.wait(ring.parity ^ 1);
        fetch(patch, step, ring.stage);
      }
    });
  }

  // Weights are constant, so they fill the ring while earlier kernels still run. Those kernels'
  // loads queue behind them, so no more are in flight than it takes to keep memory busy. Later there
  // are more, so that it stays busy when other blocks have run out of tiles.
  MIR_DEVICE void produce_weights() const {
    const u64 policy = cache_policy(p.is_read_once);
    // It starts in the lap before the first, which counts as complete.
    RingPosition oldest = {p.stages - p.stages_in_flight, 1};
    u32 fetched = 0;
    produce<false>([&](const Patch& patch, u32 step, u32 stage) {
      const bool widens = fetched++ - p.stages < p.later_in_flight;
      if (!widens) {
        barriers[oldest.stage].has_weights.wait(oldest.parity);
        oldest.advance(p.stages);
      }
      weights.fetch(stage_address(stage) + kInputBytes, patch.first_weight_row, step, barriers[stage].has_weights,
                    policy);
    });
  }

  MIR_DEVICE void produce_input() const {
    constexpr u32 kBoxTokens = kIsWide ? 64 : kTokens;
    prefetch_map(p.input_boxes.whole), prefetch_map(p.input_boxes.last);
    produce<true>([&](const Patch& patch, u32 step, u32 stage) {
      Barrier& filled = barriers[stage].has_input;
      u32 rows = 0;
#pragma unroll 1
      for (u32 token = 0; token < (kIsWide ? patch.tokens() : 1); token += kBoxTokens) {
        const u32 target = stage_address(stage) + token * Operand::kRowBytes, row = patch.first_token + token;
        const Box box(p.input_boxes, row, kBoxTokens);
        rows += box.rows;
        if (cluster == 2) {
          const bool is_own = token / kBoxTokens % 2 == blockIdx.x % 2;
          if (is_own) load_box_for_pair(target, box.map, step * kColumns, row, filled);
          continue;
        }
#pragma unroll
        for (u32 column = 0; column < kColumns; column += 64) {
          load_box(target + column * kTokens * 2, box.map, step * kColumns + column, row, filled);
        }
      }
      filled.arrive_expecting(rows * kColumns * 2 +
                              weights.fetch_with_input(stage_address(stage) + kInputBytes, patch, step, filled));
    });
    // A block may have no patch.
    wait_and_release();
  }

  MIR_DEVICE void free_stage(u32 stage) const {
    if (kIsWide && lane_id() < cluster) barriers[stage].is_free.arrive_in_block(lane_id());
    if (!kIsWide && lane_id() == 0) barriers[stage].is_free.arrive();
  }

  // One step's products run while the next step's are issued, so a stage is freed one step late. Finding the next
  // stage and asking its barriers takes as long as a few products, so a multiplier has that done among them.
  template <u32 kSets, class Multiplier>
  MIR_DEVICE void accumulate(Sums (&sums)[kSets], RingPosition& ring, Span span, Multiplier multiplier) const {
    const u32 steps = span.end - span.begin;
    u32 previous = 0, address = stage_address(ring.stage);
    bool is_filled = false;
    pin_sums(sums);
#pragma unroll 1
    for (u32 step = 0; step < steps; ++step) {
      const u32 stage = ring.stage;
      if (!is_filled) barriers[stage].wait_until_filled(ring.parity);
      multiplier(sums, address + kInputBytes, describe_operand(Operand{address}, 0), span.begin + step, [&] {
        ring.advance(p.stages);
        address = ring.stage == 0 ? memory : address + stage_bytes;
        is_filled = barriers[ring.stage].is_filled(ring.parity);
      });
      if (Weights::kEndsItsSteps || step > 0) free_stage(Weights::kEndsItsSteps ? stage : previous);
      previous = stage;
    }
    if (Weights::kEndsItsSteps) return;
    wait_for_wgmma<0>();
    pin_sums(sums);
    free_stage(previous);
  }

  // Takes the narrowest product that has all tokens of the patch.
  template <u32 kUsed, u32... kWider>
  MIR_DEVICE void multiply_tokens(TokenWidths<kUsed, kWider...>, Sums (&sums)[kTokens / 8], RingPosition& ring,
                                  const Segment& segment, const Patch& patch) const {
    if constexpr (kUsed < kTokens) {
      if (patch.tokens() > kUsed) return multiply_tokens(TokenWidths<kWider...>{}, sums, ring, segment, patch);
    }
    weights.with_multiplier(patch.first_token, [&](auto multiplier) {
      accumulate(reinterpret_cast<Sums(&)[kUsed / 8]>(sums), ring, segment.steps, multiplier);
    });
  }

  // Consumers write nothing before a stage is filled, and so need no wait of their own.
  MIR_DEVICE void consume() const {
    Weights::begin_consuming();
    RingPosition ring;
    for_each_segment(p.split, patches.count(), [&](const Segment& segment) {
      Sums sums[kTokens / 8] = {};
      auto multiply = [&] {
        const Patch patch = patches[segment.tile];
        const typename Weights::TokenScales scales(p, patch);
        multiply_tokens(std::conditional_t<kIsWide, typename Weights::Widths, TokenWidths<kTokens>>{}, sums, ring,
                        segment, patch);
        scales.apply(sums);
      };
      if constexpr (kIsWide) multiply();
      // Narrower tiles have registers to spare, so their biases and scales are requested first.
      const Output<kTokens> output(p, patches[segment.tile]);
      if constexpr (!kIsWide) multiply();
      output.store(sums, segment, stage_address(p.stages));
    });
    Weights::end_consuming();
    wait_for_box_reads<0>();
  }
};

// Describes the 16 columns of a stage's input that come `k` times 16 after those of `first`.
template <u32 kTokens>
MIR_DEVICE u64 input_operand(u64 first, u32 k) {
  return later_operand<kTokens * Operand::kRowBytes>(first, k);
}

template <u32 kTokens, class Weights>
MIR_DEVICE void multiply(const WarpgroupParams& p) {
  extern __shared__ __align__(1024) char memory[];
  __shared__ StageBarriers barriers[kMaxStages];
  const bool is_paired = kTokens == 256 && p.cluster == 2;
  if (threadIdx.x < kMaxStages) {
    barriers[threadIdx.x].has_weights.init(1);
    barriers[threadIdx.x].has_input.init(1);
    barriers[threadIdx.x].is_free.init(kConsumers / 32 * (is_paired ? 2 : 1));
    if (kTokens < 128 && threadIdx.x == 0) has_second_half().init(1);
    fence_async_proxy();
  }
  if (threadIdx.x == kConsumers) prefetch_map(p.weight_boxes.whole), prefetch_map(p.record_map);
  // If the groups are read before the wait, the L1 cache must forget those of an earlier sort.
  if (threadIdx.x == 32 && p.product.groups != nullptr && !p.product.follows_sort) __threadfence();
  p.cluster > 1 ? sync_cluster() : __syncthreads();
  if (p.product.follows_sort) wait_for_previous_kernel();

  auto* held_barriers = static_cast<StageBarriers*>(__cvta_shared_to_generic(held(shared_address(barriers))));
  const Block<kTokens, Weights> block{p, held(shared_address(memory)), held_barriers};
  if (warp_id() < kConsumers / 32) {
    if constexpr (kTokens == 256) grow_registers<232>();
    block.consume();
  } else {
    if constexpr (kTokens == 256) shrink_registers<40>();
    if (warp_id() == kConsumers / 32 && is_elected()) block.produce_weights();
    if (warp_id() == kConsumers / 32 + 1 && is_elected()) block.produce_input();
  }
  // No block of a cluster may end while anything is on its way between them.
  if (p.cluster > 1) sync_cluster();
}

}  // namespace warpgroup

#define MIR_WARPGROUP_KERNEL(NAME, WEIGHTS, TOKENS, REGISTERS)                                                   \
  extern "C" __global__ void __maxnreg__(REGISTERS) NAME##_##TOKENS(const __grid_constant__ WarpgroupParams p) { \
    warpgroup::multiply<TOKENS, WEIGHTS<TOKENS>>(p);                                                             \
  }

// With 96 registers or fewer, two blocks share a multiprocessor. MEDIUM counts those of the tile of 64 tokens.
#define MIR_NARROW_WARPGROUP_KERNELS(NAME, WEIGHTS, MEDIUM) \
  MIR_WARPGROUP_KERNEL(NAME, WEIGHTS, 16, 96)               \
  MIR_WARPGROUP_KERNEL(NAME, WEIGHTS, 32, 96)               \
  MIR_WARPGROUP_KERNEL(NAME, WEIGHTS, 64, MEDIUM)           \
  MIR_WARPGROUP_KERNEL(NAME, WEIGHTS, 128, 168)

#define MIR_WARPGROUP_KERNELS(NAME, WEIGHTS, MEDIUM)  \
  MIR_NARROW_WARPGROUP_KERNELS(NAME, WEIGHTS, MEDIUM) \
  MIR_WARPGROUP_KERNEL(NAME, WEIGHTS, 256, 168)
