// The gated delta rule on tensor cores, for chunks of 64 tokens. A block runs one head's chunks in turn,
// or where that would leave the GPU idle, only one of them: see relay.cuh.
//
// With the chunk's rows Q, K and V, its strengths b, the running product g of its decays, and
// D[i, j] = g[i] / g[j] for j <= i:
//
//   (I + strictly_lower(b K K' * D)) U = b (V - g K S)
//   O = g Q S + (Q K' * D) U
//   S = g[last] S + (K g[last] / g)' U
//
// All three are computed transposed. A warp then owns 16 values of S, U and O, which never leave its
// registers, and the warps share only the two triangles.
#include "head.cuh"
#include "mma.cuh"
#include "relay.cuh"

constexpr u32 kChunk = DELTA_CHUNK;
constexpr u32 kWarpTokens = kChunk / (kThreads / 32);
// In tiles of 16.
constexpr u32 kTokenTiles = kChunk / 16, kKeyTiles = kHeadSize / 16;

// The sums of a tile of 16 x 16.
struct Square {
  Sums halves[2];

  MIR_DEVICE void add(const Fragment& a, const Fragment& b) { mma(halves[0], a, b, 0), mma(halves[1], a, b, 1); }

  // Sum number `i` lies at this row and column.
  MIR_DEVICE float& operator[](u32 i) { return halves[i / 4][i % 4]; }
  MIR_DEVICE static u32 row(u32 i) { return lane_id() / 4 + i / 2 % 2 * 8; }
  MIR_DEVICE static u32 column(u32 i) { return i / 4 * 8 + lane_id() % 4 * 2 + i % 2; }

  MIR_DEVICE Fragment rounded() {
    Fragment fragment;
#pragma unroll
    for (u32 i = 0; i < 4; ++i) fragment.words[i] = pack_bf16((*this)[2 * i], (*this)[2 * i + 1]);
    return fragment;
  }
};

template <u32 kColumns>
struct alignas(128) Tile {
  char bytes[kChunk * kColumns * 2];

  MIR_DEVICE SharedTile<kColumns> operands() const { return {shared_address(bytes)}; }

  template <class Vector>
  MIR_DEVICE Vector& at(u32 row, u32 column) {
    return *reinterpret_cast<Vector*>(bytes + swizzled_offset(row, column / 8, kColumns * 2) + column % 8 * 2);
  }
};

struct Shared {
  // The outputs take the place of the values.
  Tile<kHeadSize> parts[3];
  // Q K' * D, and what solves for U: the inverses of the diagonal tiles, and the others negated.
  Tile<kChunk> scores, solver;
  float diagonals[kTokenTiles][16][17];
  float strengths[kChunk];
  // The base-2 logarithm of g, g itself, and g[last] / g.
  float decays[kChunk], since_start[kChunk], until_end[kChunk];
};

static_assert(sizeof(Shared) == DELTA_CHUNKED_SHARED_BYTES);

// One warp, with two tokens a lane.
MIR_DEVICE void gather_gates(const Head& head, u32 first, Shared& shared) {
  const Gates gates[2] = {head.gates(first + 2 * lane_id()), head.gates(first + 2 * lane_id() + 1)};
  float through = gates[0].decay + gates[1].decay;
#pragma unroll
  for (u32 distance = 1; distance < 32; distance *= 2) {
    const float earlier = __shfl_up_sync(kAllLanes, through, distance);
    if (lane_id() >= distance) through += earlier;
  }
  const float before = __shfl_up_sync(kAllLanes, through, 1), total = __shfl_sync(kAllLanes, through, 31);
  const float decays[2] = {(lane_id() == 0 ? 0 : before) + gates[0].decay, through};
#pragma unroll
  for (u32 i = 0; i < 2; ++i) {
    const u32 token = 2 * lane_id() + i;
    shared.strengths[token] = gates[i].strength;
    shared.decays[token] = decays[i];
    shared.since_start[token] = fast_exp2(decays[i]);
    shared.until_end[token] = fast_exp2(total - decays[i]);
  }
}

