// The warpgroup product on row-major BF16 weights, which tensor cores read from shared memory.
#include "warpgroup.cuh"

using namespace warpgroup;

template <u32 kTokens>
struct Bf16Weights : AnyWeights {
  static constexpr u32 kColumns = 64, kInputColumns = kColumns;

  MIR_DEVICE static u32 bytes() { return kFeatures * Operand::kRowBytes; }

  MIR_DEVICE void fetch(u32 target, u32 first_row, u32 step, Barrier& filled, u64 policy) const {
    const Box box(p.weight_boxes, first_row, kFeatures);
    filled.arrive_expecting(box.rows * Operand::kRowBytes);
    load_box(target, box.map, step * kColumns, first_row, filled, policy);
  }

  // A multiplier issues one step's products, and returns when the previous step's are done.
  template <class Use>
  MIR_DEVICE void with_multiplier(u32, Use use) const {
    use([offset = warp_id() / 4 * (bytes() / 2)](auto& sums, u32 weights, u64 input, u32, auto look_ahead) {
      begin_wgmma();
#pragma unroll
      for (u32 k = 0; k < kColumns / 16; ++k) {
        wgmma(sums, describe_operand(Operand{weights + offset}, k), input_operand<kTokens>(input, k));
      }
      commit_wgmma();
      look_ahead();
      wait_for_wgmma<1>();
    });
  }
};

MIR_WARPGROUP_KERNELS(warpgroup_bf16, Bf16Weights, 96)
