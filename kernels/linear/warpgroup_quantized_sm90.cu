// The warpgroup product on quantized weights, which reach the tensor cores through registers.
#include "quantized.cuh"
#include "warpgroup.cuh"

using namespace warpgroup;

// A stage has one block for each consumer warp, and then each one's records.
template <class Formats>
struct QuantizedWeights {
  static constexpr u32 kTiles = kFeatures / 16;

  const WarpgroupParams& p;
  const Matrix& weight = p.product.weight;

  MIR_DEVICE u32 bytes() const { return kTiles * (block_bytes(weight) + record_bytes(weight, kColumns)); }

  // Both maps have a row for each tile of 16 features, and count in 32-bit words.
  MIR_DEVICE void fetch(u32 target, u32 first_row, u32 step, Barrier& filled) const {
    load_box(target, p.weight_map, step * (block_bytes(weight) / 4), first_row / 16, filled);
    if (weight.record == RECORD_NONE) return;
    const u32 group = step * kColumns >> weight.group_shift;
    load_box(target + kTiles * block_bytes(weight), p.record_map, group * (weight.record / 4), first_row / 16, filled);
  }

  // A multiplier unpacks each half of a step while the half before it is multiplied.
  template <class Use>
  MIR_DEVICE void with_multiplier(Use use) const {
    const u32 block = warp_id() * block_bytes(weight);
    const u32 records = kTiles * block_bytes(weight) + warp_id() * record_bytes(weight, kColumns);
    Formats::select(weight, [&]<class Format>(Format) {
      use([&](auto& sums, u32 weights, Operand input) {
        Unpacker<Format> unpack(weight, shared_bytes(weights + block), shared_bytes(weights + records));
#pragma unroll
        for (u32 k = 0; k < kColumns / 16; k += 2) {
          Fragment first = unpack(k), second = unpack(k + 1);
          pin_fragment(first), pin_fragment(second);
          begin_wgmma();
          wgmma(sums, first, describe_operand(input, k));
          wgmma(sums, second, describe_operand(input, k + 1));
          commit_wgmma();
          wait_for_wgmma<1>();
        }
      });
    });
  }
};

// Every format of a kernel takes registers of its own for its operands, so a kernel has few.
MIR_WARPGROUP_KERNELS(warpgroup_4bit, QuantizedWeights<FourBitFormats>)
MIR_WARPGROUP_KERNELS(warpgroup_8bit, QuantizedWeights<EightBitFormats>)
MIR_WARPGROUP_KERNELS(warpgroup_other, QuantizedWeights<OtherFormats>)
