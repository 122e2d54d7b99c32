// Kernels that give one block to each row: embedding, RMS norm, and placing a weight's rows.
#include "device.cuh"

constexpr u32 kThreads = 256;

// A row that is read and written 8 elements at a time, whatever its length and alignment.
template <class Element>
struct Row {
  Element* values;
  u32 count;

  MIR_DEVICE bool has_whole_chunks() const { return count % 8 == 0 && are_aligned(values); }

  MIR_DEVICE Chunk load(u32 first) const {
    if (has_whole_chunks()) return Chunk::load(values + first);
    return Chunk::of([&](u32 i) { return first + i < count ? float(values[first + i]) : 0.0f; });
  }

  MIR_DEVICE void store(u32 first, const Chunk& chunk) const {
    if (has_whole_chunks()) return chunk.store(values + first);
#pragma unroll
    for (u32 i = 0; i < 8; ++i) {
      if (first + i < count) values[first + i] = __ushort_as_bfloat16(chunk.bits(i));
    }
  }
};

template <class Element>
MIR_DEVICE Row<Element> row_of(Element* matrix, u32 row, u32 columns) {
  return {matrix + u64(row) * columns, columns};
}

template <class Visit>
MIR_DEVICE void for_each_chunk(u32 count, Visit visit) {
#pragma unroll 2
  for (u32 first = threadIdx.x * 8; first < count; first += kThreads * 8) visit(first);
}

// A token that is no row of the table gives NaN, which the sampler reports for that row alone.
extern "C" __global__ void __launch_bounds__(kThreads) embed(const __grid_constant__ EmbeddingParams p) {
  constexpr u32 kSampledBit = 1u << 31;
  release_next_kernel();
  wait_for_previous_kernel();
  u32 token = p.tokens[blockIdx.x];
  if (token >= kSampledBit && token - kSampledBit < p.sampled_count) token = p.sampled[token - kSampledBit];
  const bool is_known = token < p.vocabulary;
  if (!is_known && token != kNoToken && threadIdx.x == 0) raise_fault(p.fault, Fault::Token, token);

  const auto source = row_of(p.table, is_known ? token : 0, p.features);
  const auto target = row_of(p.output, blockIdx.x, p.features);
  const float scale = is_known ? p.scale : NAN;
  for_each_chunk(p.features, [&](u32 first) {
    const Chunk values = source.load(first);
    target.store(first, Chunk::of([&](int i) { return values[i] * scale; }));
  });
}

MIR_DEVICE float block_sum(float value) {
  __shared__ float warp_sums[kThreads / 32];
  value = lanes_sum(value);
  if (lane_id() == 0) warp_sums[threadIdx.x / 32] = value;
  __syncthreads();
  return lanes_sum<1, kThreads / 64>(warp_sums[lane_id() % (kThreads / 32)]);
}

extern "C" __global__ void __launch_bounds__(kThreads) rms_norm(const __grid_constant__ NormParams p) {
  if (blockIdx.x == 0) prefetch_vector(p.norm.weight, p.features);
  release_next_kernel();
  wait_for_previous_kernel();
  const auto input = row_of(p.input, blockIdx.x, p.features), weight = row_of(p.norm.weight, 0, p.features);
  const auto output = row_of(p.output, blockIdx.x, p.features);

  float squares = 0;
  for_each_chunk(p.features, [&](u32 first) { squares += input.load(first).sum_of_squares(); });
  const float factor = inverse_rms(block_sum(squares), p.features, p.norm);
  for_each_chunk(p.features, [&](u32 first) {
    const Chunk values = input.load(first), weights = weight.load(first);
    const Chunk old = p.accumulate ? output.load(first) : Chunk{};
    output.store(first, Chunk::of([&](int i) { return old[i] + values[i] * factor * (weights[i] + p.norm.offset); }));
  });
}

extern "C" __global__ void __launch_bounds__(kThreads) place_rows(const __grid_constant__ PlaceParams p) {
  const u32 row = p.first_row + blockIdx.x;
  const auto source = row_of(p.source, blockIdx.x, p.columns);
  const auto target = row_of(p.target, p.is_gated ? gated_row(row, p.half) : row, p.columns);
  for_each_chunk(p.columns, [&](u32 first) { target.store(first, source.load(first)); });
}
