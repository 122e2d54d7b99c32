// Attention for a ragged batch on Hopper, in which a block of queries goes through all its keys at once.
#include "prefill_warpgroup.cuh"

struct Uncut {
  template <class Element, class Rings>
  MIR_DEVICE static void work(const PrefillParams& params, Producer<Element, Rings>& producer) {
    for_each_block<typename Rings::Block>(params, TakenSequences{params}, [&](const auto& block) {
      producer.fetch_queries(block);
      producer.fetch_keys_and_values(block, block.visible_to_any());
    });
  }

  template <class Element, class Rings>
  MIR_DEVICE static void work(const PrefillParams& params, Consumer<Element, Rings>& consumer) {
    for_each_block<typename Rings::Block>(params, TakenSequences{params}, [&](const auto& block) {
      const u32 queries = consumer.take_queries(block);
      const auto result = consumer.attend(block, queries, block.visible_to_any(), true);
      block.store(consumer.first_row(), result.softmax, result.output, consumer.first_value());
    });
  }
};

MIR_WARPGROUP_PREFILLS(warpgroup_prefill, Uncut)
