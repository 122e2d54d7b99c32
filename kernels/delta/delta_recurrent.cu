// The gated delta rule, a token at a time: for decode and drafts, and for any rows where bits must not depend on
// how they are cut into steps.
//
// A block copies one head's state to shared memory, and prepares a round of tokens meanwhile. The rows of the matrix
// do not depend on each other, so a thread then takes a few at a time through the whole round.
#include "head.cuh"

// A vector of a head, of which a lane moves four elements.
struct HeadVector {
  Quad quads[kHeadSize / 4];

  MIR_DEVICE float& operator[](u32 element) { return quads[element / 4].at[element % 4]; }
  MIR_DEVICE Quad& own() { return quads[lane_id()]; }
};

struct Token {
  HeadVector parts[3], updates, outputs;
  Gates gates;
};

// A thread's part of two rows. Eight lanes share one, which makes a warp's accesses four whole lines.
class RowPair {
 public:
  static constexpr u32 kLanes = 8, kCount = kHeadSize / (2 * kThreads / kLanes);

  MIR_DEVICE explicit RowPair(u32 number) : first_(number * (kHeadSize / kCount) + threadIdx.x / kLanes) {}

  MIR_DEVICE void load(const State<InSharedMemory>& state) {
    for_each_quad([&](Quad& quad, u32 row, u32 key) {
      if (state.has_element(value(row), key)) quad = state.load<Quad>(value(row), key);
    });
  }

  template <class Memory>
  MIR_DEVICE void store(const State<Memory>& state) {
    for_each_quad([&](Quad& quad, u32 row, u32 key) { state.store(value(row), key, quad); });
  }

  MIR_DEVICE void replay(const State<InSharedMemory>& state, u32 entry) {
    const float updates[] = {*state.noted_update<float>(entry, value(0)), *state.noted_update<float>(entry, value(1))};
    update(state.journal()->kept[entry], updates, [&](u32 key) { return *state.noted_key<Quad>(entry, key); });
  }

  MIR_DEVICE void take(Token& token) {
    const float kept = fast_exp2(token.gates.decay);
    float updates[2], outputs[2];
    multiply(token.parts[kKey], updates);
#pragma unroll
    for (u32 row = 0; row < 2; ++row) {
      updates[row] = token.gates.strength * fmaf(-kept, updates[row], token.parts[kValue][value(row)]);
    }
    update(kept, updates, [&](u32 key) { return token.parts[kKey].quads[key / 4]; });
    multiply(token.parts[kQuery], outputs);
    if (threadIdx.x % kLanes != 0) return;
#pragma unroll
    for (u32 row = 0; row < 2; ++row) token.updates[value(row)] = updates[row], token.outputs[value(row)] = outputs[row];
  }

 private:
  static constexpr u32 kQuads = kHeadSize / 4 / kLanes;

  MIR_DEVICE u32 value(u32 row) const { return first_ + row * (kThreads / kLanes); }

  template <class Visit>
  MIR_DEVICE void for_each_quad(Visit visit) {
#pragma unroll
    for (u32 i = 0; i < 2 * kQuads; ++i) visit(quads_[i], i % 2, 4 * (i / 2 * kLanes + threadIdx.x % kLanes));
  }

  MIR_DEVICE void multiply(const HeadVector& vector, float (&sums)[2]) {
    sums[0] = sums[1] = 0;
    for_each_quad([&](Quad& quad, u32 row, u32 key) { sums[row] = quad.dot(vector.quads[key / 4], sums[row]); });
#pragma unroll
    for (float& sum : sums) sum = lanes_sum<1, kLanes / 2>(sum);
  }

  template <class Keys>
  MIR_DEVICE void update(float kept, const float (&updates)[2], Keys keys_at) {
    for_each_quad([&](Quad& quad, u32 row, u32 key) {
      const Quad keys = keys_at(key);
#pragma unroll
      for (u32 i = 0; i < 4; ++i) quad.at[i] = updated(quad.at[i], kept, keys.at[i], updates[row]);
    });
  }

  u32 first_;
  Quad quads_[2 * kQuads] = {};
};

// A round has up to kRound tokens. With one, each sequence has one row and no drafts.
template <u32 kRound>
struct Recurrence {
  static constexpr u32 kWarps = kThreads / 32;
  static_assert(kRound <= kWarps, "a warp writes one token's output");

  const DeltaParams& p;
  Token* tokens;

