// The tiled product on quantized weights, which are unpacked on their way to shared memory.
#include "quantized.cuh"
#include "tiled_product.cuh"

// Each of the 8 warps unpacks one block.
struct QuantizedWeight {
  const Matrix& weight;

  __device__ __noinline__ void fetch(tiled::Tile target, u32 first_row, u32 column) const {
    const u32 row = first_row + threadIdx.x / 32 * 16;
    if (weight.format == FORMAT_ROW_MAJOR_MXFP8) {
      return store(target, [&](u32 step) { return unpack_from_memory(row, column + step * 16); });
    }
    // Tiles past the last repeat it. The epilogue drops their sums.
    const u32 tile = min(row, weight.rows - 1) / 16;
    const uint8_t* block = find_block(weight, tile, column);
    if (column + 2 * kBlockColumns < weight.columns) {
      prefetch_to_l2(block + 2 * block_bytes(weight) + lane_id() * block_bytes(weight) / 32);
    }
    with_format(weight, [&]<class Format>(Format) {
      store(target, Unpacker<Format>(weight, block, find_record(weight, tile, column)));
    });
  }

 private:
  MIR_DEVICE Fragment unpack_from_memory(u32 first_row, u32 first_column) const {
    return unpack_row_major(weight, first_row, first_column, [&](u32 row, u32 column) {
      const u64 index = u64(min(first_row + row, weight.rows - 1)) * weight.columns + first_column + column;
      return __ldg(static_cast<const uint16_t*>(weight.values) + index / 2);
    });
  }

  template <class Unpack>
  MIR_DEVICE static void store(tiled::Tile target, Unpack unpack) {
    const Fragment operands[4] = {unpack(0), unpack(1), unpack(2), unpack(3)};
#pragma unroll
    for (u32 i = 0; i < 16; ++i) {
      const u32 address = target.at(threadIdx.x / 32 * 16 + i % 2 * 8 + lane_id() / 4, i / 2) + lane_id() % 4 * 4;
      *static_cast<u32*>(__cvta_shared_to_generic(address)) = operands[i / 4].words[i % 4];
    }
  }
};

extern "C" __global__ void __launch_bounds__(tiled::kThreads, 2)
    tiled_quantized(const __grid_constant__ Product product) {
  tiled::multiply(product, QuantizedWeight{product.weight});
}
