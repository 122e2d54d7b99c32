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

// With groups of experts, it reads what an earlier kernel wrote.
template <u32 kFeatures, u32 kTokens>
struct Patches {
  const Product& product;
  // Runs of this many patches have the same tokens and neighbouring features.
  u32 run = 1;
  u32 feature_runs = ceil_div(product.weight.features, kFeatures * run);
  u32 token_tiles = product.groups == nullptr ? ceil_div(product.epilogue.rows, kTokens) : *product.group_count;

  MIR_DEVICE u32 count() const { return feature_runs * run * token_tiles; }

  MIR_DEVICE Patch operator[](u32 index) const {
    const TileIndex tile = banded_tile(index / run, feature_runs, token_tiles);
    const u32 feature = (tile.feature * run + index % run) * kFeatures;
    if (product.groups == nullptr) return {feature, feature, tile.token * kTokens, product.epilogue.rows};
    const Group group = product.groups[tile.token];
    return {feature, group.expert * product.weight.matrix_rows + feature, group.first_row,
            group.first_row + group.rows};
  }
};
