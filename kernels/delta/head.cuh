// One value head of one sequence in a gated delta layer: its inputs, its state and its output.
//
// A row of projections is all queries, keys and values, a gate for each value, and then a strength and
// a step for each value head.
//
// A warp takes a row of one part at a time, four elements to a lane. Loads past the last token or the
// head's size are moved inside, not skipped: behind a branch, each would wait for the one before it.
#pragma once

#include "../attention/sequences.cuh"
#include "state.cuh"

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

// One part of some tokens, after the rows that their convolution reaches back to.
template <int kTokens>
struct Inputs {
  uint2 rows[kHistory + kTokens];
  Quad taps[4];
};

// What the outputs of some tokens are multiplied by.
template <int kTokens>
struct Exit {
  uint2 gates[kTokens], weights;
};

// One operation of the special function unit, which would otherwise set the pace of a prompt.
MIR_DEVICE float silu(float value) {
  float tanh;
  asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(value / 2));
  return fmaf(value / 2, tanh, value / 2);
}

// The rows that this launch runs of a sequence, which lies in the batch's list.
MIR_DEVICE Sequence share_of(const DeltaParams& p, const Sequence& listed) {
  const u32 index = &listed - p.batch.sequences;
  const Sequence s = listed;
  const Tail tail = p.batch.tails[index];
  const u32 end = tail.drafts != 0 ? tail.drafts + 1 : s.rows == 1;
  if (!has_buffers(p.batch, s)) return {};
  if (p.stage == DELTA_TRIAL) return s;
  if (p.stage == DELTA_BODIES) return {s.first_row, s.rows - end, s.length - end, s.first_page};
  if (tail.drafts != 0 && tail.first_kept + end > p.kept_rows) return raise_fault(p.batch.fault, Fault::Replay, s.rows), Sequence{};
  if (p.stage == DELTA_ENDS) return {s.first_row + s.rows - end, end, s.length, s.first_page};
  const u32 rows = tail.drafts != 0 ? min(p.accepted[index], tail.drafts) + 1 : 0;
  return {tail.first_kept, rows, s.length - end + rows, s.first_page};
}

class Head {
 public:
  const State<InPages> state;

  // The whole block makes it, and checks its pages.
  MIR_DEVICE Head(const DeltaParams& params, const Sequence& sequence, u32 index)
      : state{params, {params, params.batch.pages + sequence.first_page, index * params.head_bytes}},
        p(params),
        index(index),
        key_head(index / (p.value_heads / p.key_heads)),
        sequence(sequence),
        highest_page(rows() != 0 ? state.memory.highest() : 0),
        has_pages(!__syncthreads_or(highest_page >= p.states.page_count)) {}

  MIR_DEVICE bool has_work() const { return rows() != 0 && has_pages; }

  // Waits for the previous kernel, and returns whether there is work.
  MIR_DEVICE bool begin() const {
    if (threadIdx.x < 3 * 32) prefetch_to_l2(p.taps + 4 * column(Part(threadIdx.x / 32)));
    if (threadIdx.x == 3 * 32) prefetch_to_l2(p.log_rates + index), prefetch_to_l2(p.step_biases + index);
    wait_for_previous_kernel();
    check_replay(p.batch);
    if (highest_page >= p.states.page_count) raise_fault(p.batch.fault, Fault::Page, highest_page);
    return has_work();
  }

  MIR_DEVICE u32 rows() const { return sequence.rows; }

  // A sequence's first step starts from zeros, whatever its pages hold.
  MIR_DEVICE bool is_new() const { return sequence.length == sequence.rows; }

  // Whether its rows go into a journal that has so many `entries`. Heads take turns, so that all steps write alike.
  MIR_DEVICE bool is_noted(u32 entries) const {
    return rows() == 1 && !is_new() && entries < DELTA_JOURNAL && (sequence.length + index) % (DELTA_JOURNAL + 1) != 0;
  }

  MIR_DEVICE bool has_lane(Part part) const { return 4 * lane_id() < size(part); }

  template <int kTokens>
  MIR_DEVICE Inputs<kTokens> inputs(Part part, u32 first) const {
    Inputs<kTokens> inputs;
#pragma unroll
    for (int row = 0; row < kHistory + kTokens; ++row) inputs.rows[row] = input(part, int(first) + row - kHistory);
#pragma unroll
    for (int i = 0; i < 4; ++i) inputs.taps[i] = reinterpret_cast<const Quad*>(p.taps)[column(part) + i];
    if (first >= kHistory) return inputs;
#pragma unroll
    for (u32 row = 0; row < kHistory; ++row) {
      const uint2 earlier = *history(part, min(first + row, kHistory - 1));
      if (first + row < kHistory) inputs.rows[row] = is_new() ? uint2{} : earlier;
    }
    return inputs;
  }

