// The streaming product on row-major BF16 weights.
#include "streaming.cuh"

// A slice is 16 features by 64 columns, so that each of its rows is one 128-byte cache line.
class Bf16Slices {
 public:
  static constexpr u32 kColumns = 64, kBytes = 16 * kColumns * 2;

  MIR_DEVICE explicit Bf16Slices(const Product& product) : product_(product) {}

  MIR_DEVICE void fetch(u32 stage, u32 tile, u32 first_column) const {
    const u32 chunk = lane_id() % 8, column = first_column + chunk * 8;
    const bool is_inside = column < product_.columns;
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
      const u32 row = i * 4 + lane_id() / 8;
      copy_async(Tile{stage}.at(row, chunk), at(tile * 16 + row, is_inside ? column : 0), is_inside);
    }
  }

  MIR_DEVICE void multiply(Sums& sums, u32 stage, u32 operands) const {
#pragma unroll
    for (u32 half = 0; half < 2; ++half) {
      const Fragment b = load_matrices(operands + half * 64);
      mma(sums, Tile{stage}.load_a(0, 2 * half), b, 0);
      mma(sums, Tile{stage}.load_a(0, 2 * half + 1), b, 1);
    }
  }

 private:
  using Tile = SharedTile<kColumns>;

  // Features past the last repeat it. The epilogue drops their sums.
  MIR_DEVICE const bf16* at(u32 feature, u32 column) const {
    return static_cast<const bf16*>(product_.weight) + u64(min(feature, product_.features - 1)) * product_.columns +
           column;
  }

  const Product& product_;
};

// 64 registers a thread leave room for the kernels before and after this one.
extern "C" __global__ void __launch_bounds__(streaming::kThreads, 4)
    streaming_bf16(const __grid_constant__ StreamingParams p) {
  streaming::multiply<Bf16Slices>(p);
}
