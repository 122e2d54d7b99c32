// The streaming product on row-major BF16 weights.
#include "streaming.cuh"

struct Bf16Slices : streaming::RowMajorSlices<2> {
  MIR_DEVICE void multiply(Sums& sums, u32 stage, u32 operands, u32, u32) const {
    streaming::multiply_steps<4>(sums, operands, [&](u32 step) { return Tile{stage}.load_a(0, step); });
  }
};

// 64 registers a thread leave room for the kernels before and after this one.
extern "C" __global__ void __launch_bounds__(streaming::kThreads, 4)
    streaming_bf16(const __grid_constant__ StreamingParams p) {
  streaming::multiply<Bf16Slices>(p);
}
