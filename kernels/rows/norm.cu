// RMS norms, with a block for each row.
#include "norm.cuh"
#include "params/rows.h"

// Without a norm's weight, it only puts features in order.
extern "C" __global__ void __launch_bounds__(kMaxNormThreads) rms_norm(const __grid_constant__ NormParams p) {
  if (blockIdx.x == 0) prefetch_vector(p.norm.weight, p.features);
  release_next_kernel();
  wait_for_previous_kernel();
  RowNorm norm(p.norm, p.features);
  const Row<bf16> output{p.output + u64(blockIdx.x) * p.output_stride, p.features};
  norm.normalize(p.input, blockIdx.x, p.order, [&](u32 first, const Chunk& chunk) { output.store(first, chunk); });
}

// The blocks along y take one part each.
extern "C" __global__ void __launch_bounds__(kMaxNormThreads) norm_parts(const __grid_constant__ NormPartsParams p) {
  const u32 features = p.features[blockIdx.y];
  RowNorm norm(p.norms[blockIdx.y], features);
  release_next_kernel();
  wait_for_previous_kernel();
  if (norm.is_none()) return;
  const Row<bf16> part{p.rows + u64(blockIdx.x) * p.stride + blockIdx.y * p.features[0], features};
  norm.normalize(HeldRow(part.values, 0, features), [&](u32 first, const Chunk& chunk) { part.store(first, chunk); });
}

// A warp takes one part of one row.
extern "C" __global__ void __launch_bounds__(kThreads) deal_parts(const __grid_constant__ DealParams p) {
  release_next_kernel();
  wait_for_previous_kernel();
  const u32 index = blockIdx.x * (kThreads / 32) + warp_id(), features = p.features;
  if (index >= p.rows * p.parts) return;
  const auto projected = row_of(p.projected, index, features), added = row_of(p.added, index, features);
  float squares = 0;
  for (u32 first = lane_id() * 8; first < features; first += 32 * 8) squares += projected.load(first).sum_of_squares();
  const float factor = inverse_rms(lanes_sum(squares), features, p.norm);
  const auto output = row_of(p.output, index % p.parts * p.rows + index / p.parts, features);
  for (u32 first = lane_id() * 8; first < features; first += 32 * 8) {
    const Chunk x = projected.load(first), y = added.load(first), weights = row_of(p.norm.weight, 0, features).load(first);
    output.store(first, Chunk::of([&](int i) { return (x[i] * factor * (weights[i] + p.norm.offset) + y[i]) * p.scale; }));
  }
}

// Up to four norms in one launch, since a launch takes longer than all their sums.
extern "C" __global__ void __launch_bounds__(kMaxNormThreads, 2) join_residual(const __grid_constant__ JoinParams p) {
  const u32 row = blockIdx.x, features = p.features;
  if (row == 0) {
    prefetch_vector(p.parts[0].norm.weight, features), prefetch_vector(p.parts[1].norm.weight, features);
    prefetch_vector(p.norm.weight, features), prefetch_vector(p.normed.norm.weight, features);
  }
  release_next_kernel();
  wait_for_previous_kernel();
  RowNorm left_norm(p.parts[0].norm, features), right_norm(p.parts[1].norm, features);
  RowNorm norm(p.norm, features), next_norm(p.normed.norm, features);
  const HeldRow left(p.parts[0].values, row, features), right(p.parts[1].values, row, features);
  HeldRow residual(p.residual, row, features);

  left_norm.measure<0>([&](u32 first) { return left.load(first); });
  right_norm.measure<1>([&](u32 first) { return right.load(first); });
  auto sum = [&](u32 first) {
    const Chunk a = left_norm.apply(left.load(first), first), b = right_norm.apply(right.load(first), first);
    return Chunk::of([&](int i) { return a[i] + b[i]; });
  };
  norm.measure<2>(sum);
  for_each_chunk(features, [&](u32 first) {
    const Chunk old = residual.load(first), added = norm.apply(sum(first), first);
    const Chunk result = Chunk::of([&](int i) { return (old[i] + added[i]) * p.scale; });
    row_of(p.residual, row, features).store(first, result), residual.update(first, result);
  });
  if (next_norm.is_none()) return;

  const auto normed = row_of(p.normed.output, row, features);
  next_norm.normalize<3>(residual, [&](u32 first, const Chunk& chunk) { normed.store(first, chunk); });
}
