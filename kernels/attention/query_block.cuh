// The unit of work of prefill attention: kQueries consecutive queries of one sequence and KV head.
//
// Queries count through the heads of a token first, so any number of query heads shares each tile
// of keys. Tiles start at multiples of their size, so a query sums in the same order in any block.
#pragma once

#include "heads.cuh"
#include "sequences.cuh"
#include "softmax.cuh"

template <u32 kQueries>
class QueryBlock {
 public:
  // The blocks of the batch. A whole warp must call it.
  MIR_DEVICE static u32 count(const PrefillParams& params) {
    const Batch& batch = params.attention.batch;
    const u32 blocks = sum_over_sequences(batch, batch.count, [&](const Sequence& s) { return blocks_of(params, s); });
    return blocks * params.attention.cache.heads;
  }

  // Block `number` of `count`. Later queries see more keys, so theirs come first.
  MIR_DEVICE QueryBlock(const PrefillParams& params, u32 number, u32 count) : p_(params.attention), ends_(params.ends) {
    const u32 block = (count - 1 - number) / p_.cache.heads;
    const Owner owner = find_owner(p_.batch, block, [&](const Sequence& s) { return blocks_of(params, s); });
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

  // A warp writes the 16 queries from `first_row` on. Their sums begin at element `first_value`.
  template <int kSets>
  MIR_DEVICE void store(u32 first_row, const RunningSoftmax& softmax, const Sums (&sums)[kSets],
                        u32 first_value = 0) const {
#pragma unroll
    for (u32 r = 0; r < 2; ++r) {
      const u32 row = first_row + r * 8 + lane_id() / 4, size = p_.cache.value_size;
      bf16* target = p_.output + (u64(batch_row(row)) * p_.heads.query_heads + head(row)) * size + first_value;
      const float sink = p_.sinks != nullptr ? __fmul_rn(p_.sinks[head(row)], kLog2e) : -INFINITY;
      softmax.store(sums, r, target, query(row) == first_query_ + row ? size - first_value : 0, sink, p_.value_scale);
      if (p_.log_weights != nullptr) p_.log_weights[batch_row(row) * p_.heads.query_heads + head(row)] = softmax.log_weight(r);
    }
  }

 private:
  MIR_DEVICE static u32 blocks_of(const PrefillParams& params, const Sequence& sequence) {
    const bool is_taken = sequence.rows >= params.min_rows && has_buffers(params.attention.batch, sequence);
    return is_taken ? ceil_div(sequence.rows * params.attention.group, kQueries) : 0;
  }

  // The bounds keep any list of ends within the sequence's pages.
  MIR_DEVICE u32 end(u32 row) const {
    const u32 next = position(row) + 1;
    return ends_ == nullptr ? next : min(max(ends_[batch_row(row)], next), sequence_.length);
  }

  // Rows past the sequence's last query repeat it.
  MIR_DEVICE u32 query(u32 row) const { return min(first_query_ + row, sequence_.rows * p_.group - 1); }
  MIR_DEVICE u32 batch_row(u32 row) const { return sequence_.first_row + query(row) / p_.group; }
  MIR_DEVICE u32 head(u32 row) const { return kv_head_ * p_.group + query(row) % p_.group; }

  const AttentionParams& p_;
  const u32* const& ends_;
  Sequence sequence_;
  u32 kv_head_, first_query_;
};
