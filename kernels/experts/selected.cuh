// The streaming product on the experts that one token selected. A team of blocks serves a token.
#pragma once

#include "../linear/streaming.cuh"
#include "assignments.cuh"
#include "ranking.cuh"

template <u32 kBlockWarps, bool kIsWeighed>
struct SelectedWork {
  static constexpr u32 kWarps = kBlockWarps, rows = 1;

  struct Choice {
    u32 first_row;
    float weight;
  };

  const StreamingParams& p;
  u32 slice_columns;
  u32 token = blockIdx.x / p.team, selections = p.assignments.selections;

  MIR_DEVICE static Choice& choice(u32 slot) {
    __shared__ Choice choices[kMaxSelections];
    return choices[slot];
  }

  MIR_DEVICE void start() const {
    if (!p.product.is_routed_early) wait_for_previous_kernel();
    p.route.logits == nullptr ? read_choices() : make_choices();
    __syncthreads();
  }

  MIR_DEVICE void read_choices() const {
    if (threadIdx.x >= selections) return;
    const u32 assignment = token * selections + threadIdx.x;
    choice(threadIdx.x) = {expert_of(p.assignments, assignment) * p.product.weight.matrix_rows,
                           kIsWeighed ? __ldcg(p.assignments.weights + assignment) : 1};
  }

  // Memory idles until the experts are known, and every block ranks them sooner than a launch of its
  // own could. The rings are still empty.
  MIR_DEVICE void make_choices() const {
    extern __shared__ __align__(128) char memory[];
    const Ranking ranking(p.route, token, memory);
    const float weight = kIsWeighed ? ranking.weigh(blockIdx.x % p.team == 0) : 1;
    if (ranking.is_selected()) choice(ranking.place()) = {threadIdx.x * p.product.weight.matrix_rows, weight};
  }
};

// Multiplies the token's row by each of its experts, into a row for each assignment. The experts take
// turns tile by tile, so tokens that share one read it together, and all but one from the L2 cache.
template <u32 kBlockWarps = 8>
struct ProjectWork : SelectedWork<kBlockWarps, false> {
  using Base = SelectedWork<kBlockWarps, false>;
  using Base::choice, Base::p, Base::selections, Base::token;

  u32 columns = p.product.weight.columns, tiles = selections * ceil_div(p.product.weight.features, 16);

  MIR_DEVICE bool has_input(u32 column) const { return column < columns; }
  MIR_DEVICE const bf16* input(u32, u32 column) const { return p.product.input + u64(token) * columns + column; }

  MIR_DEVICE streaming::Place place(u32 tile, u32 column) const {
    return {choice(tile % selections).first_row + tile / selections * 16, column};
  }

  template <class Multiply>
  MIR_DEVICE void add(Sums& sums, u32, streaming::Place, Multiply multiply) const {
    multiply(sums);
  }

  MIR_DEVICE u32 output_row(u32 tile, u32) const { return token * selections + tile % selections; }

  MIR_DEVICE FeaturePair feature_pair(u32 tile, u32 feature) const {
    FeaturePair pair(p.product, tile / selections * 16, feature, p.product.epilogue.rows);
    pair.use_rows(p.product.weight, place(tile, 0).first_row + feature);
    return pair;
  }
};

// Multiplies each assignment's row by its expert, and adds the results with their routing weights.
// That is one product over the experts' columns side by side, each padded to whole slices.
struct ReduceWork : SelectedWork<8, true> {
  u32 expert_columns = ceil_div(p.product.weight.columns, slice_columns) * slice_columns;
  u32 columns = selections * expert_columns, tiles = ceil_div(p.product.weight.features, 16);

  MIR_DEVICE bool has_input(u32 column) const {
    return column < columns && column % expert_columns < p.product.weight.columns;
  }

  MIR_DEVICE const bf16* input(u32, u32 column) const {
    const u64 assignment = token * selections + column / expert_columns;
    return p.product.input + assignment * p.product.weight.columns + column % expert_columns;
  }

  MIR_DEVICE streaming::Place place(u32 tile, u32 column) const {
    return {choice(column / expert_columns).first_row + tile * 16, column % expert_columns};
  }

  template <class Multiply>
  MIR_DEVICE void add(Sums& sums, u32 column, streaming::Place place, Multiply multiply) const {
    const float* row_scales = p.product.epilogue.row_scales;
    const float2 scales = row_scales == nullptr ? float2{1, 1} : two_rows(row_scales, place.first_row + lane_id() / 4);
    Sums part = {};
    multiply(part);
    const float weight = choice(column / expert_columns).weight;
    sums[0] += part[0] * weight * scales.x, sums[2] += part[2] * weight * scales.y;
  }

  MIR_DEVICE u32 output_row(u32, u32) const { return token; }

  MIR_DEVICE FeaturePair feature_pair(u32 tile, u32 feature) const {
    FeaturePair pair(p.product, tile * 16, feature, p.product.epilogue.rows);
    if (p.product.epilogue.bias == nullptr) return pair;
    float2 total = {0, 0};
#pragma unroll 4
    for (u32 slot = 0; slot < selections; ++slot) {
      const float2 bias = two_rows(p.product.epilogue.bias, choice(slot).first_row + tile * 16 + feature);
      total.x += bias.x * choice(slot).weight, total.y += bias.y * choice(slot).weight;
    }
    pair.set_bias(total);
    return pair;
  }

  template <class T>
  MIR_DEVICE float2 two_rows(const T* list, u32 row) const {
    const u32 last = p.product.weight.rows - 1;
    return {float(list[min(row, last)]), float(list[min(row + 8, last)])};
  }
};
