// `DenseMatmulPlan` without cuBLASLt: output = alpha * input * transpose(weight) + beta * output.
#include "tiled_product.cuh"

template <class Out>
MIR_DEVICE void matmul(const bf16* input, const bf16* weight, Out* output, u32 m, u32 n, u32 k, float alpha,
                       float beta) {
  const Product product{
      .input = input,
      .weight = {.values = weight, .features = n, .columns = k, .rows = n},
      .epilogue = {.output = output,
                   .rows = m,
                   .output_features = n,
                   .output_stride = n,
                   .is_f32 = sizeof(Out) == 4,
                   .scale = alpha,
                   .keep = beta},
  };
  const u32 steps = ceil_div(k, tiled::kColumns);
  tiled::multiply<128, tiled::Bf16Weights>({product, {.tile_steps = steps, .run_steps = steps}, 3});
}

#define MIR_MATMUL(NAME, OUT)                                                                        \
  extern "C" __global__ void __launch_bounds__(tiled::kThreads, 2)                                   \
      NAME(const bf16* input, const bf16* weight, OUT* output, u32 m, u32 n, u32 k, float alpha, float beta) { \
    matmul(input, weight, output, m, n, k, alpha, beta);                                             \
  }

MIR_MATMUL(matmul_bf16, bf16)
MIR_MATMUL(matmul_f32, float)
