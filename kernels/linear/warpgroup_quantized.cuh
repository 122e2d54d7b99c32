// The warpgroup product on quantized weights, which reach the tensor cores through registers.
#pragma once

#include "quantized.cuh"
#include "warpgroup.cuh"

namespace warpgroup {

// A stage has the blocks of each consumer warp, and then each one's records.
template <class Formats, u32 kColumns>
struct QuantizedStages : AnyWeights {
  static constexpr u32 kTiles = kFeatures / 16, kInputColumns = kColumns;

  Matrix weight = with_known_width<Formats>(p.product.weight);
  u32 code_bytes = kColumns / kBlockColumns * block_bytes(weight);

  MIR_DEVICE u32 bytes() const { return kTiles * (code_bytes + record_bytes(weight, kColumns)); }

  // Both maps have a row for each tile of 16 features, and count in 64-bit words. Their boxes
  // have too few rows for a last one to matter.
  MIR_DEVICE void fetch(u32 target, u32 first_row, u32 step, Barrier& filled, u64 policy) const {
    filled.arrive_expecting(bytes());
    load_box(target, p.weight_boxes.whole, step * (code_bytes / 8), first_row / 16, filled, policy);
    if (weight.record == RECORD_NONE) return;
    const u32 group = step * kColumns >> weight.group_shift;
    load_box(target + kTiles * code_bytes, p.record_map, group * (u32(weight.record) / 8), first_row / 16, filled,
             policy);
  }
};

// Formats of one width come in twos, and the others in fours. Unpacking takes as long as a product of 128 tokens.
template <class Formats>
struct WidthsOf {
  using Widths = std::conditional_t<Formats::kBits == 0, TokenWidths<256>, TokenWidths<128, 192, 224, 256>>;
};

// A lone format has room for more, which suits the experts of a prompt: those have any number of tokens.
template <class Format>
struct WidthsOf<OneFormat<Format>> {
  using Widths = TokenWidths<128, 144, 160, 176, 192, 208, 224, 256>;
};

// A step costs both sides a few hundred cycles of waits and copies, in which 64 columns of 4 to 6 bits would
// have arrived.
template <class Formats, u32 kTokens, u32 kColumns = Formats::kBits - 4 < 3 && kTokens < 256 ? 128 : 64>
struct QuantizedWeights : QuantizedStages<Formats, kColumns> {
  using Stages = QuantizedStages<Formats, kColumns>;
  using Stages::code_bytes, Stages::kTiles, Stages::weight;

  using Widths = typename WidthsOf<Formats>::Widths;

  // A multiplier unpacks each batch of operands while the batch before it is multiplied, and reads its codes sooner still.
  template <class Use>
  MIR_DEVICE void with_multiplier(u32, Use use) const {
    // A batch is half a step, unless two blocks share the registers and lack the room.
    constexpr u32 kBatch = kTokens > 64 || (kTokens < 64 && Formats::kBits == 4) ? kColumns / 32 : 2;
    const u32 blocks = warp_id() * code_bytes;
    const u32 records = held(kTiles * code_bytes + warp_id() * record_bytes(weight, kColumns));
    Formats::select(weight, [&]<class Format>(Format) {
      use([&](auto& sums, u32 weights, u64 input, u32 step, auto look_ahead) {
        Unpacker<Format> reader(weight, shared_bytes(weights + blocks), shared_bytes(weights + records), step * kColumns);
        typename Unpacker<Format>::Codes codes[kBatch];
#pragma unroll
        for (u32 k = 0; k < kBatch; ++k) codes[k] = reader.read(k);
#pragma unroll
        for (u32 first = 0; first < kColumns / 16; first += kBatch) {
          Fragment operands[kBatch];
#pragma unroll
          for (u32 k = 0; k < kBatch; ++k) {
            operands[k] = codes[k].unpacked();
            if (first + kBatch < kColumns / 16) codes[k] = reader.read(first + kBatch + k);
          }
#pragma unroll
          for (Fragment& operand : operands) pin_fragment(operand);
          if (first + kBatch == kColumns / 16) look_ahead();
          begin_wgmma();
#pragma unroll
          for (u32 k = 0; k < kBatch; ++k) wgmma(sums, operands[k], input_operand<kTokens>(input, first + k));
          commit_wgmma();
          wait_for_wgmma<1>();
        }
      });
    });
  }
};

}  // namespace warpgroup

// Every format of a kernel takes registers of its own for its operands, so a kernel has few.
#define MIR_QUANTIZED_WARPGROUP_KERNELS(NAME, FORMATS)                  \
  template <u32 kTokens>                                                \
  using Weights_##NAME = warpgroup::QuantizedWeights<FORMATS, kTokens>; \
  MIR_WARPGROUP_KERNELS(warpgroup_##NAME, Weights_##NAME, FORMATS::kBits == 4 ? 96 : 128)

// The commonest families give each of their two formats a widest tile, which is named after its groups.
#define MIR_WIDEST_KERNEL(NAME, FORMAT)                                           \
  template <u32 kTokens>                                                          \
  using Weights_##NAME = warpgroup::QuantizedWeights<OneFormat<FORMAT>, kTokens>; \
  MIR_WARPGROUP_KERNEL(warpgroup_##NAME, Weights_##NAME, 256, 168)

#define MIR_FOUR_BIT_WARPGROUP_KERNELS(NAME, FORMATS, GROUP, FORMAT, FORMAT_OF_32) \
  template <u32 kTokens>                                                           \
  using Weights_##NAME = warpgroup::QuantizedWeights<FORMATS, kTokens>;            \
  MIR_NARROW_WARPGROUP_KERNELS(warpgroup_##NAME, Weights_##NAME, 96)               \
  MIR_WIDEST_KERNEL(NAME##_g##GROUP, FORMAT)                                       \
  MIR_WIDEST_KERNEL(NAME##_g32, FORMAT_OF_32)
