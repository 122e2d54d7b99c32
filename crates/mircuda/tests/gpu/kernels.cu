// The kernels of the GPU tests. NVRTC compiles them, with no headers.

using u32 = unsigned int;
using u64 = unsigned long long;

__device__ u64 nanoseconds() {
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

__device__ void pause(u32 milliseconds) {
    const u64 start = nanoseconds();
    while (nanoseconds() - start < milliseconds * 1000000ull) {}
}

// Keeps a stream busy, so that work which is wrongly ordered overtakes it.
extern "C" __global__ void stall(u32 milliseconds) { pause(milliseconds); }

extern "C" __global__ void add(const u32* input, const u32* extra, u32* output, u32 amount, u32 len) {
    const u32 i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < len) output[i] = input[i] + amount + (extra ? extra[i] : 0);
}

struct Store {
    u64* target;
    u64 value;
};

extern "C" __global__ void store(Store params) { *params.target = params.value; }

#ifndef CONSTANT
#define CONSTANT 0
#endif

extern "C" __global__ void store_constant(Store params) { *params.target = CONSTANT; }

extern "C" __global__ void crash() { __trap(); }

// Passes a word through the far end of dynamic shared memory.
extern "C" __global__ void through_shared(u32* output, u32 words) {
    extern __shared__ u32 shared[];
    if (threadIdx.x == 1) shared[words - 1] = words;
    __syncthreads();
    if (threadIdx.x == 0) *output = shared[words - 1];
}

#if __CUDA_ARCH__ >= 900

// Lets the next kernel start at once, and counts only after a pause.
extern "C" __global__ void count_late(u32* counter) {
    asm volatile("griddepcontrol.launch_dependents;");
    asm volatile("griddepcontrol.wait;" ::: "memory");
    const u32 before = *counter;
    pause(1);
    *counter = before + 1;
}

extern "C" __global__ void cluster_ranks(u32* ranks) {
    u32 rank;
    asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    ranks[blockIdx.x] = rank;
}

struct alignas(64) TensorMap {
    u64 opaque[16];
};

// Copies the box at (column, row) to `output`, with a thread for each of its words.
extern "C" __global__ void load_box(const __grid_constant__ TensorMap map, u32* output, u32 column,
                                    u32 row) {
    __shared__ alignas(128) u32 box[256];
    __shared__ u64 arrival;
    const u32 to = __cvta_generic_to_shared(box);
    const u32 barrier = __cvta_generic_to_shared(&arrival);
    if (threadIdx.x == 0) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(barrier) : "memory");
        asm volatile("fence.proxy.async;" ::: "memory");
    }
    __syncthreads();
    if (threadIdx.x == 0) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier),
                     "r"(blockDim.x * 4)
                     : "memory");
        asm volatile(
            "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
            " [%0], [%1, {%2, %3}], [%4];" ::"r"(to),
            "l"(&map), "r"(column), "r"(row), "r"(barrier)
            : "memory");
    }
    for (u32 done = 0; !done;) {
        asm volatile(
            "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], 0;"
            " selp.u32 %0, 1, 0, p; }"
            : "=r"(done)
            : "r"(barrier)
            : "memory");
    }
    output[threadIdx.x] = box[threadIdx.x];
}

#endif
