// The three ways in which the warpgroup product's sums reach the output.
#pragma once

#include "hopper.cuh"
#include "patches.cuh"

namespace warpgroup {

constexpr u32 kFeatures = 128, kConsumers = 256;

// Which outputs a consumer thread holds. Each of the 8 consumer warps has 16 features.
template <u32 kTokens>
class Output {
 public:
  using Tile = Sums[kTokens / 8];

  MIR_DEVICE Output(const WarpgroupParams& p, const Patch& patch)
      : p_(p), patch_(patch), pair_(patch.feature_pair(p.product, threadIdx.x / 32 * 16)) {}

  // Straight from registers. It handles every epilogue and alignment.
  MIR_DEVICE void store_direct(const Tile& sums) const {
#pragma unroll
    for (u32 set = 0; set < kTokens / 8; ++set) pair_.store(patch_.first_token + set * 8, sums[set]);
  }

  // Adds the sums of the cluster's blocks in rank order. Each block finishes a share of the tokens.
  // `scratch` is the ring, which a split product uses for one tile only.
  MIR_DEVICE void store_split(const Tile& sums, float4* scratch) const {
    sync_threads(1, kConsumers);
#pragma unroll
    for (u32 set = 0; set < kTokens / 8; ++set) {
      scratch[set * kConsumers + threadIdx.x] = {sums[set][0], sums[set][1], sums[set][2], sums[set][3]};
    }
    sync_cluster();
    for (u32 set = blockIdx.x % p_.splits; set < kTokens / 8; set += p_.splits) {
      Sums total = {};
#pragma unroll 4
      for (u32 rank = 0; rank < p_.splits; ++rank) {
        const float4 part = load_from_block(shared_address(scratch + set * kConsumers + threadIdx.x), rank);
        total[0] += part.x, total[1] += part.y, total[2] += part.z, total[3] += part.w;
      }
      pair_.store(patch_.first_token + set * 8, total);
    }
    // A block's shared memory must outlive its neighbours' reads.
    sync_cluster();
  }

  // Transposes 64 tokens at a time into shared memory, from where a bulk copy takes them while the
  // warpgroup goes on. For aligned BF16 output without a softcap. A box is written whole, so the
  // groups of experts start at multiples of 64 rows.
  MIR_DEVICE void store_staged(const Tile& sums, u32 staging) const {
    static_assert(kTokens % 128 == 0, "the two buffers must alternate across tiles");
    constexpr u32 kBufferBytes = 64 * 128;
    const Epilogue& epilogue = p_.product.epilogue;
    const u32 group = threadIdx.x / 128, feature = patch_.first_feature + group * 64;
    const bool is_leader = threadIdx.x % 128 == 0;
#pragma unroll
    for (u32 box = 0; box < kTokens / 64; ++box) {
      const u32 buffer = staging + (group * 2 + box % 2) * kBufferBytes;
      if (is_leader) wait_for_box_reads<1>();
      sync_threads(2 + group, 128);
      if (pair_.is_fused()) {
        stage_gated(sums + box * 8, buffer);
      } else {
        stage_plain(sums + box * 8, buffer);
      }
      fence_async_proxy();
      sync_threads(2 + group, 128);
      const u32 token = patch_.first_token + box * 64;
      if (is_leader && token < patch_.end_token) {
        store_box(p_.output_map, pair_.is_fused() ? feature / 2 : feature, token, buffer, epilogue.keep != 0);
      }
      if (is_leader) commit_box_stores();
    }
  }

 private:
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
