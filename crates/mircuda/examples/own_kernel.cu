extern "C" __global__ void scale(float* values, float factor, unsigned len) {
  const unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index < len) values[index] *= factor;
}
