// What a vision tower needs beside the operations of a decoder. Patches are in reading order.
#include "row.cuh"

// A block takes one patch: its pixels in [-1, 1], and the sum of its two position embeddings.
extern "C" __global__ void __launch_bounds__(kThreads) cut_patches(const __grid_constant__ CutParams p) {
  release_next_kernel();
  wait_for_previous_kernel();
  const u32 column = blockIdx.x % p.columns, row = blockIdx.x / p.columns, line = 3 * p.patch_size;
  const u64 stride = u64(p.columns) * line;
  const uint8_t* corner = p.pixels + row * p.patch_size * stride + column * line;
  const auto patch = row_of(p.patches, blockIdx.x, line * p.patch_size);
  for (u32 i = threadIdx.x; i < patch.count; i += kThreads) {
    patch.values[i] = bf16(corner[i / line * stride + i % line] * (2.0f / 255) - 1);
  }
  for_each_chunk(p.features, [&](u32 first) {
    const Chunk across = row_of(p.column_embeddings, column, p.features).load(first);
    const Chunk down = row_of(p.row_embeddings, row, p.features).load(first);
    row_of(p.positions, blockIdx.x, p.features).store(first, Chunk::of([&](int i) { return across[i] + down[i]; }));
  });
}

// Four lanes share a head. Heads are small, so whole warps would mostly idle.
constexpr u32 kHeadLanes = 4, kMaxPairs = 256;

// A block norms and rotates the heads of one patch in place. Each half of a head has its own pairs:
// the first turns with the patch's column, and the second with its row.
extern "C" __global__ void __launch_bounds__(kThreads) rotate_grid(const __grid_constant__ GridRotationParams p) {
  __shared__ float2 turns[kMaxPairs];
  const Heads& heads = p.heads;
  const u32 quarter = p.head_size / 4, turned_heads = heads.query_heads + p.kv_heads;
  for (u32 pair = threadIdx.x; pair < 2 * quarter; pair += kThreads) {
    const u32 position = pair < quarter ? blockIdx.x % p.columns : blockIdx.x / p.columns;
    const float angle = reduce_angle(position * heads.rotation.frequencies[pair % quarter]);
    turns[pair] = {__cosf(angle) * heads.rotation.amplitude, __sinf(angle) * heads.rotation.amplitude};
  }
  __syncthreads();
  release_next_kernel();
  wait_for_previous_kernel();

  for (u32 done = 0; done < turned_heads + p.kv_heads; done += kThreads / kHeadLanes) {
    const u32 head = done + threadIdx.x / kHeadLanes, lane = threadIdx.x % kHeadLanes;
    const u32 size = head < turned_heads + p.kv_heads ? p.head_size : 0;
    bf16* values = heads.queries + u64(blockIdx.x) * heads.query_stride + head * p.head_size;
    float squares = 0;
    for (u32 i = lane * 8; i < size; i += kHeadLanes * 8) squares += Chunk::load(values + i).sum_of_squares();
    squares = lanes_sum<1, kHeadLanes / 2>(squares);
    __syncwarp();

    const bool is_value = head >= turned_heads;
    const Norm norm = is_value                   ? Norm{nullptr, 0, heads.value_epsilon}
                      : head < heads.query_heads ? heads.query_norm
                                                 : heads.key_norm;
    const bool is_normed = is_value ? norm.epsilon >= 0 : norm.weight != nullptr;
    const float factor = is_normed ? inverse_rms(squares, p.head_size, norm) : 1;
    // A quarter of a head is an even number of elements, so each word holds two of its neighbours.
    auto normed = [&](u32 i) {
      const u32 word = *reinterpret_cast<const u32*>(values + i);
      float2 two = {low_bf16(word) * factor, high_bf16(word) * factor};
      if (norm.weight == nullptr) return two;
      const u32 weights = *reinterpret_cast<const u32*>(norm.weight + i);
      return float2{two.x * (low_bf16(weights) + norm.offset), two.y * (high_bf16(weights) + norm.offset)};
    };
    for (u32 pair = 2 * lane; pair < size / 2; pair += 2 * kHeadLanes) {
      const u32 low = pair < quarter ? pair : pair + quarter, high = low + quarter;
      const float2 x = normed(low), y = normed(high);
      const float2 a = is_value ? float2{1, 0} : turns[pair], b = is_value ? a : turns[pair + 1];
      *reinterpret_cast<u32*>(values + low) = pack_bf16(x.x * a.x - y.x * a.y, x.y * b.x - y.y * b.y);
      *reinterpret_cast<u32*>(values + high) = pack_bf16(y.x * a.x + x.x * a.y, y.y * b.x + x.y * b.y);
    }
  }
}

// A block takes one square of patches. The bias cancels large values, so nothing is rounded before it.
extern "C" __global__ void __launch_bounds__(kThreads) pool_patches(const __grid_constant__ PoolParams p) {
  release_next_kernel();
  wait_for_previous_kernel();
  const u32 squares_across = p.columns / p.size;
  const u32 corner = (blockIdx.x / squares_across * p.columns + blockIdx.x % squares_across) * p.size;
  for (u32 feature = threadIdx.x; feature < p.features; feature += kThreads) {
    float sum = 0;
    for (u32 i = 0; i < p.size * p.size; ++i) {
      sum += float(row_of(p.input, corner + i / p.size * p.columns + i % p.size, p.features).values[feature]);
    }
    const float value = p.bias == nullptr ? sum * p.factor : (sum * p.factor - p.bias[feature]) * p.scale[feature];
    row_of(p.output, blockIdx.x, p.features).values[feature] = bf16(value);
  }
}
