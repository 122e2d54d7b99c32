// The ways in which the warpgroup product's sums reach the output.
#pragma once

#include "patches.cuh"
#include "warpgroup_ring.cuh"

namespace warpgroup {

// Which outputs a consumer thread holds. Each of the 8 consumer warps has 16 features.
template <u32 kTokens>
class Output {
 public:
  using Tile = Sums[kTokens / 8];

  MIR_DEVICE Output(const WarpgroupParams& p, const Patch& patch)
      : p_(p), patch_(patch), pair_(patch.feature_pair(p.product, threadIdx.x / 32 * 16)) {}

  // `staging` is spare shared memory.
  MIR_DEVICE void store(Tile& sums, const Segment& segment, u32 staging) const {
    const u32 feature = threadIdx.x / 32 * 16;
    if (kTokens < 128 && p_.cluster > 1) {
      if (!join_halves(sums, staging)) return;
    } else if (p_.split.is_across_blocks) {
      return store_part(p_.split, segment, feature, patch_.tokens(), sums);
    }
    // Narrower tiles lack the registers, so their parts always go to different blocks.
    if (kTokens >= 128 && !fold_part(p_.split, segment, feature, sums)) return;
    // The widest tile's output is always regular: other epilogues would spill registers.
    if (kTokens < 256 && !p_.is_regular) return store_direct(sums);
    if constexpr (kTokens >= 128) {
      store_staged(sums, staging);
    } else {
      store_transposed(sums);
    }
  }

 private:
  // A pair's first block adds the other's sums to its own, as finish.cu would. Returns whether this is it.
  MIR_DEVICE static bool join_halves(Tile& sums, u32 staging) {
    auto place = [&](u32 set) { return staging + (set * kConsumers + threadIdx.x) * u32(sizeof(Sums)); };
    if (blockIdx.x % 2 == 1) {
#pragma unroll
      for (u32 set = 0; set < kTokens / 8; ++set) send_to_first_block(place(set), sums[set], has_second_half());
      return false;
    }
    if (threadIdx.x == 0) has_second_half().arrive_expecting(kConsumers * sizeof(Tile));
    has_second_half().wait(0);
#pragma unroll
    for (u32 set = 0; set < kTokens / 8; ++set) {
      const float4 other = *static_cast<const float4*>(__cvta_shared_to_generic(place(set)));
      sums[set][0] += other.x, sums[set][1] += other.y, sums[set][2] += other.z, sums[set][3] += other.w;
    }
    return true;
  }

  // Straight from registers. It handles every epilogue and alignment.
  MIR_DEVICE void store_direct(const Tile& sums) const {
#pragma unroll
    for (u32 set = 0; set < kTokens / 8; ++set) pair_.store(patch_.first_token + set * 8, sums[set]);
  }

  // It rounds before it adds to the residual, as a bulk copy does: a row must not depend on its tile.
  MIR_DEVICE void store_transposed(const Tile& sums) const {
    const TransposedOutput output(p_.product.epilogue, patch_, threadIdx.x / 32 * 16);
    auto store = [&](u32 set, u32 half, float even, float odd) {
      const u32 word = transpose_matrix(pack(even, odd));
      if (output.has(set, half)) store_pair(output.at(set, half), word, p_.product.epilogue.keep != 0);
    };
    if (pair_.is_fused()) {
#pragma unroll
      for (u32 set = 0; set < kTokens / 8; ++set) {
        store(set, 0, pair_.gated(sums[set][0], sums[set][2]), pair_.gated(sums[set][1], sums[set][3]));
      }
      return;
    }
#pragma unroll
    for (u32 set = 0; set < kTokens / 8; ++set) {
      const float2 even = pair_.biased(sums[set][0], sums[set][2]), odd = pair_.biased(sums[set][1], sums[set][3]);
      store(set, 0, even.x, odd.x), store(set, 1, even.y, odd.y);
    }
  }

  MIR_DEVICE static void store_pair(u32* target, u32 word, bool adds) {
    if (adds) {
      asm volatile("red.global.add.noftz.bf16x2 [%0], %1;" ::"l"(target), "r"(word) : "memory");
    } else {
      *target = word;
    }
  }

  // Transposes 64 tokens at a time into shared memory, from where a bulk copy takes them while the
  // warpgroup goes on. A box is written whole, so the groups of experts
  // start at multiples of 64 rows.
  MIR_DEVICE void store_staged(const Tile& sums, u32 staging) const {
    static_assert(kTokens % 128 == 0, "the two buffers must alternate across tiles");
    constexpr u32 kBufferBytes = 64 * 128;
    const Epilogue& epilogue = p_.product.epilogue;
    const u32 group = threadIdx.x / 128, feature = patch_.first_feature + group * 64;
    const bool is_leader = threadIdx.x % 128 == 0;
#pragma unroll
    for (u32 box = 0; box < kTokens / 64; ++box) {
      const u32 buffer = staging + (group * 2 + box % 2) * kBufferBytes;
      if (box * 64 >= patch_.tokens()) {
        if (is_leader) commit_box_stores();
        continue;
      }
      if (is_leader) wait_for_box_reads<1>();
      sync_threads(kStagingBarriers + group, 128);
      if (pair_.is_fused()) {
        stage_gated(sums + box * 8, buffer);
      } else {
        stage_plain(sums + box * 8, buffer);
      }
      fence_async_proxy();
      sync_threads(kStagingBarriers + group, 128);
      const u32 token = patch_.first_token + box * 64;
      if (!is_leader) continue;
      store_box(p_.output_map, pair_.is_fused() ? feature / 2 : feature, token, buffer, epilogue.keep != 0);
      commit_box_stores();
    }
  }

  MIR_DEVICE u32 pack(float first, float second) const {
    return pack_bf16(first * p_.product.epilogue.scale, second * p_.product.epilogue.scale);
  }

  // A token's row has 64 features.
  MIR_DEVICE void stage_plain(const Sums* sums, u32 buffer) const {
    const u32 token = lane_id() / 16 * 8 + lane_id() % 8, chunk = threadIdx.x / 32 % 4 * 2 + lane_id() / 8 % 2;
#pragma unroll
    for (u32 step = 0; step < 4; ++step) {
      Fragment fragment;
#pragma unroll
      for (u32 i = 0; i < 2; ++i) {
        const Sums& set = sums[step * 2 + i];
        const float2 even = pair_.biased(set[0], set[2]), odd = pair_.biased(set[1], set[3]);
        fragment.words[2 * i] = pack(even.x, odd.x);
        fragment.words[2 * i + 1] = pack(even.y, odd.y);
      }
      store_matrices_transposed(SharedTile<64>{buffer}.at(step * 16 + token, chunk), fragment);
    }
  }

  // A token's row has 32 features, in the copy engine's 64-byte swizzle.
  MIR_DEVICE void stage_gated(const Sums* sums, u32 buffer) const {
    const u32 chunk = (threadIdx.x / 32 ^ lane_id() / 2) % 4;
#pragma unroll
    for (u32 step = 0; step < 2; ++step) {
      Fragment fragment;
#pragma unroll
      for (u32 i = 0; i < 4; ++i) {
        const Sums& set = sums[step * 4 + i];
        fragment.words[i] = pack(pair_.gated(set[0], set[2]), pair_.gated(set[1], set[3]));
      }
      store_matrices_transposed(buffer + (step * 32 + lane_id()) * 64 + chunk * 16, fragment);
    }
  }

  const WarpgroupParams& p_;
  Patch patch_;
  FeaturePair pair_;
};

}  // namespace warpgroup
