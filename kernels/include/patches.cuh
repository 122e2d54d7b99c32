// Divides a product's output into patches, one for each turn of a block.
#pragma once

#include "epilogue.cuh"

struct Patch {
  // In a bank of experts, a feature's weight row lies that expert's rows further on.
  u32 first_feature, first_weight_row;
  u32 first_token, end_token;

  MIR_DEVICE u32 tokens() const { return end_token - first_token; }

  // The lane's pair among the 16 features from `offset` on.
  MIR_DEVICE FeaturePair feature_pair(const Product& product, u32 offset) const {
    FeaturePair pair(product, first_feature + offset, lane_id() / 4, end_token);
    pair.use_rows(product.weight, first_weight_row + offset + lane_id() / 4);
    return pair;
  }
};

// A regular output after each 8 x 8 sums are transposed, when a lane has two neighbouring features of one token.
class TransposedOutput {
 public:
  // For the warp's 16 features from `offset` on.
  MIR_DEVICE TransposedOutput(const Epilogue& epilogue, const Patch& patch, u32 offset)
      : epilogue_(epilogue),
        column_((patch.first_feature + offset >> (epilogue.gating == GATING_FUSED)) + lane_id() % 4 * 2),
        token_(patch.first_token + lane_id() / 4),
        end_token_(patch.end_token),
        first_(static_cast<bf16*>(epilogue.output) + u64(token_) * epilogue.output_stride + column_) {}

  // Both are about the first (0) or second (1) eight features, in a set of eight tokens.
  MIR_DEVICE bool has(u32 set, u32 half) const {
    return token_ + set * 8 < end_token_ && column_ + half * 8 < epilogue_.output_features;
  }

  MIR_DEVICE u32* at(u32 set, u32 half) const {
    return reinterpret_cast<u32*>(first_ + u64(set * 8) * epilogue_.output_stride + half * 8);
  }

 private:
  const Epilogue& epilogue_;
  u32 column_, token_, end_token_;
  bf16* first_;
};

// With groups of experts, it reads what an earlier kernel wrote.
template <u32 kFeatures, u32 kTokens>
struct Patches {
  const Product& product;
  // Runs of this many patches have the same tokens and neighbouring features.
  u32 run = 1;
  // Those of a patch, without groups.
  u32 tokens = kTokens;
  u32 feature_runs = ceil_div(product.weight.features, kFeatures * run);
  u32 token_tiles = product.groups == nullptr ? ceil_div(product.epilogue.rows, tokens) : *product.group_count;

  MIR_DEVICE u32 count() const { return feature_runs * run * token_tiles; }

  MIR_DEVICE Patch operator[](u32 index) const {
    const TileIndex tile = banded_tile(index / run, feature_runs, token_tiles);
    const u32 feature = (tile.feature * run + index % run) * kFeatures;
    const u32 first = tile.token * tokens;
    if (product.groups == nullptr) return {feature, feature, first, min(first + tokens, product.epilogue.rows)};
    const Group group = product.groups[tile.token];
    return {feature, group.expert * product.weight.matrix_rows + feature, group.first_row,
            group.first_row + group.rows};
  }
};
