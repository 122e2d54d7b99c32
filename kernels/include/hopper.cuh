// Hopper's asynchronous machinery: transaction barriers, bulk tensor copies and clusters.
#pragma once

#include "mma.cuh"

// A barrier in shared memory that counts arrivals and the bytes of bulk copies.
struct Barrier {
  u64 state;

  MIR_DEVICE void init(u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  MIR_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Arrives at this barrier's twin in block `rank` of the cluster.
  MIR_DEVICE void arrive_in_block(u32 rank) {
    asm volatile(
        "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;\n"
        "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(shared_address(this)),
        "r"(rank)
        : "memory");
  }

  MIR_DEVICE void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  // Whether the phase of that parity has completed. A new barrier has completed parity 1.
  MIR_DEVICE bool has_completed(u32 parity) {
    u32 is_done;
    asm volatile(
        "{ .reg .pred done; mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2; selp.u32 %0, 1, 0, done; }"
        : "=r"(is_done)
        : "r"(shared_address(this)), "r"(parity)
        : "memory");
    return is_done;
  }

  // Returns once it has.
  MIR_DEVICE void wait(u32 parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra retry; }" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

// A position in a ring of stages, with the parity of the lap.
struct RingPosition {
  u32 stage = 0, parity = 0;

  MIR_DEVICE void advance(u32 stages) {
    if (++stage == stages) stage = 0, parity ^= 1;
  }
};

// Makes this thread's shared-memory writes visible to bulk copies and warpgroup products.
MIR_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

MIR_DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

MIR_DEVICE void load_box(u32 target, const TensorMap& map, u32 column, u32 row, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(
          target),
      "l"(&map), "r"(column), "r"(row), "r"(shared_address(&barrier))
      : "memory");
}

// Copies a multiple of 16 bytes between aligned addresses.
MIR_DEVICE void load_bytes(u32 target, const void* source, u32 bytes, Barrier& barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(target),
               "l"(source), "r"(bytes), "r"(shared_address(&barrier))
               : "memory");
}

// What is read once should leave the L2 cache first, and not push out activations and code.
MIR_DEVICE u64 cache_policy(bool is_read_once) {
  u64 first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return is_read_once ? first : normal;
}

MIR_DEVICE void load_box(u32 target, const TensorMap& map, u32 column, u32 row, Barrier& barrier, u64 policy) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1, {%2, "
      "%3}], "
      "[%4], %5;" ::"r"(target),
      "l"(&map), "r"(column), "r"(row), "r"(shared_address(&barrier)), "l"(policy)
      : "memory");
}

// One read fills the same place, and signals the same barrier, in both blocks of a cluster of two.
MIR_DEVICE void load_box_for_pair(u32 target, const TensorMap& map, u32 column, u32 row, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], "
      "[%1, {%2, %3}], [%4], %5;" ::"r"(target),
      "l"(&map), "r"(column), "r"(row), "r"(shared_address(&barrier)), "h"(uint16_t(3))
      : "memory");
}

// True in one lane of the warp. Unlike a test of the lane's number, it lets the compiler keep the
// operands of bulk copies in uniform registers.
MIR_DEVICE bool is_elected() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// Stores a box, or adds it to what is there.
MIR_DEVICE void store_box(const TensorMap& map, u32 column, u32 row, u32 source, bool adds) {
  if (adds) {
    asm volatile("cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.bulk_group [%0, {%1, %2}], [%3];" ::"l"(&map),
                 "r"(column), "r"(row), "r"(source)
                 : "memory");
  } else {
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(&map),
                 "r"(column), "r"(row), "r"(source)
                 : "memory");
  }
}

MIR_DEVICE void commit_box_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Returns when all but the newest kPending groups of stores have read their shared memory.
template <int kPending>
MIR_DEVICE void wait_for_box_reads() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// Each lane names one 16-byte row, as for load_matrices.
MIR_DEVICE void store_matrices_transposed(u32 address, const Fragment& f) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(f.words[0]), "r"(f.words[1]), "r"(f.words[2]), "r"(f.words[3])
               : "memory");
}

// A warpgroup gives up registers, or takes those that another gave up.
template <u32 kRegisters>
MIR_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <u32 kRegisters>
MIR_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Sends four floats to the cluster's first block, at its twins of `target` and of the barrier that counts their bytes.
MIR_DEVICE void send_to_first_block(u32 target, const Sums& sums, Barrier& barrier) {
  asm volatile(
      "{ .reg .b32 target, barrier; mapa.shared::cluster.u32 target, %0, 0; mapa.shared::cluster.u32 barrier, %1, 0;\n"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [target], {%2, %3, %4, %5}, [barrier]; }" ::"r"(
          target),
      "r"(shared_address(&barrier)), "f"(sums[0]), "f"(sums[1]), "f"(sums[2]), "f"(sums[3])
      : "memory");
}

// Likewise one float, to block `rank`.
MIR_DEVICE void send_to_block(u32 rank, u32 target, float value, Barrier& barrier) {
  asm volatile(
      "{ .reg .b32 target, barrier; mapa.shared::cluster.u32 target, %0, %3; mapa.shared::cluster.u32 barrier, %1, %3;\n"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [target], %2, [barrier]; }" ::"r"(target),
      "r"(shared_address(&barrier)), "f"(value), "r"(rank)
      : "memory");
}

MIR_DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// Counts this thread at a barrier of sync_threads, and goes on.
MIR_DEVICE void pass_threads(u32 barrier, u32 threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Arrives once this thread's earlier calls of copy_async have completed.
MIR_DEVICE void arrive_after_copies(Barrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&barrier)) : "memory");
}
