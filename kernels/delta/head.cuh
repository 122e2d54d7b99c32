// One value head of one sequence in a gated delta layer: its inputs, its state and its output.
//
// A row of projections is all queries, keys and values, a gate for each value, and then a strength and
// a step for each value head. A head's state is F32 [value_size, key_size], and after it the last three
// rows of its own query, key and value. So no two blocks share any state.
//
// A warp takes a row of one part at a time, four elements to a lane.
#pragma once

#include "../attention/sequences.cuh"

constexpr u32 kHeadSize = 128;
constexpr u32 kThreads = 256;
constexpr int kHistory = 3;

enum Part : u32 { kQuery, kKey, kValue, kGate };

struct alignas(16) Quad {
  float at[4];

  MIR_DEVICE static Quad of(uint2 words) {
    return {low_bf16(words.x), high_bf16(words.x), low_bf16(words.y), high_bf16(words.y)};
  }
  MIR_DEVICE uint2 packed() const { return {pack_bf16(at[0], at[1]), pack_bf16(at[2], at[3])}; }

  MIR_DEVICE float dot(const Quad& other, float sum = 0) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) sum = fmaf(at[i], other.at[i], sum);
    return sum;
  }
};

// How strongly a token writes, and the base-2 logarithm of what it leaves of the state.
struct Gates {
  float strength, decay;
};

class Head {
 public:
  MIR_DEVICE explicit Head(const DeltaParams& params)
      : p(params), index(blockIdx.x % p.value_heads), sequence(p.batch.sequences[blockIdx.x / p.value_heads]) {}

  // The whole block waits for the previous kernel, and learns whether this head is its to run.
  MIR_DEVICE bool begin() const {
    release_next_kernel();
    const bool is_own = sequence.rows >= p.min_rows && sequence.rows <= p.max_rows && has_buffers(p.batch, sequence);
    u32 highest = 0;
    const u32 first = index * bytes() >> p.states.shift, last = ((index + 1) * bytes() - 1) >> p.states.shift;
    for (u32 segment = first + threadIdx.x; is_own && segment <= last; segment += kThreads) {
      highest = max(highest, page(segment));
    }
    const bool has_pages = !__syncthreads_or(highest >= p.states.page_count);
    wait_for_previous_kernel();
    check_replay(p.batch);
    if (highest >= p.states.page_count) raise_fault(p.batch.fault, Fault::Page, highest);
    return is_own && has_pages;
  }

  MIR_DEVICE u32 rows() const { return sequence.rows; }

  // Some elements of the state. A sequence's first step finds zeros, whatever its pages hold.
  template <class Vector>
  MIR_DEVICE Vector load_state(u32 value, u32 key) const {
    return has_element(value, key) && !is_new() ? *at<Vector>(4 * (value * p.key_size + key)) : Vector{};
  }

  template <class Vector>
  MIR_DEVICE void store_state(u32 value, u32 key, const Vector& elements) const {
    if (has_element(value, key)) *at<Vector>(4 * (value * p.key_size + key)) = elements;
  }

