// The vocabulary of every kernel: threads, BF16 packing, reductions, launch order and faults.
#pragma once

#include "layout.h"
#include "numbers.h"
#include "params/common.h"

#define MIR_DEVICE __device__ __forceinline__

using u32 = uint32_t;
using u64 = uint64_t;

constexpr u32 kAllLanes = 0xffffffff;
constexpr u32 kNoToken = 0xffffffff;
constexpr float kLog2e = 1.4426950409f;

MIR_DEVICE u32 lane_id() { return threadIdx.x % 32; }

// The shuffle tells the compiler that the value is the same across the warp.
MIR_DEVICE u32 warp_id() { return __shfl_sync(kAllLanes, threadIdx.x / 32, 0); }

// Keeps a value that the whole warp shares in a register. The compiler would rather derive it again
// in each turn of a loop, on the uniform datapath, where a chain of operations is slow.
MIR_DEVICE u32 held(u32 value) { return __shfl_sync(kAllLanes, value, 0); }

MIR_DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

template <class... Pointers>
MIR_DEVICE bool are_aligned(const Pointers*... pointers) {
  return (u64(pointers) | ...) % 16 == 0;
}

MIR_DEVICE u32 pack_bf16(float low, float high) {
  u32 word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

// Eight BF16 values: what one thread moves with one instruction.
struct alignas(16) Chunk {
  u32 words[4];

  MIR_DEVICE static Chunk load(const bf16* source) { return *reinterpret_cast<const Chunk*>(source); }
  MIR_DEVICE void store(bf16* target) const { *reinterpret_cast<Chunk*>(target) = *this; }

  MIR_DEVICE u32 bits(int index) const { return index % 2 ? words[index / 2] >> 16 : words[index / 2] & 0xffff; }
  MIR_DEVICE float operator[](int index) const {
    return index % 2 ? high_bf16(words[index / 2]) : low_bf16(words[index / 2]);
  }

  // The chunk whose element i is `element(i)`.
  template <class Element>
  MIR_DEVICE static Chunk of(Element element) {
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < 4; ++i) chunk.words[i] = pack_bf16(element(2 * i), element(2 * i + 1));
    return chunk;
  }

  MIR_DEVICE float sum_of_squares() const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) sum += (*this)[i] * (*this)[i];
    return sum;
  }
};

// A barrier among `threads` threads. Number 0 belongs to __syncthreads.
MIR_DEVICE void sync_threads(u32 barrier, u32 threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Reductions over the lanes whose ids differ only in the bits from kLowest to kHighest.
template <int kLowest = 1, int kHighest = 16>
MIR_DEVICE float lanes_sum(float value) {
#pragma unroll
  for (int bit = kLowest; bit <= kHighest; bit *= 2) value += __shfl_xor_sync(kAllLanes, value, bit);
  return value;
}

template <int kLowest = 1, int kHighest = 16>
MIR_DEVICE float lanes_max(float value) {
#pragma unroll
  for (int bit = kLowest; bit <= kHighest; bit *= 2) value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, bit));
  return value;
}

// The sum over a block of whole warps, always in the same order. Each call in a kernel needs a
// number of its own.
template <u32 kCall = 0>
MIR_DEVICE float block_sum(float value) {
  __shared__ float warp_sums[32];
  value = lanes_sum(value);
  if (lane_id() == 0) warp_sums[threadIdx.x / 32] = value;
  __syncthreads();
  return lanes_sum(lane_id() < blockDim.x / 32 ? warp_sums[lane_id()] : 0);
}

MIR_DEVICE float fast_exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

MIR_DEVICE float sigmoid(float value) { return __fdividef(1, 1 + fast_exp2(-kLog2e * value)); }

MIR_DEVICE float inverse_rms(float sum_of_squares, u32 count, const Norm& norm) {
  return rsqrtf(__fdividef(sum_of_squares, float(count)) + norm.epsilon);
}

// Portable PTX has such an instruction as a comment. `cargo xtask ptx` adds a copy for later GPUs, which runs it.
#if __CUDA_ARCH__ >= 900
#define MIR_SINCE_HOPPER ""
#else
#define MIR_SINCE_HOPPER "// since Hopper: "
#endif

// Since Hopper a kernel may start while the one before it still runs. Until this call returns, it may
// read only constant data and write nothing to device memory.
MIR_DEVICE void wait_for_previous_kernel() { asm volatile(MIR_SINCE_HOPPER "griddepcontrol.wait;" ::: "memory"); }

// The next kernel starts once every block has called this or ended.
MIR_DEVICE void release_next_kernel() { asm volatile(MIR_SINCE_HOPPER "griddepcontrol.launch_dependents;"); }

// In this order, the next kernel may rely on all earlier ones having ended.
MIR_DEVICE void wait_and_release() { wait_for_previous_kernel(), release_next_kernel(); }

// A hint, so it is safe on data that an earlier kernel still writes.
MIR_DEVICE void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

MIR_DEVICE void prefetch_to_l1(const void* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }

// The whole block prefetches a vector, which may be null.
MIR_DEVICE void prefetch_vector(const bf16* vector, u32 count) {
  if (vector == nullptr) return;
  for (u32 i = threadIdx.x * 32; i < count; i += blockDim.x * 32) prefetch_to_l2(vector + i);
}

enum class Fault : u64 { Token = 1, Page = 2, Expert = 3, Overflow = 0xfffffffe, Replay = 0xffffffff };

// The host turns the flag into an error at its next synchronization.
MIR_DEVICE void raise_fault(u64* flag, Fault kind, u32 index) {
  *static_cast<volatile u64*>(flag) = u64(kind) << 32 | index;
}
