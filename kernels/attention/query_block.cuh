// The unit of work of prefill attention: kQueries consecutive queries of one sequence and KV head.
//
// Queries count through the heads of a token first, so any number of query heads shares each tile
// of keys. Tiles start at multiples of their size, so a query sums in the same order in any block.
#pragma once

#include "heads.cuh"
#include "sequences.cuh"
#include "softmax.cuh"

// Whether a launch serves a sequence.
struct TakenSequences {
  const PrefillParams& params;

  MIR_DEVICE bool operator()(const Sequence& sequence) const {
    return sequence.rows >= params.min_rows && has_buffers(params.attention.batch, sequence);
  }
};

template <u32 kQueries>
class QueryBlock {
 public:
  // The blocks of the sequences that a launch `takes`. A whole warp must call it.
  template <class Takes>
  MIR_DEVICE static u32 count(const PrefillParams& params, const Takes& takes) {
    const Batch& batch = params.attention.batch;
    return sum_over_sequences(batch, batch.count, blocks_of(params, takes)) * params.attention.cache.heads;
  }

  // The first block of a sequence.
  MIR_DEVICE QueryBlock(const PrefillParams& params, const Sequence& sequence, u32 kv_head)
      : p_(params.attention), ends_(params.ends), sequence_(sequence), kv_head_(kv_head), first_query_(0) {}

  // Block `number` of `count`. Later queries see more keys, so theirs come first.
  template <class Takes>
  MIR_DEVICE QueryBlock(const PrefillParams& params, const Takes& takes, u32 number, u32 count)
      : p_(params.attention), ends_(params.ends) {
    const u32 block = (count - 1 - number) / p_.cache.heads;
    const Owner owner = find_owner(p_.batch, block, blocks_of(params, takes));
    sequence_ = p_.batch.sequences[owner.index];
    kv_head_ = number % p_.cache.heads, first_query_ = (block - owner.first) * kQueries;
  }

  MIR_DEVICE CachedHead cached() const { return {p_.cache, p_.batch, sequence_.first_page, kv_head_}; }

  MIR_DEVICE Source source(u32 row, u32 offset) const {
    const bf16* query = query_of(p_.heads, batch_row(row), head(row), p_.cache.key_size);
    return Source{reinterpret_cast<const uint8_t*>(query), int(p_.cache.key_size * sizeof(bf16))}.after(offset);
  }

  MIR_DEVICE u32 position(u32 row) const { return sequence_.length - sequence_.rows + query(row) / p_.group; }
  MIR_DEVICE Span visible(u32 row) const { return {first_visible(p_, position(row)), end(row)}; }

  // The keys that any of the queries sees, and those that all do.
  MIR_DEVICE Span visible_to_any() const { return {visible(0).begin, visible(kQueries - 1).end}; }
  MIR_DEVICE Span visible_to_all() const { return {visible(kQueries - 1).begin, visible(0).end}; }

  // Those of the whole sequence.
  MIR_DEVICE u32 queries() const { return sequence_.rows * p_.group; }

  MIR_DEVICE float sink(u32 row) const {
    return p_.sinks != nullptr ? __fmul_rn(p_.sinks[head(row)], kLog2e) : -INFINITY;
  }

  MIR_DEVICE bf16* output(u32 row) const {
    return p_.output + (u64(batch_row(row)) * p_.heads.query_heads + head(row)) * p_.cache.value_size;
  }

  // A warp writes the 16 queries from `first_row` on. Their sums begin at element `first_value`.
  template <int kSets>
  MIR_DEVICE void store(u32 first_row, const RunningSoftmax& softmax, const Sums (&sums)[kSets],
                        u32 first_value = 0) const {
#pragma unroll
    for (u32 r = 0; r < 2; ++r) {
      const u32 row = first_row + r * 8 + lane_id() / 4, size = p_.cache.value_size;
      const u32 count = query(row) == first_query_ + row ? size - min(first_value, size) : 0;
      softmax.store(sums, r, output(row) + first_value, count, sink(row), p_.value_scale);
      if (p_.log_weights != nullptr)
        p_.log_weights[batch_row(row) * p_.heads.query_heads + head(row)] = softmax.log_weight(r);
    }
  }

 private:
  template <class Takes>
  MIR_DEVICE static auto blocks_of(const PrefillParams& params, const Takes& takes) {
    return [&](const Sequence& s) { return takes(s) ? ceil_div(s.rows * params.attention.group, kQueries) : 0; };
  }

  // The bounds keep any list of ends within the sequence's pages.
  MIR_DEVICE u32 end(u32 row) const {
    const u32 next = position(row) + 1;
    return ends_ == nullptr ? next : min(max(ends_[batch_row(row)], next), sequence_.length);
  }

  // Rows past the sequence's last query repeat it.
  MIR_DEVICE u32 query(u32 row) const { return min(first_query_ + row, queries() - 1); }
  MIR_DEVICE u32 batch_row(u32 row) const { return sequence_.first_row + query(row) / p_.group; }
  MIR_DEVICE u32 head(u32 row) const { return kv_head_ * p_.group + query(row) % p_.group; }

  const AttentionParams& p_;
  const u32* const& ends_;
  Sequence sequence_;
  u32 kv_head_, first_query_;
};
