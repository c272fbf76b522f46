// Enough of CUDA to run a kernel on CPU threads, and the driver's functions that start it.
//
// Each thread of a block is a thread of its own, and only __syncthreads() holds them together. There
// is no warpSize and no shuffle, so a kernel that works here works with warps of any width.
#include <dlfcn.h>
#include <math.h>
#include <pthread.h>
#include <stddef.h>
#include <string.h>

#define __device__
#define __global__
#define __shared__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __uint_as_float(bits) __builtin_bit_cast(float, bits)
#define __float_as_uint(value) __builtin_bit_cast(unsigned, value)
#define __builtin_amdgcn_fdot2(a, b, sum, clamp) ((float)a[0] * b[0] + (float)a[1] * b[1] + sum)
#define __syncthreads() pthread_barrier_wait(&barrier)

struct Index {
    unsigned x, y;
};
static thread_local Index threadIdx, blockIdx;
static Index blockDim, gridDim;
static pthread_barrier_t barrier;

enum { SHARED_BYTES = 48 << 10, INVALID_VALUE = 1, NOT_FOUND = 500, ILLEGAL_ADDRESS = 700 };
float shared_sums[SHARED_BYTES / sizeof(float)];

#include SOURCE

static void (*kernel)(Problem);
static Problem argument;
static unsigned shared_bytes;

static void *run_thread(void *number) {
    threadIdx = {(unsigned)(size_t)number, 0};
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; blockIdx.y++)
        for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++) {
            if (!number) memset(shared_sums, 0xFF, shared_bytes);  // NaN, until it is written
            __syncthreads();
            kernel(argument);
            __syncthreads();
        }
    return NULL;
}

// A module is another copy of this library, which runs its own kernels.
struct Function {
    void *kernel;
    int (*launch)(void *, Index, unsigned, unsigned, void *);
};

extern "C" {
void *last_stream;

int launch(void *function, Index grid, unsigned threads, unsigned bytes, void *problem) {
    if (!grid.x || !grid.y || grid.y > 65535 || threads > MOST_THREADS || bytes > SHARED_BYTES)
        return INVALID_VALUE;
    kernel = (void (*)(Problem))function, argument = *(Problem *)problem;
    gridDim = grid, blockDim = {threads, 1}, shared_bytes = bytes;
    memset(shared_sums, 0xFF, SHARED_BYTES);
    pthread_t started[MOST_THREADS];
    pthread_barrier_init(&barrier, NULL, threads);
    for (size_t n = 0; n < threads; n++) pthread_create(&started[n], NULL, run_thread, (void *)n);
    for (size_t n = 0; n < threads; n++) pthread_join(started[n], NULL);
    pthread_barrier_destroy(&barrier);
    for (; bytes < SHARED_BYTES; bytes++)
        if (((unsigned char *)shared_sums)[bytes] != 0xFF) return ILLEGAL_ADDRESS;
    return 0;
}

int cuModuleLoad(void **module, const char *path) {
    return (*module = dlopen(path, RTLD_NOW)) ? 0 : NOT_FOUND;
}

int cuModuleGetFunction(Function **function, void *module, const char *name) {
    *function = new Function{dlsym(module, name), (decltype(&launch))dlsym(module, "launch")};
    return (*function)->kernel ? 0 : NOT_FOUND;
}

int cuLaunchKernel(Function *function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                   unsigned block_x, unsigned block_y, unsigned block_z, unsigned bytes,
                   void *stream, void **arguments, void **extra) {
    if (grid_z != 1 || block_y != 1 || block_z != 1 || extra) return INVALID_VALUE;
    last_stream = stream;
    return function->launch(function->kernel, {grid_x, grid_y}, block_x, bytes, arguments[0]);
}

int cuGetErrorName(int status, const char **name) {
    *name = status == NOT_FOUND       ? "CUDA_ERROR_NOT_FOUND"
            : status == INVALID_VALUE ? "CUDA_ERROR_INVALID_VALUE"
                                      : "CUDA_ERROR_ILLEGAL_ADDRESS";
    return 0;
}
}