  u32 sequence = blockIdx.x / p.value_heads, warp = warp_id();
  Head head{p, share_of(p, p.batch.sequences[sequence]), blockIdx.x % p.value_heads};
  State<InSharedMemory> copy{p};
  Tail tail = kRound > 1 ? p.batch.tails[sequence] : Tail{};
  bool keeps = p.stage == DELTA_ENDS && tail.drafts != 0;
  bool stores = kRound == 1 || (!keeps && p.stage != DELTA_TRIAL), has_output = kRound == 1 || p.stage != DELTA_ACCEPTED;
  u32 rows = kRound == 1 ? 1 : head.rows();
  // Four warps prepare a token: three a part each, and the last its gates.
  Part part = Part(warp % 4);

  // Returns the inputs of the warp's last token.
  MIR_DEVICE Inputs<1> prepare(u32 first, u32 count) const {
    Inputs<1> inputs;
#pragma unroll 1
    for (u32 token = warp / 4; token < count; token += kWarps / 4) {
      if (part != kGate) {
        inputs = head.inputs<1>(part, first + token);
        head.convolve(part, inputs, [&](int, const Quad& quad) { tokens[token].parts[part].own() = quad; });
        if (keeps) head.keep(part, inputs, tail.first_kept + first + token);
      } else if (lane_id() == 0) {
        tokens[token].gates = head.gates(first + token);
        if (keeps) head.keep_gates(first + token, tail.first_kept + first + token);
      }
    }
    return inputs;
  }

  MIR_DEVICE u32 entries() const { return head.is_new() ? 0 : copy.journal()->entries(); }

  MIR_DEVICE void advance(u32 first, u32 count) const {
#pragma unroll 1
    for (u32 number = 0; number < RowPair::kCount; ++number) {
      RowPair pair(number);
      if (first != 0 || !head.is_new()) pair.load(copy);
#pragma unroll 1
      for (u32 entry = 0; first == 0 && entry < entries(); ++entry) pair.replay(copy, entry);
#pragma unroll 1
      for (u32 token = 0; token < count; ++token) pair.take(tokens[token]);
      if (first + count < rows) pair.store(copy);
      if (first + count == rows && stores && !head.is_noted(entries())) pair.store(head.state);
    }
  }

  MIR_DEVICE void write_journal() const {
    const u32 entry = entries();
    const bool is_noted = head.is_noted(entry);
    if (threadIdx.x == 0) {
      Journal* journal = head.state.journal();
      journal->count = is_noted ? entry + 1 : 0;
      if (is_noted) journal->kept[entry] = fast_exp2(tokens[0].gates.decay);
    } else if (is_noted && warp == kKey && head.has_lane(kKey)) {
      *head.state.noted_key<Quad>(entry, 4 * lane_id()) = tokens[0].parts[kKey].own();
    } else if (is_noted && warp == kValue && head.has_lane(kValue)) {
      *head.state.noted_update<Quad>(entry, 4 * lane_id()) = tokens[0].updates.own();
    }
  }

  MIR_DEVICE void run() const {
    const bool has_copy = head.has_work() && !head.is_new();
    if (has_copy && p.are_states_settled) InSharedMemory::fetch(head.state.memory);
    if (!head.begin()) return;
    if (has_copy && !p.are_states_settled) InSharedMemory::fetch(head.state.memory);

    for (u32 first = 0; first < rows; first += kRound) {
      const u32 count = min(kRound, rows - first), own = (warp + kWarps / 2) % kWarps;
      const Exit<1> exit = has_output && own < count ? head.exit<1>(first + own) : Exit<1>{};
      const Inputs<1> inputs = prepare(first, count);
      if (has_copy) InSharedMemory::wait();
      __syncthreads();
      const bool has_last = first + count == rows && warp / 4 == (count - 1) % (kWarps / 4);
      if (stores && has_last && part != kGate) head.store_history(part, inputs);
      advance(first, count);
      __syncthreads();
      if (has_output && own < count) head.finish(first + own, exit, [&](int) { return tokens[own].outputs.own(); });
    }
    if (stores) write_journal();
  }
};

template <u32 kRound>
MIR_DEVICE void recur(const DeltaParams& p) {
  __shared__ Token tokens[kRound];
  release_next_kernel();
  InSharedMemory::prepare();
  Recurrence<kRound>{p, tokens}.run();
}

// Of three blocks on a multiprocessor, two have their states in flight while one computes.
extern "C" __global__ void __launch_bounds__(kThreads, 3) delta_recurrent(const __grid_constant__ DeltaParams p) {
  recur<1>(p);
}

extern "C" __global__ void __launch_bounds__(kThreads, 2) delta_rounds(const __grid_constant__ DeltaParams p) {
  recur<8>(p);
}