// A lane solves for one column of the inverse of a diagonal tile.
MIR_DEVICE void invert_diagonal(u32 tile, Shared& shared) {
  __syncwarp();
  if (lane_id() >= 16) return;
  float column[16];
#pragma unroll
  for (u32 i = 0; i < 16; ++i) {
    column[i] = i == lane_id();
#pragma unroll
    for (u32 j = 0; j < i; ++j) column[i] -= shared.diagonals[tile][i][j] * column[j];
    shared.solver.at<bf16>(16 * tile + i, 16 * tile + lane_id()) = bf16(column[i]);
  }
}

// Each of four warps makes 16 rows of the solver, and each of the others 16 rows of the scores.
MIR_DEVICE void make_triangles(u32 warp, Shared& shared) {
  const bool is_solver = warp < kTokenTiles;
  // Warps `w` and `w + 4` share a tensor core, so one takes a long row and the other a short one.
  const u32 tile = is_solver ? warp : 2 * kTokenTiles - 1 - warp;
  Fragment rows[kKeyTiles];
#pragma unroll
  for (u32 key = 0; key < kKeyTiles; ++key) rows[key] = shared.parts[is_solver ? kKey : kQuery].operands().load_a(tile, key);
  for (u32 other = 0; other <= tile; ++other) {
    Square products{};
#pragma unroll
    for (u32 key = 0; key < kKeyTiles; ++key) products.add(rows[key], shared.parts[kKey].operands().load_b(other, key));
#pragma unroll
    for (u32 i = 0; i < 8; ++i) {
      const u32 row = 16 * tile + Square::row(i), column = 16 * other + Square::column(i);
      const float factor = (is_solver ? -shared.strengths[row] : 1) * fast_exp2(shared.decays[row] - shared.decays[column]);
      products[i] = column <= row ? products[i] * factor : 0;
      if (is_solver && other == tile) shared.diagonals[tile][Square::row(i)][Square::column(i)] = -products[i];
    }
    if (is_solver && other == tile) return invert_diagonal(tile, shared);
    const Fragment words = products.rounded();
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
      (is_solver ? shared.solver : shared.scores)
          .at<u32>(16 * tile + Square::row(2 * i), 16 * other + Square::column(2 * i)) = words.words[i];
    }
  }
}

// Takes this warp's values of the state through the chunk, and leaves their outputs in shared memory.
MIR_DEVICE void advance(u32 warp, Square (&state)[kKeyTiles], Shared& shared) {
  const auto keys = shared.parts[kKey].operands();
  Square recalled[kTokenTiles] = {}, outputs[kTokenTiles] = {};
#pragma unroll
  for (u32 key = 0; key < kKeyTiles; ++key) {
    const Fragment held = state[key].rounded();
#pragma unroll
    for (u32 tile = 0; tile < kTokenTiles; ++tile) {
      recalled[tile].add(held, keys.load_b(tile, key));
      outputs[tile].add(held, shared.parts[kQuery].operands().load_b(tile, key));
    }
#pragma unroll
    for (u32 i = 0; i < 8; ++i) state[key][i] *= shared.since_start[kChunk - 1];
  }

  Fragment updates[kTokenTiles];
#pragma unroll
  for (u32 tile = 0; tile < kTokenTiles; ++tile) {
    const Fragment values = shared.parts[kValue].operands().load_b_transposed(tile, warp);
    Square wanted, update{};
#pragma unroll
    for (u32 i = 0; i < 8; ++i) {
      const u32 token = 16 * tile + Square::column(i), word = values.words[i / 4 + i / 2 % 2 * 2];
      const float value = i % 2 ? high_bf16(word) : low_bf16(word);
      wanted[i] = shared.strengths[token] * (value - shared.since_start[token] * recalled[tile][i]);
      outputs[tile][i] *= shared.since_start[token];
    }
#pragma unroll
    for (u32 other = 0; other < tile; ++other) wanted.add(updates[other], shared.solver.operands().load_b(tile, other));
    update.add(wanted.rounded(), shared.solver.operands().load_b(tile, tile));
    updates[tile] = update.rounded();

#pragma unroll
    for (u32 other = 0; other <= tile; ++other) outputs[tile].add(updates[other], shared.scores.operands().load_b(tile, other));
    const Fragment output = outputs[tile].rounded();
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
      const u32 token = 16 * tile + i / 2 * 8 + lane_id() / 4, value = 16 * warp + i % 2 * 8 + lane_id() % 4 * 2;
      shared.parts[kValue].at<u32>(token, value) = transpose_matrix(output.words[i]);
    }

#pragma unroll
    for (u32 i = 0; i < 8; ++i) update[i] *= shared.until_end[16 * tile + Square::column(i)];
    const Fragment lasting = update.rounded();
#pragma unroll
    for (u32 key = 0; key < kKeyTiles; ++key) state[key].add(lasting, keys.load_b_transposed(tile, key));
  }
}

