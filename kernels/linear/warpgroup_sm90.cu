// The warpgroup product on row-major BF16 weights, which tensor cores read from shared memory.
#include "warpgroup.cuh"

using namespace warpgroup;

struct Bf16Weights {
  const WarpgroupParams& p;

  MIR_DEVICE static u32 bytes() { return kFeatures * Operand::kRowBytes; }

  MIR_DEVICE void fetch(u32 target, u32 first_row, u32 step, Barrier& filled) const {
    load_box(target, p.weight_map, step * kColumns, first_row, filled);
  }

  // A multiplier issues one step's products, and returns when the previous step's are done.
  template <class Use>
  MIR_DEVICE void with_multiplier(Use use) const {
    use([offset = warp_id() / 4 * (bytes() / 2)](auto& sums, u32 weights, Operand input) {
      begin_wgmma();
#pragma unroll
      for (u32 k = 0; k < kColumns / 16; ++k) {
        wgmma(sums, describe_operand(Operand{weights + offset}, k), describe_operand(input, k));
      }
      commit_wgmma();
      wait_for_wgmma<1>();
    });
  }
};

MIR_WARPGROUP_KERNELS(warpgroup_bf16, Bf16Weights)
