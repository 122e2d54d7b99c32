// The norm and the rotation of heads of up to kSize elements.
//
// kSize / 16 neighbouring lanes share a head. Each holds eight pairs of elements: those that turn
// together, and after them elements that pass through. Those pair with their neighbours, as all do in
// an interleaved rotation.
#pragma once

#include "cache.cuh"

struct Pairs {
  Chunk halves[2];
};

// Where a lane's pairs lie in a head. Elements past the head's `size` read as zero.
template <u32 kSize>
class HeadLanes {
 public:
  static constexpr u32 kCount = kSize / 16;

  MIR_DEVICE static u32 first_pair() { return threadIdx.x % kCount * 8; }

  // `is_aligned` says that every head starts and ends at a multiple of 16 bytes.
  MIR_DEVICE HeadLanes(const Rotation& rotation, bool is_aligned = true)
      : turning_(rotation.is_interleaved ? 0 : rotation.pairs),
        is_chunked_(is_aligned && rotation.pairs % 8 == 0 && !rotation.is_interleaved),
        starts_{chunk_start(0), chunk_start(1)} {}

  MIR_DEVICE Pairs load(const bf16* head, u32 size) const {
    if (!is_chunked_) return gather(head, size, turning_);
    auto load_half = [&](u32 half) { return starts_[half] < size ? Chunk::load(head + starts_[half]) : Chunk{}; };
    return {load_half(0), load_half(1)};
  }

  MIR_DEVICE void store(const Pairs& pairs, void* head, u32 size, bool as_fp8 = false) const {
    if (!is_chunked_) return scatter(pairs, head, size, as_fp8, turning_);
    auto store_halves = [&](auto* chunks, auto convert) {
      if (starts_[0] < size) chunks[chunk(0)] = convert(pairs.halves[0]);
      if (starts_[1] < size) chunks[chunk(1)] = convert(pairs.halves[1]);
    };
    if (as_fp8) return store_halves(static_cast<uint2*>(head), [](const Chunk& chunk) { return narrow(chunk); });
    store_halves(static_cast<uint4*>(head),
                 [](const Chunk& c) { return uint4{c.words[0], c.words[1], c.words[2], c.words[3]}; });
  }

  // The chunk of a head that is one half of the lane's pairs. The turning pairs must be a multiple of 8.
  MIR_DEVICE u32 chunk(u32 half) const { return starts_[half] / 8; }

  // Whether only some of the head turns. The two functions below then need what `chunk` needs, and the whole warp.
  MIR_DEVICE bool is_partial() const { return turning_ != 0 && turning_ != kSize / 2; }

  // Gives each lane the two neighbouring chunks that it would hold if nothing turned.
  MIR_DEVICE Pairs put_in_order(const Pairs& pairs) const {
    auto holder = [turning = turning_ / 8](u32 chunk) {
      return chunk < turning ? 2 * chunk : chunk < 2 * turning ? 2 * (chunk - turning) + 1 : chunk;
    };
    return exchange(pairs, holder(first_pair() / 4), holder(first_pair() / 4 + 1));
  }

  MIR_DEVICE Pairs put_back(const Pairs& pairs) const { return exchange(pairs, chunk(0), chunk(1)); }

 private:
  MIR_DEVICE u32 chunk_start(u32 half) const {
    return first_pair() < turning_ ? first_pair() + half * turning_ : 2 * first_pair() + half * 8;
  }

  MIR_DEVICE static u32 element(u32 i, u32 turning) {
    const u32 pair = first_pair() + i % 8, half = i / 8;
    return pair < turning ? pair + half * turning : 2 * pair + half;
  }

  // Takes the halves of these numbers, where a head's lane i holds numbers 2i and 2i + 1.
  __device__ __noinline__ static Pairs exchange(Pairs pairs, u32 low, u32 high) {
    Pairs taken;
#pragma unroll
    for (u32 i = 0; i < 8; ++i) {
      const u32 source = i < 4 ? low : high;
      auto word = [&](u32 half) { return __shfl_sync(kAllLanes, pairs.halves[half].words[i % 4], source / 2, kCount); };
      const u32 even = word(0), odd = word(1);
      taken.halves[i / 4].words[i % 4] = source % 2 ? odd : even;
    }
    return taken;
  }

  // Few models need these two, so they stay out of the others' instruction cache.
  __device__ __noinline__ static Pairs gather(const bf16* head, u32 size, u32 turning) {
    auto value = [&](u32 i) { return element(i, turning) < size ? float(head[element(i, turning)]) : 0.0f; };
    return {Chunk::of(value), Chunk::of([&](u32 i) { return value(8 + i); })};
  }

  __device__ __noinline__ static void scatter(Pairs pairs, void* head, u32 size, bool as_fp8, u32 turning) {
#pragma unroll
    for (u32 i = 0; i < 16; ++i) {
      const float value = pairs.halves[i / 8][i % 8];
      if (element(i, turning) >= size) continue;
      if (as_fp8) {
        static_cast<fp8*>(head)[element(i, turning)] = fp8(value);
      } else {
        static_cast<bf16*>(head)[element(i, turning)] = bf16(value);
      }
    }
  }

  u32 turning_;
  bool is_chunked_;
  u32 starts_[2];
};

// What is to be done to a head.
struct Treatment {
  // The norm multiplies by `offset + weight`. A negative epsilon means none.
  Pairs weights;
  float offset = 0, epsilon = -1;
  u32 size;
  bool turns = true;
};

