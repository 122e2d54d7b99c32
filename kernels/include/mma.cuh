// The warp-level tensor-core product, 16 x 16 times 16 x 8, and the loads that feed it.
//
// With g = lane / 4 and t = lane % 4, a lane holds
//   of A:    (g, 2t..2t+1), (g+8, 2t..2t+1), (g, 2t+8..2t+9), (g+8, 2t+8..2t+9)
//   of B:    (2t..2t+1, g), (2t+8..2t+9, g)
//   of sums: (g, 2t), (g, 2t+1), (g+8, 2t), (g+8, 2t+1)
#pragma once

#include "device.cuh"

// Four 8 x 8 BF16 matrices: one A operand, or two B operands.
struct Fragment {
  u32 words[4];
};

using Sums = float[4];

MIR_DEVICE void mma(Sums& sums, const Fragment& a, u32 b_low, u32 b_high) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a.words[0]), "r"(a.words[1]), "r"(a.words[2]), "r"(a.words[3]), "r"(b_low), "r"(b_high));
}

// Multiplies by the first (0) or second (1) B operand of `b`.
MIR_DEVICE void mma(Sums& sums, const Fragment& a, const Fragment& b, int operand) {
  mma(sums, a, b.words[2 * operand], b.words[2 * operand + 1]);
}

// Each lane names one 16-byte row: row lane % 8 of matrix lane / 8.
MIR_DEVICE Fragment load_matrices(u32 address) {
  Fragment f;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(f.words[0]), "=r"(f.words[1]), "=r"(f.words[2]), "=r"(f.words[3])
               : "r"(address)
               : "memory");
  return f;
}

MIR_DEVICE Fragment load_matrices_transposed(u32 address) {
  Fragment f;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(f.words[0]), "=r"(f.words[1]), "=r"(f.words[2]), "=r"(f.words[3])
               : "r"(address)
               : "memory");
  return f;
}

MIR_DEVICE u32 transpose_matrix(u32 word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

// A swizzled BF16 tile in shared memory. Its loads take a corner of 16 x 16 values, in units of 16.
template <u32 kColumns>
struct SharedTile {
  static_assert(kColumns % 64 == 0, "the swizzle needs rows of a multiple of 128 bytes");
  static constexpr u32 kRowBytes = kColumns * 2;
  static constexpr u32 kChunks = kColumns / 8;

  u32 base;

  MIR_DEVICE u32 at(u32 row, u32 chunk) const { return base + swizzled_offset(row, chunk, kRowBytes); }

  MIR_DEVICE Fragment load_a(u32 row, u32 column) const {
    return load_matrices(at(row * 16 + lane_id() % 16, column * 2 + lane_id() / 16));
  }

  // Two B operands from a tile whose columns are summed over: rows 0 to 7, and rows 8 to 15.
  MIR_DEVICE Fragment load_b(u32 row, u32 column) const {
    return load_matrices(at(row * 16 + lane_id() / 16 * 8 + lane_id() % 8, column * 2 + lane_id() / 8 % 2));
  }

  // Two B operands from a tile whose rows are summed over: columns 0 to 7, and columns 8 to 15.
  MIR_DEVICE Fragment load_b_transposed(u32 row, u32 column) const {
    return load_matrices_transposed(at(row * 16 + lane_id() % 16, column * 2 + lane_id() / 16));
  }
};