  // Gives `take(token, quad)` the part of each token from `first` on, convolved and activated, and for
  // a query or a key scaled to its length. Past the last token, and past the head's size, it is zero.
  template <int kTokens, class Take>
  MIR_DEVICE void convolve(Part part, u32 first, Take take) const {
    uint2 inputs[kHistory + kTokens];
#pragma unroll
    for (int row = 0; row < kHistory + kTokens; ++row) inputs[row] = input(part, int(first) + row - kHistory);
    Quad taps[4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (has_lane(part)) taps[i] = reinterpret_cast<const Quad*>(p.taps)[column(part) + i];
    }
#pragma unroll
    for (int token = 0; token < kTokens; ++token) {
      Quad quad;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        auto tap = [&](int row) { return Quad::of(inputs[token + row]).at[i]; };
        const float sum = taps[i].dot({tap(0), tap(1), tap(2), tap(3)});
        quad.at[i] = first + token < rows() ? sum * sigmoid(sum) : 0;
      }
      if (part != kValue) {
        const float factor = rsqrtf(lanes_sum(quad.dot(quad)) + 1e-6f) * (part == kQuery ? p.query_scale : 1);
#pragma unroll
        for (float& element : quad.at) element *= factor;
      }
      take(token, quad);
    }
  }

  // Past the last token, they leave the state as it is.
  MIR_DEVICE Gates gates(u32 token) const {
    if (token >= rows()) return {0, 0};
    const bf16* own = row(token) + p.stride - 2 * p.value_heads + index;
    const float step = float(own[p.value_heads]) + p.step_biases[index];
    const float softplus = step > 20 ? step : log1pf(__expf(step));
    return {sigmoid(float(own[0])), -kLog2e * __expf(p.log_rates[index]) * softplus};
  }

  // Norms, gates and writes `output(token)` for each token from `first` on.
  template <int kTokens, class Output>
  MIR_DEVICE void finish(u32 first, Output output) const {
    uint2 gates[kTokens];
#pragma unroll
    for (int token = 0; token < kTokens; ++token) gates[token] = input(kGate, first + token);
    const Quad weights = Quad::of(has_lane(kValue) ? load(p.norm.weight + 4 * lane_id()) : uint2{});
#pragma unroll
    for (int token = 0; token < kTokens; ++token) {
      Quad quad = output(token);
      const float factor = inverse_rms(lanes_sum(quad.dot(quad)), p.value_size, p.norm);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float gate = Quad::of(gates[token]).at[i];
        quad.at[i] *= factor * (weights.at[i] + p.norm.offset) * gate * sigmoid(gate);
      }
      const u64 place = (u64(sequence.first_row + first + token) * p.value_heads + index) * p.value_size;
      if (first + token < rows() && has_lane(kValue)) reinterpret_cast<uint2*>(p.output + place)[lane_id()] = quad.packed();
    }
  }

  // Keeps a part's last inputs for the next step. No warp may still read the old ones.
  MIR_DEVICE void store_history(Part part) const {
    uint2 last[kHistory];
#pragma unroll
    for (int slot = 0; slot < kHistory; ++slot) last[slot] = input(part, int(rows()) + slot - kHistory);
#pragma unroll
    for (int slot = 0; slot < kHistory; ++slot) {
      if (has_lane(part)) *history(part, slot) = last[slot];
    }
  }

  // A warp asks for all parts of eight tokens.
  MIR_DEVICE void prefetch(u32 first) const {
    const u32 token = first + lane_id() / 4;
    if (token >= rows()) return;
    const bf16* start = row(token) + column(Part(lane_id() % 4)) - 4 * lane_id();
    for (u32 element = 0; element < size(Part(lane_id() % 4)); element += 64) prefetch_to_l2(start + element);
  }

 private:
  MIR_DEVICE bool is_new() const { return sequence.length == sequence.rows; }
  MIR_DEVICE u32 size(Part part) const { return part < kValue ? p.key_size : p.value_size; }
  MIR_DEVICE bool has_lane(Part part) const { return 4 * lane_id() < size(part); }
  MIR_DEVICE bool has_element(u32 value, u32 key) const { return value < p.value_size && key < p.key_size; }
  MIR_DEVICE const bf16* row(u32 token) const { return p.projections + u64(sequence.first_row + token) * p.stride; }

  // Where this lane's elements lie in a row.
  MIR_DEVICE u32 column(Part part) const {
    const u32 keys = p.key_heads * p.key_size, key_head = index / (p.value_heads / p.key_heads);
    const u32 start = part < kValue ? part * keys + key_head * p.key_size
                                    : 2 * keys + ((part - kValue) * p.value_heads + index) * p.value_size;
    return start + 4 * lane_id();
  }

  // With an odd number of heads, only every other row is aligned to eight bytes.
  MIR_DEVICE uint2 load(const bf16* source) const {
    const u32* words = reinterpret_cast<const u32*>(source);
    return p.stride % 4 == 0 ? *reinterpret_cast<const uint2*>(source) : uint2{words[0], words[1]};
  }

  // A negative token came before this step.
  MIR_DEVICE uint2 input(Part part, int token) const {
    if (!has_lane(part) || token >= int(rows()) || (token < 0 && is_new())) return {};
    return token < 0 ? *history(part, token + kHistory) : load(row(token) + column(part));
  }

  MIR_DEVICE u32 history_width() const { return 2 * p.key_size + p.value_size; }
  MIR_DEVICE u32 bytes() const { return 4 * p.value_size * p.key_size + 2 * kHistory * history_width(); }

  MIR_DEVICE uint2* history(Part part, u32 slot) const {
    const u32 element = slot * history_width() + part * p.key_size + 4 * lane_id();
    return at<uint2>(4 * p.value_size * p.key_size + 2 * element);
  }

  MIR_DEVICE u32 page(u32 segment) const { return __ldg(p.batch.pages + sequence.first_page + segment / 2); }

  template <class Vector>
  MIR_DEVICE Vector* at(u32 offset) const {
    const u32 byte = index * bytes() + offset, segment = byte >> p.states.shift;
    uint8_t* half = segment % 2 ? p.states.odd : p.states.even;
    return reinterpret_cast<Vector*>(half + u64(page(segment)) * p.states.page_bytes + byte % (1u << p.states.shift));
  }

  const DeltaParams& p;
  const u32 index;
  const Sequence sequence;
};
