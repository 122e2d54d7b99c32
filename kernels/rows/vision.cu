// What a vision tower needs beside the operations of a decoder. Patches are in reading order.
#include "params/vision.h"
#include "row.cuh"

// Where one of `count` patches lies along a table's side: after this row, and by this share of a row.
struct Between {
  u32 low, high;
  float share;

  MIR_DEVICE Between(u32 index, u32 count, u32 side) {
    const float place = float(index) * (side - 1) / max(count - 1, 1);
    low = min(u32(place), side - 1), high = min(low + 1, side - 1), share = place - low;
  }
};

MIR_DEVICE Chunk embed_place(const CutParams& p, u32 column, u32 row, u32 first) {
  auto load = [&](u32 table, u32 index) { return row_of(p.tables[table], index, p.features).load(first); };
  if (p.tables[1] != nullptr) {
    const Chunk across = load(0, column), down = load(1, row);
    return Chunk::of([&](int i) { return across[i] + down[i]; });
  }
  const u32 side = p.table_side;
  const Between x(column, p.columns, side), y(row, gridDim.x / p.columns, side);
  const Chunk a = load(0, y.low * side + x.low), b = load(0, y.low * side + x.high);
  const Chunk c = load(0, y.high * side + x.low), d = load(0, y.high * side + x.high);
  auto mix = [](float low, float high, float share) { return low + (high - low) * share; };
  return Chunk::of([&](int i) { return mix(mix(a[i], b[i], x.share), mix(c[i], d[i], x.share), y.share); });
}

// A block takes one patch: its pixels as numbers, and the embedding of its place.
extern "C" __global__ void __launch_bounds__(kThreads) cut_patches(const __grid_constant__ CutParams p) {
  release_next_kernel();
  wait_for_previous_kernel();
  const u32 column = blockIdx.x % p.columns, row = blockIdx.x / p.columns, size = p.patch_size;
  const u32 plane = p.frames * size * size;
  const u64 stride = u64(p.columns) * size * 3;
  const uint8_t* corner = p.pixels + row * size * stride + column * size * 3;
  const auto patch = row_of(p.patches, blockIdx.x, 3 * plane);
  for (u32 i = threadIdx.x; i < patch.count; i += kThreads) {
    const u32 channel = p.is_planar ? i / plane : i % 3, pixel = p.is_planar ? i : i / 3;
    const float byte = corner[pixel / size % size * stride + pixel % size * 3 + channel];
    patch.values[i] = bf16(byte * p.factors[channel] + p.offsets[channel]);
  }
  const auto position = row_of(p.positions, blockIdx.x, p.features);
  for_each_chunk(p.features, [&](u32 first) { position.store(first, embed_place(p, column, row, first)); });
}

// A block takes one patch.
extern "C" __global__ void __launch_bounds__(kThreads) layer_norm(const __grid_constant__ LayerNormParams p) {
  release_next_kernel();
  wait_for_previous_kernel();
  const HeldRow input(p.input, blockIdx.x, p.features);
  auto sum_of = [&](auto term) {
    float sum = 0;
    for_each_chunk(p.features, [&](u32 first) {
      const Chunk chunk = input.load(first);
#pragma unroll
      for (u32 i = 0; i < 8; ++i) sum += first + i < p.features ? term(chunk[i]) : 0;
    });
    return sum;
  };
  const float mean = block_sum<0>(sum_of([](float x) { return x; })) / p.features;
  const float squares = block_sum<1>(sum_of([&](float x) { return (x - mean) * (x - mean); }));
  const float factor = rsqrtf(squares / p.features + p.epsilon);

  const u32 column = blockIdx.x % p.columns, row = blockIdx.x / p.columns;
  const u32 square = row / p.size * (p.columns / p.size) + column / p.size;
  const auto output = row_of(p.output, (square * p.size + row % p.size) * p.size + column % p.size, p.features);
  for_each_chunk(p.features, [&](u32 first) {
    const Chunk chunk = input.load(first);
    auto normed = [&](u32 i, u32 feature) { return (chunk[i] - mean) * factor * p.weight[feature] + p.bias[feature]; };
    output.store(first, Chunk::of([&](u32 i) { return normed(i, min(first + i, p.features - 1)); }));
  });
}

// A block takes one row, in place.
extern "C" __global__ void __launch_bounds__(kThreads) gelu_rows(const __grid_constant__ GeluParams p) {
  release_next_kernel();
  wait_for_previous_kernel();
  const auto row = row_of(p.values, blockIdx.x, p.features);
  auto share = [&](float x) { return p.is_exact ? normcdff(x) : sigmoid(x * (1.5957691216f + 0.0713548163f * x * x)); };
  for_each_chunk(p.features, [&](u32 first) {
    const Chunk chunk = row.load(first);
    row.store(first, Chunk::of([&](int i) { return chunk[i] * share(chunk[i]); }));
  });
}

// Four lanes share a head. Heads are small, so whole warps would mostly idle.
constexpr u32 kHeadLanes = 4, kMaxPairs = 256;

// A block norms and rotates the heads of one patch in place. Where each half of a head has its own
// pairs, the first turn with the patch's column and the others with its row. In a whole head, the row
// comes first.
extern "C" __global__ void __launch_bounds__(kThreads) rotate_grid(const __grid_constant__ GridRotationParams p) {
  __shared__ float2 turns[kMaxPairs];
  const Heads& heads = p.heads;
  const u32 quarter = p.head_size / 4, turned_heads = heads.query_heads + p.kv_heads;
  for (u32 pair = threadIdx.x; pair < 2 * quarter; pair += kThreads) {
    const u32 position = (pair < quarter) != bool(p.is_whole) ? blockIdx.x % p.columns : blockIdx.x / p.columns;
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
      const u32 low = p.is_whole || pair < quarter ? pair : pair + quarter, high = low + (p.is_whole ? 2 : 1) * quarter;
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
