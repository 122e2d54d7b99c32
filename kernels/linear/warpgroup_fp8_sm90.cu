// The warpgroup product on FP8 tensor cores, whose weights and inputs are both E4M3 codes.
//
// A step has 128 columns, so its input is as many bytes as one of 64 in BF16. A lane's words of a
// weight are its operands as they are: rounding.cuh gives the input's columns the same order.
#include "warpgroup_quantized.cuh"

using namespace warpgroup;

struct Fp8Codes : QuantizedStages<Fp8Formats, SCALED_COLUMNS> {
  static constexpr u32 kInputColumns = 64;

  // The warp's two operands in block 0 or 1 of a step.
  MIR_DEVICE static void load(Fragment* operands, u32 blocks, u32 block) {
#pragma unroll
    for (u32 k = 0; k < 2; ++k) {
      const uint8_t* words = shared_bytes(blocks + block * 1024 + code_word(8, lane_id(), 4 * k) * 4);
      operands[k] = __builtin_bit_cast(Fragment, *reinterpret_cast<const uint4*>(words));
      pin_fragment(operands[k]);
    }
  }
};

// With one scale for each weight row and each token, all sums stay in the tensor cores.
template <u32 kTokens>
struct WholeRows : Fp8Codes {
  // A lane has the scales of every 32nd token.
  struct TokenScales {
    float scales[(kTokens + 31) / 32];

    MIR_DEVICE TokenScales(const WarpgroupParams& p, const Patch& patch) {
      wait_for_previous_kernel();
#pragma unroll
      for (u32 i = 0; i * 32 < kTokens; ++i) {
        scales[i] = __ldcg(p.input_scales + min(patch.first_token + i * 32 + lane_id(), patch.end_token - 1));
      }
    }

    MIR_DEVICE void apply(Sums (&sums)[kTokens / 8]) const {
#pragma unroll
      for (u32 i = 0; i < kTokens / 4; ++i) {
        const u32 set = i / 2, odd = i % 2;
        const float scale = __shfl_sync(kAllLanes, scales[set / 4], set % 4 * 8 + lane_id() % 4 * 2 + odd);
        sums[set][odd] = __fmul_rn(sums[set][odd], scale), sums[set][2 + odd] = __fmul_rn(sums[set][2 + odd], scale);
      }
    }
  };

  template <class Use>
  MIR_DEVICE void with_multiplier(u32, Use use) const {
    use([blocks = warp_id() * code_bytes](auto& sums, u32 weights, u64 input, u32, auto look_ahead) {
#pragma unroll
      for (u32 block = 0; block < 2; ++block) {
        Fragment operands[2];
        load(operands, weights + blocks, block);
        begin_wgmma();
#pragma unroll
        for (u32 k = 0; k < 2; ++k) wgmma_fp8<true>(sums, operands[k], input_operand<kTokens>(input, 2 * block + k));
        commit_wgmma();
        if (block == 1) look_ahead();
        wait_for_wgmma<1>();
      }
    });
  }
};

// With scales for each step, its sums leave the tensor cores, up to 128 tokens at a time. One warpgroup
// scales and adds them while the other multiplies.
template <u32 kTokens>
struct ScaledSteps : Fp8Codes {
  using Widths = TokenWidths<64, 128, 192, 256>;
  static constexpr bool kEndsItsSteps = true, kTakesTurns = kTokens >= 128;

  // The tokens' scales lie behind the weights. Their copy starts at a multiple of four tokens.
  MIR_DEVICE u32 bytes() const { return Fp8Codes::bytes() + (kTokens + 4) * sizeof(float); }

  MIR_DEVICE u32 fetch_with_input(u32 weights, const Patch& patch, u32 step, Barrier& filled) const {
    const u32 first = patch.first_token / 4 * 4, bytes = ceil_div(patch.end_token - first, 4) * 16;
    load_bytes(weights + Fp8Codes::bytes(), p.input_scales + u64(step) * p.scale_stride + first, bytes, filled);
    return bytes;
  }

  // The warpgroups issue their products in turn. Otherwise they would end together, and scale together.
  MIR_DEVICE static void wait_for_turn() { sync_threads(kTurnBarriers + threadIdx.x / 128, kConsumers); }
  MIR_DEVICE static void pass_turn() { pass_threads(kTurnBarriers + 1 - threadIdx.x / 128, kConsumers); }

  MIR_DEVICE static void begin_consuming() {
    if (kTakesTurns && warp_id() >= 4) pass_turn();
  }

  MIR_DEVICE static void end_consuming() {
    if (kTakesTurns && warp_id() < 4) wait_for_turn();
  }

  template <class Use>
  MIR_DEVICE void with_multiplier(u32 first_token, Use use) const {
    // Tiles of 128 tokens or more start at multiples of 64.
    const u32 skipped = kTokens < 128 ? first_token % 4 : 0;
    const u32 blocks = warp_id() * code_bytes, records = held(kTiles * code_bytes + warp_id() * weight.record);
    const u32 scales = Fp8Codes::bytes() + (skipped + lane_id() % 4 * 2) * sizeof(float);
    use([&]<u32 kSets>(Sums (&sums)[kSets], u32 weights, u64 input, u32, auto look_ahead) {
      constexpr u32 kPartSets = kSets == 24 ? 8 : kSets == 32 ? 16 : kSets;
      Fragment operands[4];
      load(operands, weights + blocks, 0), load(operands + 2, weights + blocks, 1);
      const u32 rows = weight.record == RECORD_NONE ? power_of_two<0>().bits()
                                                    : record_values(shared_bytes(weights + records)).bits();
#pragma unroll
      for (u32 first = 0; first < kSets; first += kPartSets) {
        Sums part[kPartSets];
        const u64 tokens = input + first * 8 * Operand::kRowBytes / 16;
        if (kTakesTurns) wait_for_turn();
        begin_wgmma();
        wgmma_fp8<false>(part, operands[0], tokens);
#pragma unroll
        for (u32 k = 1; k < 4; ++k) wgmma_fp8<true>(part, operands[k], input_operand<kTokens>(tokens, k));
        commit_wgmma();
        if (kTakesTurns) pass_turn();
        if (first + kPartSets == kSets) look_ahead();
        wait_for_wgmma<0>();
        pin_sums(part);
#pragma unroll
        for (u32 set = 0; set < kPartSets; ++set) {
          add_scaled(sums[first + set], part[set], rows, shared_bytes(weights + scales + (first + set) * 32));
        }
        pin_sums(sums);
      }
    });
  }

  MIR_DEVICE static void add_scaled(Sums& sums, const Sums& part, u32 rows, const uint8_t* scales) {
    const float* two = reinterpret_cast<const float*>(scales);
    const float2 tokens = kTokens < 128 ? float2{two[0], two[1]} : *reinterpret_cast<const float2*>(two);
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
      sums[i] = fmaf(part[i], (i < 2 ? low_bf16(rows) : high_bf16(rows)) * (i % 2 ? tokens.y : tokens.x), sums[i]);
    }
  }
};

MIR_WARPGROUP_KERNELS(warpgroup_whole_rows, WholeRows, 128)
MIR_WARPGROUP_KERNELS(warpgroup_scaled_steps, ScaledSteps, 168)