// The treatment of a head of `size` elements that turns, after a norm that may be none.
template <u32 kSize>
MIR_DEVICE Treatment treatment_of(const HeadLanes<kSize>& lanes, const Norm& norm, u32 size) {
  const bool has_norm = norm.weight != nullptr;
  return {lanes.load(norm.weight, has_norm ? size : 0), norm.offset, has_norm ? norm.epsilon : -1, size};
}

// The frequencies of a lane's pairs.
template <u32 kSize>
struct Frequencies {
  float values[8];
  // Pair i turns if i is below this.
  int turning;
  float amplitude;

  MIR_DEVICE explicit Frequencies(const Rotation& rotation)
      : turning(rotation.pairs - HeadLanes<kSize>::first_pair()), amplitude(rotation.amplitude) {
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = i < turning ? rotation.frequencies[HeadLanes<kSize>::first_pair() + i] : 0;
  }
};

struct Positions {
  u32 of_pair[8];

  // Those of a lane's pairs, in a row whose coordinates may take the place of its `position`.
  template <u32 kSize>
  MIR_DEVICE static Positions of_row(const Rotation& rotation, u32 row, u32 position) {
    Positions positions = {position, position, position, position, position, position, position, position};
    if (rotation.axes == nullptr) return positions;
    const u32 time = rotation.coordinates[3 * row], line = rotation.coordinates[3 * row + 1];
    const u32 column = rotation.coordinates[3 * row + 2];
#pragma unroll
    for (u32 i = 0; i < 8; ++i) {
      const u32 axis = rotation.axes[min(HeadLanes<kSize>::first_pair() + i, rotation.pairs - 1)];
      positions.of_pair[i] = axis == 0 ? time : axis == 1 ? line : column;
    }
    return positions;
  }
};

// A lane's angles at one position.
template <u32 kSize>
class HeadRotor {
 public:
  MIR_DEVICE HeadRotor(const Frequencies<kSize>& frequencies, u32 position)
      : HeadRotor(frequencies, Positions{position, position, position, position, position, position, position, position}) {}

  MIR_DEVICE HeadRotor(const Frequencies<kSize>& frequencies, const Positions& positions)
      : any_turn_(frequencies.turning > 0) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float angle = reduce_angle(__fmul_rn(float(positions.of_pair[i]), frequencies.values[i]));
      const float amplitude = i < frequencies.turning ? frequencies.amplitude : 1;
      turns_[i] = {__cosf(angle) * amplitude, __sinf(angle) * amplitude};
    }
  }

  // The whole warp must call it. Roundings are spelled out, so that every copy of this code agrees.
  MIR_DEVICE Pairs apply(const Pairs& values, const Treatment& treatment) const {
    float x[8], y[8];
#pragma unroll
    for (u32 i = 0; i < 8; ++i) x[i] = values.halves[0][i], y[i] = values.halves[1][i];
    if (__any_sync(kAllLanes, treatment.epsilon >= 0)) normalize(values, treatment, x, y);
    auto turn = [&](u32 i, float own, float other) {
      return any_turn_ && treatment.turns ? fmaf(own, turns_[i].x, __fmul_rn(other, turns_[i].y)) : own;
    };
    return {Chunk::of([&](u32 i) { return turn(i, x[i], -y[i]); }),
            Chunk::of([&](u32 i) { return turn(i, y[i], x[i]); })};
  }

 private:
  MIR_DEVICE static void normalize(const Pairs& values, const Treatment& treatment, float (&x)[8], float (&y)[8]) {
    const float own = values.halves[0].sum_of_squares() + values.halves[1].sum_of_squares();
    const float squares = lanes_sum<1, HeadLanes<kSize>::kCount / 2>(own);
    if (treatment.epsilon < 0) return;
    const float factor = rsqrtf(fmaf(squares, __fdividef(1, treatment.size), treatment.epsilon));
#pragma unroll
    for (u32 i = 0; i < 8; ++i) {
      x[i] *= factor * (treatment.weights.halves[0][i] + treatment.offset);
      y[i] *= factor * (treatment.weights.halves[1][i] + treatment.offset);
    }
  }

  float2 turns_[8];
  bool any_turn_;
};

// The Walsh-Hadamard transform of a head of exactly kSize elements. The whole warp must call it.
//
// It is orthogonal, so a query and a key that both pass through it keep their product. But a key's
// few large elements are spread over all, where their rounding errors partly cancel. The result does
// not depend on the rotation: a whole one only permutes the bits of an element's number, which leaves
// the transform as it is.
template <u32 kSize>
MIR_DEVICE Pairs spread(const HeadLanes<kSize>& lanes, Pairs pairs) {
  if (lanes.is_partial()) pairs = lanes.put_in_order(pairs);
  float values[16];
#pragma unroll
  for (u32 i = 0; i < 16; ++i) values[i] = pairs.halves[i / 8][i % 8];
#pragma unroll
  for (u32 bit = 1; bit < 16; bit *= 2) {
#pragma unroll
    for (u32 i = 0; i < 16; ++i) {
      if (i & bit) continue;
      const float low = values[i], high = values[i | bit];
      values[i] = low + high, values[i | bit] = low - high;
    }
  }
#pragma unroll 1
  for (u32 bit = 1; bit < HeadLanes<kSize>::kCount; bit *= 2) {
    const float sign = lane_id() & bit ? -1 : 1;
#pragma unroll
    for (float& value : values) value = fmaf(value, sign, __shfl_xor_sync(kAllLanes, value, bit));
  }
  const float scale = 1 / sqrtf(kSize);
  pairs = {Chunk::of([&](u32 i) { return values[i] * scale; }), Chunk::of([&](u32 i) { return values[8 + i] * scale; })};
  return lanes.is_partial() ? lanes.put_back(pairs) : pairs;
}