  // Gives `take(token, quad)` each token's part, convolved and activated, and for a query or a key scaled
  // to its length. Past the head's size it is zero.
  template <int kTokens, class Take>
  MIR_DEVICE void convolve(Part part, const Inputs<kTokens>& inputs, Take take) const {
#pragma unroll
    for (int token = 0; token < kTokens; ++token) {
      Quad quad;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        auto tap = [&](int row) { return Quad::of(inputs.rows[token + row]).at[i]; };
        quad.at[i] = silu(inputs.taps[i].dot({tap(0), tap(1), tap(2), tap(3)}));
      }
      float factor = has_lane(part);
      if (part != kValue) {
        factor *= rsqrtf(lanes_sum(factor * quad.dot(quad)) + 1e-6f) * (part == kQuery ? p.query_scale : 1);
      }
#pragma unroll
      for (float& element : quad.at) element *= factor;
      take(token, quad);
    }
  }

  // Past the last token, they leave the state as it is.
  MIR_DEVICE Gates gates(u32 token) const {
    const bf16* own = row(token) + p.stride - 2 * p.value_heads + index;
    const float step = float(own[p.value_heads]) + p.step_biases[index];
    const float softplus = fmaxf(step, 0) + log1pf(__expf(-fabsf(step)));
    const Gates gates{sigmoid(float(own[0])), -kLog2e * __expf(p.log_rates[index]) * softplus};
    return token < rows() ? gates : Gates{};
  }

  template <int kTokens>
  MIR_DEVICE Exit<kTokens> exit(u32 first) const {
    Exit<kTokens> exit{{}, load(p.norm.weight + element(kValue))};
#pragma unroll
    for (int token = 0; token < kTokens; ++token) exit.gates[token] = input(kGate, first + token);
    return exit;
  }

  // Norms, gates and writes `output(token)` for each token from `first` on.
  template <int kTokens, class Output>
  MIR_DEVICE void finish(u32 first, const Exit<kTokens>& exit, Output output) const {
    const u32 width = p.value_heads * p.value_size;
    bf16* target = p.output + u64(sequence.first_row + first) * width + index * p.value_size + element(kValue);
#pragma unroll
    for (int token = 0; token < kTokens; ++token, target += width) {
      Quad quad = output(token);
      const float factor = inverse_rms(lanes_sum(has_lane(kValue) ? quad.dot(quad) : 0), p.value_size, p.norm);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        quad.at[i] *= factor * (Quad::of(exit.weights).at[i] + p.norm.offset) * silu(Quad::of(exit.gates[token]).at[i]);
      }
      if (first + token < rows() && has_lane(kValue)) *reinterpret_cast<uint2*>(target) = quad.packed();
    }
  }

  // Keeps the last rows of `inputs` for the next step. No other warp may still read the old ones.
  template <int kTokens>
  MIR_DEVICE void store_history(Part part, const Inputs<kTokens>& inputs) const {
    __syncwarp();
#pragma unroll
    for (int slot = 0; slot < kHistory; ++slot) {
      uint2* target = history(part, slot);
      if (has_lane(part)) *target = inputs.rows[kTokens + slot];
    }
  }

  // Both copy some of a token's projections to a row of the kept ones.
  MIR_DEVICE void keep(Part part, const Inputs<1>& inputs, u32 row) const {
    u32* words = reinterpret_cast<u32*>(p.kept + u64(row) * kept_stride() + column(part));
    if (has_lane(part)) words[0] = inputs.rows[kHistory].x, words[1] = inputs.rows[kHistory].y;
  }

  MIR_DEVICE void keep_gates(u32 token, u32 kept_row) const {
    for (u32 back = p.value_heads - index; back <= 2 * p.value_heads; back += p.value_heads) {
      p.kept[u64(kept_row + 1) * kept_stride() - back] = row(token)[p.stride - back];
    }
  }

  // A warp asks for all parts of eight tokens.
  MIR_DEVICE void prefetch(u32 first) const {
    const Part part = Part(lane_id() % 4);
    const bf16* own = row(first + lane_id() / 4) + start(part);
    prefetch_to_l2(own), prefetch_to_l2(own + size(part) - 1);
  }

 private:
  MIR_DEVICE u32 size(Part part) const { return part < kValue ? p.key_size : p.value_size; }

  MIR_DEVICE const bf16* row(int token) const {
    return p.projections + u64(sequence.first_row + min(max(token, 0), int(rows()) - 1)) * p.stride;
  }

  // Where the head's part lies in a row, and this lane's elements in that.
  MIR_DEVICE u32 start(Part part) const {
    const u32 keys = p.key_heads * p.key_size;
    return part < kValue ? part * keys + key_head * p.key_size
                         : 2 * keys + ((part - kValue) * p.value_heads + index) * p.value_size;
  }
  MIR_DEVICE u32 element(Part part) const { return has_lane(part) ? 4 * lane_id() : 0; }
  MIR_DEVICE u32 column(Part part) const { return start(part) + element(part); }

  // With an odd number of heads, every other row is aligned to only four bytes.
  MIR_DEVICE static uint2 load(const bf16* source) {
    const u32* words = reinterpret_cast<const u32*>(source);
    return {words[0], words[1]};
  }

  MIR_DEVICE uint2 input(Part part, int token) const { return load(row(token) + column(part)); }

  MIR_DEVICE u32 kept_stride() const { return p.stride - p.value_heads * p.value_size; }

  MIR_DEVICE uint2* history(Part part, u32 slot) const { return state.history(slot, part * p.key_size + element(part)); }

  const DeltaParams& p;
  const u32 index, key_head;
  const Sequence sequence;
  const u32 highest_page;
  const bool has_pages;
};
