// Hopper's warpgroup product: 64 x 16 times 16 x N, running in the background.
//
// Warp w of the group holds rows 16w to 16w + 15 of the result, as N / 8 sets of sums in the
// layout of mma.cuh.
#pragma once

#include "mma.cuh"

// Describes 16 columns of a SharedTile<64> that starts at a multiple of 1,024 bytes.
MIR_DEVICE u64 describe_operand(SharedTile<64> tile, u32 column) {
  constexpr u64 kEightRowsApart = u64(1024 / 16) << 32, kSwizzle128 = u64(1) << 62;
  return kSwizzle128 | kEightRowsApart | ((tile.base & 0x3ffff) / 16 + column * 2);
}

// Describes the 16 columns that come `k` times 16 after those of `first`, in tiles that are
// kPanelBytes apart.
template <u32 kPanelBytes>
MIR_DEVICE u64 later_operand(u64 first, u32 k) {
  return first + (k / 4 * kPanelBytes + k % 4 * 32) / 16;
}

MIR_DEVICE void begin_wgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
MIR_DEVICE void commit_wgmma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
MIR_DEVICE void wait_for_wgmma() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving a use of the sums across a wait.
template <int kSets>
MIR_DEVICE void pin_sums(Sums (&sums)[kSets]) {
#pragma unroll
  for (int i = 0; i < kSets * 4; ++i) asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
}

// Keeps the compiler from computing an operand after begin_wgmma.
MIR_DEVICE void pin_fragment(Fragment& fragment) {
#pragma unroll
  for (u32& word : fragment.words) asm volatile("" : "+r"(word)::"memory");
}

// The instruction names each register, so its text and operands are built by doubling.
#define MIR_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define MIR_NAMES_32 MIR_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define MIR_NAMES_64 MIR_NAMES_32 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define MIR_NAMES_128 MIR_NAMES_64 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define MIR_NAMES_144 MIR_NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define MIR_NAMES_160 MIR_NAMES_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define MIR_NAMES_176 MIR_NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define MIR_NAMES_192 MIR_NAMES_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define MIR_NAMES_208 MIR_NAMES_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define MIR_NAMES_224 MIR_NAMES_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define MIR_NAMES_256 MIR_NAMES_224 \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

#define MIR_SUMS_8(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define MIR_SUMS_16(i) MIR_SUMS_8(i), MIR_SUMS_8(i + 1)
#define MIR_SUMS_32(i) MIR_SUMS_16(i), MIR_SUMS_16(i + 2)
#define MIR_SUMS_64(i) MIR_SUMS_32(i), MIR_SUMS_32(i + 4)
#define MIR_SUMS_128(i) MIR_SUMS_64(i), MIR_SUMS_64(i + 8)
#define MIR_SUMS_144(i) MIR_SUMS_128(i), MIR_SUMS_16(i + 16)
#define MIR_SUMS_160(i) MIR_SUMS_128(i), MIR_SUMS_32(i + 16)
#define MIR_SUMS_176(i) MIR_SUMS_160(i), MIR_SUMS_16(i + 20)
#define MIR_SUMS_192(i) MIR_SUMS_128(i), MIR_SUMS_64(i + 16)
#define MIR_SUMS_208(i) MIR_SUMS_192(i), MIR_SUMS_16(i + 24)
#define MIR_SUMS_224(i) MIR_SUMS_192(i), MIR_SUMS_32(i + 24)
#define MIR_SUMS_256(i) MIR_SUMS_128(i), MIR_SUMS_128(i + 16)

