// Copies from device memory to shared memory that bypass registers and complete in groups.
#pragma once

#include "device.cuh"

// Copies 16 bytes, or writes zeros and reads nothing if `is_valid` is false.
MIR_DEVICE void copy_async(u32 target, const void* source, bool is_valid = true) {
  asm volatile(
      "{ .reg .pred ignored; setp.eq.u32 ignored, %2, 0;\n"
      "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, ignored; }" ::"r"(target),
      "l"(source), "r"(u32(is_valid))
      : "memory");
}

// The same under a condition, with no branch.
MIR_DEVICE void copy_async_if(bool is_wanted, u32 target, const void* source, bool is_valid = true) {
  asm volatile(
      "{ .reg .pred wanted, ignored; setp.ne.u32 wanted, %2, 0; setp.eq.u32 ignored, %3, 0;\n"
      "@wanted cp.async.cg.shared.global.L2::128B [%0], [%1], 16, ignored; }" ::"r"(target),
      "l"(source), "r"(u32(is_wanted)), "r"(u32(is_valid))
      : "memory");
}

// The same through the L1 cache, for what neighbouring blocks read too.
MIR_DEVICE void copy_cached_if(bool is_wanted, u32 target, const void* source, bool is_valid) {
  asm volatile(
      "{ .reg .pred wanted, ignored; setp.ne.u32 wanted, %2, 0; setp.eq.u32 ignored, %3, 0;\n"
      "@wanted cp.async.ca.shared.global.L2::128B [%0], [%1], 16, ignored; }" ::"r"(target),
      "l"(source), "r"(u32(is_wanted)), "r"(u32(is_valid))
      : "memory");
}

// The same shared address, which the assembler cannot take apart. Where ptxas 13.0 keeps a term of
// copy_once's target in a uniform register, it emits an illegal instruction, and the GPU tests crash.
MIR_DEVICE u32 opaque_address(u32 address) { return address & 0xffffff; }

// Like copy_async_if, for what is read once. That should leave the L2 cache first, and not push out
// activations and code. The portable build has no such hint, since a driver may have the same fault.
MIR_DEVICE void copy_once_if(bool is_wanted, u32 target, const void* source, bool is_valid = true) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;\n"
      ".reg .pred wanted, ignored; setp.ne.u32 wanted, %2, 0; setp.eq.u32 ignored, %3, 0;\n"
      "@wanted cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, ignored, policy; }" ::"r"(target),
      "l"(source), "r"(u32(is_wanted)), "r"(u32(is_valid))
      : "memory");
#else
  copy_async_if(is_wanted, target, source, is_valid);
#endif
}

MIR_DEVICE void copy_once(u32 target, const void* source, bool is_valid = true) {
  copy_once_if(true, target, source, is_valid);
}

MIR_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Returns when at most kPending of this thread's newest groups are still in flight.
template <int kPending>
MIR_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// The same for up to 6 that are known only at run time.
MIR_DEVICE void wait_for_copies(u32 pending) {
  if (pending < 3)
    return pending == 2 ? wait_for_copies<2>() : pending == 1 ? wait_for_copies<1>() : wait_for_copies<0>();
  if (pending < 5) return pending == 3 ? wait_for_copies<3>() : wait_for_copies<4>();
  pending == 5 ? wait_for_copies<5>() : wait_for_copies<6>();
}

MIR_DEVICE void wait_for_all_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

MIR_DEVICE void store_shared(u32 target, const Chunk& chunk) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(target), "r"(chunk.words[0]), "r"(chunk.words[1]),
               "r"(chunk.words[2]), "r"(chunk.words[3])
               : "memory");
}
