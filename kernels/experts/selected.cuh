// The product of one row by the experts that its token selected. A team of blocks serves a token.
#pragma once

#include "../linear/vector.cuh"
#include "assignments.cuh"
#include "ranking.cuh"

template <u32 kBlockWarps, bool kIsWeighed>
struct SelectedWork {
  static constexpr u32 kWarps = kBlockWarps, kRows = 1;
  static constexpr bool kIsRouted = true;

  struct Choice {
    u32 first_row;
    float weight;
  };

  const VectorParams& p;
  u32 slice_columns;
  u32 token = blockIdx.x / p.team, first_tile = blockIdx.x % p.team, selections = p.assignments.selections;

  MIR_DEVICE static Choice& choice(u32 slot) {
    __shared__ Choice choices[kMaxSelections];
    return choices[slot];
  }

  // The experts take turns at tiles or at slices: these give a number's round, and whose turn it is.
  MIR_DEVICE u32 round_of(u32 number) const { return __umulhi(2 * number, p.selections_inverse); }
  MIR_DEVICE u32 slot_of(u32 number) const { return number - round_of(number) * selections; }

  MIR_DEVICE void start(auto fetch) const {
    if (kIsWeighed && p.route.expert_scales != nullptr && threadIdx.x < p.route.experts)
      prefetch_to_l1(p.route.expert_scales + threadIdx.x);
    // Every block ranks the experts sooner than a launch of its own could.
    __shared__ uint4 keys[(kWarps + 2) * 8];
    const bool ranks = p.route.logits != nullptr;
    Ranking ranking(p.route, token);
    if (ranks) ranking.rank(keys);
    if (ranks && ranking.is_selected()) choice(ranking.place()).first_row = ranking.expert() * p.product.weight.matrix_rows;
    if (!ranks) read_choices();
    __syncthreads();
    fetch();
    if (!kIsWeighed || !ranks) return;
    const float weight = ranking.weigh(first_tile == 0);
    if (ranking.is_selected()) choice(ranking.place()).weight = weight;
    __syncthreads();
  }

  MIR_DEVICE void read_choices() const {
    if (threadIdx.x >= selections) return;
    const u32 assignment = token * selections + threadIdx.x;
    choice(threadIdx.x) = {expert_of(p.assignments, assignment) * p.product.weight.matrix_rows,
                           kIsWeighed ? __ldcg(p.assignments.weights + assignment) : 1};
  }
};

// Multiplies the token's row by each of its experts, into a row for each assignment. The experts take
// turns tile by tile, so tokens that share one read it together, and all but one from the L2 cache.
template <u32 kBlockWarps = 8>
struct ProjectWork : SelectedWork<kBlockWarps, false> {
  using Base = SelectedWork<kBlockWarps, false>;
  using Base::choice, Base::p, Base::round_of, Base::selections, Base::slice_columns, Base::slot_of, Base::token;

  MIR_DEVICE vector::Place place(u32 tile, u32 slice) const {
    return {choice(slot_of(tile)).first_row + round_of(tile) * 16, slice * slice_columns};
  }

  MIR_DEVICE const bf16* input(u32) const { return p.product.input + u64(token) * p.product.weight.columns; }
  MIR_DEVICE float2 factors(u32, vector::Place) const { return {1, 1}; }
  MIR_DEVICE void prefetch(vector::Place) const {}
  MIR_DEVICE u32 first_output_row(u32 tile) const { return token * selections + slot_of(tile); }

  MIR_DEVICE FeaturePair feature_pair(u32 tile, u32 feature) const {
    FeaturePair pair(p.product, round_of(tile) * 16, feature, p.product.epilogue.rows);
    pair.use_rows(p.product.weight, place(tile, 0).first_row + feature);
    return pair;
  }
};

// Multiplies each assignment's row by its expert, and adds the results with their routing weights.
// That is one product over the experts' slices, which they give in turn. It has no norm.
struct ReduceWork : SelectedWork<8, true> {
  MIR_DEVICE vector::Place place(u32 tile, u32 slice) const {
    return {choice(slot_of(slice)).first_row + tile * 16, round_of(slice) * slice_columns};
  }

  MIR_DEVICE const bf16* input(u32 slice) const {
    return p.product.input + u64(token * selections + slot_of(slice)) * p.product.weight.columns;
  }

  MIR_DEVICE float2 factors(u32 slice, vector::Place place) const {
    const float* row_scales = p.product.epilogue.row_scales;
    const float2 scales = row_scales == nullptr ? float2{1, 1} : two_rows(row_scales, place.first_row + lane_id() / 4);
    const float weight = choice(slot_of(slice)).weight;
    return {weight * scales.x, weight * scales.y};
  }

  // Each slice has scales of its own, and would otherwise wait for memory a second time.
  MIR_DEVICE void prefetch(vector::Place place) const {
    const float* row_scales = p.product.epilogue.row_scales;
    if (row_scales != nullptr) prefetch_to_l1(row_scales + place.first_row + lane_id() / 2);
  }

  MIR_DEVICE u32 first_output_row(u32) const { return token; }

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