// A comes from shared memory, or from registers that must not change until the product is done. In FP8 the
// same bytes are 32 columns, and the product either adds to the sums or overwrites them.
#define MIR_WGMMA(N, SHARED_OPERANDS, REGISTER_OPERANDS, ADDS)                                                    \
  template <bool kAdds>                                                                                           \
  MIR_DEVICE void wgmma_fp8(Sums (&sums)[N / 8], const Fragment& a, u64 b) {                                      \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k32.f32.e4m3.e4m3 {" MIR_NAMES_##N "}, "                 \
                 REGISTER_OPERANDS ", " ADDS ", 1, 1;"                                                            \
                 : MIR_SUMS_##N(0)                                                                                \
                 : "r"(a.words[0]), "r"(a.words[1]), "r"(a.words[2]), "r"(a.words[3]), "l"(b), "n"(int(kAdds)));  \
  }                                                                                                               \
  MIR_DEVICE void wgmma(Sums (&sums)[N / 8], u64 a, u64 b) {                                                      \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.bf16.bf16 {" MIR_NAMES_##N "}, " SHARED_OPERANDS \
                 ", 1, 1, 1, 0, 0;"                                                                               \
                 : MIR_SUMS_##N(0)                                                                                \
                 : "l"(a), "l"(b));                                                                               \
  }                                                                                                               \
  MIR_DEVICE void wgmma(Sums (&sums)[N / 8], const Fragment& a, u64 b) {                                          \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.bf16.bf16 {" MIR_NAMES_##N "}, "                 \
                 REGISTER_OPERANDS ", 1, 1, 1, 0;"                                                                \
                 : MIR_SUMS_##N(0)                                                                                \
                 : "r"(a.words[0]), "r"(a.words[1]), "r"(a.words[2]), "r"(a.words[3]), "l"(b));                   \
  }

MIR_WGMMA(16, "%8, %9", "{%8, %9, %10, %11}, %12", "%13")
MIR_WGMMA(32, "%16, %17", "{%16, %17, %18, %19}, %20", "%21")
MIR_WGMMA(64, "%32, %33", "{%32, %33, %34, %35}, %36", "%37")
MIR_WGMMA(128, "%64, %65", "{%64, %65, %66, %67}, %68", "%69")
MIR_WGMMA(144, "%72, %73", "{%72, %73, %74, %75}, %76", "%77")
MIR_WGMMA(160, "%80, %81", "{%80, %81, %82, %83}, %84", "%85")
MIR_WGMMA(176, "%88, %89", "{%88, %89, %90, %91}, %92", "%93")
MIR_WGMMA(192, "%96, %97", "{%96, %97, %98, %99}, %100", "%101")
MIR_WGMMA(208, "%104, %105", "{%104, %105, %106, %107}, %108", "%109")
MIR_WGMMA(224, "%112, %113", "{%112, %113, %114, %115}, %116", "%117")
MIR_WGMMA(256, "%128, %129", "{%128, %129, %130, %131}, %132", "%133")

// Describes 16 rows of B whose rows are summed over. Its columns lie in SharedTile<64>s that are
// `panel_bytes` apart, and start at multiples of 1,024 bytes.
MIR_DEVICE u64 describe_transposed_operand(u32 address, u32 panel_bytes) {
  return describe_operand({address}, 0) | u64(panel_bytes / 16) << 16;
}

// Overwrites the sums, which saves clearing them.
#define MIR_WGMMA_ANEW(N, OPERANDS)                                                                        \
  MIR_DEVICE void wgmma_anew(Sums (&sums)[N / 8], u64 a, u64 b) {                                          \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.bf16.bf16 {" MIR_NAMES_##N "}, " OPERANDS \
                 ", 0, 1, 1, 0, 0;"                                                                        \
                 : MIR_SUMS_##N(0)                                                                         \
                 : "l"(a), "l"(b));                                                                        \
  }

MIR_WGMMA_ANEW(32, "%16, %17")
MIR_WGMMA_ANEW(64, "%32, %33")
MIR_WGMMA_ANEW(128, "%64, %65")

// B comes from describe_transposed_operand.
#define MIR_WGMMA_TRANSPOSED(N, OPERANDS)                                                                  \
  MIR_DEVICE void wgmma_transposed(Sums (&sums)[N / 8], const Fragment& a, u64 b) {                        \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.bf16.bf16 {" MIR_NAMES_##N "}, " OPERANDS \
                 ", 1, 1, 1, 1;"                                                                           \
                 : MIR_SUMS_##N(0)                                                                         \
                 : "r"(a.words[0]), "r"(a.words[1]), "r"(a.words[2]), "r"(a.words[3]), "l"(b));            \
  }

MIR_WGMMA_TRANSPOSED(64, "{%32, %33, %34, %35}, %36")
MIR_WGMMA_TRANSPOSED(128, "{%64, %65, %66, %67}, %68")
MIR_WGMMA_TRANSPOSED(256, "{%128, %129, %130, %131}, %132")