// Calls `visit(value, key, first, second)` for each pair of neighbouring keys that the lane holds of the state.
template <class Visit>
MIR_DEVICE void for_each_pair(u32 warp, Square (&state)[kKeyTiles], Visit visit) {
#pragma unroll
  for (u32 i = 0; i < 8 * kKeyTiles; i += 2) {
    visit(16 * warp + Square::row(i % 8), i / 8 * 16 + Square::column(i % 8), state[i / 8][i % 8], state[i / 8][i % 8 + 1]);
  }
}

// Loads the matrix, and takes it through the tokens of the journal.
MIR_DEVICE void restore(const State<InPages>& stored, u32 warp, Square (&state)[kKeyTiles]) {
  const u32 entries = stored.journal()->entries();
  for_each_pair(warp, state, [&](u32 value, u32 key, float& first, float& second) {
    const float2 pair = stored.load<float2>(value, key);
    first = pair.x, second = pair.y;
  });
#pragma unroll 1
  for (u32 entry = 0; entry < entries; ++entry) {
    const float kept = stored.journal()->kept[entry];
    for_each_pair(warp, state, [&](u32 value, u32 key, float& first, float& second) {
      const float2 keys = *stored.noted_key<float2>(entry, key);
      const float update = *stored.noted_update<float>(entry, value);
      first = updated(first, kept, keys.x, update), second = updated(second, kept, keys.y, update);
    });
  }
}

extern "C" __global__ void __launch_bounds__(kThreads) delta_chunked(const __grid_constant__ DeltaParams p) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  release_next_kernel();
  const Leg leg(p);
  const Head head(p, leg.sequence, blockIdx.x % p.value_heads);
  if (!head.begin()) return;

  const u32 warp = warp_id(), own = warp * kWarpTokens;
  Square state[kKeyTiles] = {};
  if (!head.is_new() && leg.is_first()) restore(head.state, warp, state);

  for (u32 first = leg.begin; first < leg.end; first += kChunk) {
    const Inputs<kWarpTokens> inputs[] = {head.inputs<kWarpTokens>(kQuery, first + own),
                                          head.inputs<kWarpTokens>(kKey, first + own),
                                          head.inputs<kWarpTokens>(kValue, first + own)};
    if (warp == 0) gather_gates(head, first, shared);
#pragma unroll
    for (u32 part = kQuery; part <= kValue; ++part) {
      head.convolve(Part(part), inputs[part], [&](int token, const Quad& quad) {
        shared.parts[part].at<uint2>(own + token, 4 * lane_id()) = quad.packed();
      });
    }
    head.prefetch(first + kChunk + own);
    __syncthreads();
    make_triangles(warp, shared);
    __syncthreads();
    auto part = [&](u32 i) -> Sums& { return state[i / 2].halves[i % 2]; };
    if (!leg.is_first()) leg.receive(part);
    advance(warp, state, shared);
    leg.hand_on(part);
    __syncthreads();
    head.finish(first + own, head.exit<kWarpTokens>(first + own), [&](int token) {
      return Quad::of(shared.parts[kValue].at<uint2>(own + token, 4 * lane_id()));
    });
  }
  if (!leg.is_last()) return;

  for_each_pair(warp, state, [&](u32 value, u32 key, float first, float second) {
    head.state.store(value, key, float2{first, second});
  });
  if (threadIdx.x == 0) head.state.journal()->count = 0;
  if (warp <= kValue) head.store_history(Part(warp), head.inputs<0>(Part(warp), head.rows()));
}
