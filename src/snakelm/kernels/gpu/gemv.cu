// A few rows by an [out, in] weight, with sums in fp32. This is both CUDA and HIP.
//
// The time goes into reading the weight, so each thread asks for 16 bytes of OUTPUTS rows before it
// uses any, and neighbouring threads read neighbouring bytes. A block's sums meet in shared memory.
// Nothing here knows of warps, and no sum's order depends on timing or on the number of rows.
//
// gemv.py defines these:
//   BF16         1 if the input, the bias and the output are bf16, and 0 for fp16
//   BITS         16 for a weight of that type. 8 or 4 for signed integers, high nibble first
//   HALF_SCALES  1 if their scales are fp16, and 0 for fp32
//   OUTPUTS      of a block, whose threads are a multiple of it
//   MOST_THREADS in a block

#ifdef __HIP__
#include <hip/hip_runtime.h>
#endif

#define INLINE static __device__ __forceinline__
#define UNROLLED _Pragma("unroll")

typedef unsigned short Half;  // the bits of an fp16 or a bf16
#if HALF_SCALES
typedef Half Scale;
#else
typedef float Scale;
#endif
struct alignas(16) Chunk {
    unsigned words[4];
};

struct Problem {
    const Chunk *x, *weight;
    const Scale *scales;
    const Half *bias;
    Half *out;
    unsigned rows, outputs, chunks, groups;  // the last two in a row of the weight
};

// NVRTC has no header for fp16, so NVIDIA's instructions are written out.
#ifdef __CUDA_ARCH__
INLINE float from_fp16(Half bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}
INLINE Half to_fp16(float value) {
    Half bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
INLINE unsigned subtract_fp16s(unsigned a, unsigned b) {
    asm("sub.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}
INLINE unsigned and_or(unsigned word, unsigned mask, unsigned bits) {
    asm("lop3.b32 %0, %0, %1, %2, (0xF0 & 0xCC) | 0xAA;" : "+r"(word) : "r"(mask), "r"(bits));
    return word;
}
#else
typedef _Float16 Fp16s __attribute__((vector_size(4)));
INLINE float from_fp16(Half bits) { return __builtin_bit_cast(_Float16, bits); }
INLINE Half to_fp16(float value) { return __builtin_bit_cast(Half, (_Float16)value); }
INLINE Fp16s as_fp16s(unsigned bits) { return __builtin_bit_cast(Fp16s, bits); }
INLINE unsigned subtract_fp16s(unsigned a, unsigned b) {
    return __builtin_bit_cast(unsigned, as_fp16s(a) - as_fp16s(b));
}
INLINE unsigned and_or(unsigned word, unsigned mask, unsigned bits) {
#ifdef __AMDGCN__
    asm("" : "+v"(bits));  // with two constants, it would take two instructions
#endif
    return (word & mask) | bits;
}
#endif

INLINE float widened(Half bits, bool is_bf16 = BF16) {
    return is_bf16 ? __uint_as_float((unsigned)bits << 16) : from_fp16(bits);
}

INLINE float value_of(Scale scale) { return HALF_SCALES ? from_fp16(scale) : scale; }

INLINE Half rounded(float value) {
    if (!BF16) return to_fp16(value);
    unsigned bits = __float_as_uint(value);
    return value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// `sum` plus the dot product of two pairs. Integers come as fp16, which holds them exactly.
INLINE float add_products(unsigned weights, unsigned inputs, float sum) {
#if defined(__gfx906__) && !BF16  // a Z100 has too little arithmetic to widen each number first
    return __builtin_amdgcn_fdot2(as_fp16s(weights), as_fp16s(inputs), sum, false);
#else
    const bool is_bf16 = BF16 && BITS == 16;
    sum = fmaf(widened(weights, is_bf16), widened(inputs), sum);
    return fmaf(widened(weights >> 16, is_bf16), widened(inputs >> 16), sum);
#endif
}

constexpr int FIELDS = 16 / BITS;  // weights in half a word. So a chunk meets that many of x

// A pair is the same field of both halves of a word.
INLINE unsigned weight_pair(const Chunk &chunk, int pair) {
    unsigned word = chunk.words[pair / FIELDS];
    if (BITS == 16) return word;
    // Converting an integer is slow. So it is made unsigned, and put where the mantissa of 1024 or
    // of 64 counts ones. Then a subtraction leaves its value.
    const unsigned both = 0x10001, signs = BITS == 8 ? 0x80808080 : 0x88888888;
    const int byte = pair % FIELDS * BITS / 8, bit = pair % FIELDS * BITS % 8;
    const unsigned power = bit ? 0x5400 : 0x6400, mask = ((1 << BITS) - 1) << bit;
    unsigned offset = and_or((word ^ signs) >> 8 * byte, mask * both, power * both);
    return subtract_fp16s(offset, (power | (signs & mask)) * both);
}

INLINE unsigned number(const Chunk &chunk, int n) { return Half(chunk.words[n / 2] >> n % 2 * 16); }

// The two of 8 inputs that belong to a pair, which counts from 0 to 3.
INLINE unsigned input_pair(const Chunk &x, int pair) {
    int first = pair / FIELDS * 2 * FIELDS + (pair % FIELDS ^ (BITS == 4));
    return number(x, first) | number(x, first + FIELDS) << 16;
}

// Of a matrix. A block that reaches past its last row repeats that one, and stores nothing for it.
template <typename T>
INLINE T entry(const T *matrix, unsigned rows, unsigned columns, unsigned row, unsigned column) {
    // The row is the whole block's, so a thread's own part of the address has only 32 bits.
    const T *start = matrix + (size_t)(row < rows ? row : rows - 1) * columns;
    return *(const T *)((const char *)start + column * (unsigned)sizeof(T));
}

// One chunk of each of a block's rows of the weight.
struct Tile {
    Chunk weights[OUTPUTS];
    Scale scales[OUTPUTS];
};

INLINE void read_tile(const Problem &p, unsigned output, unsigned chunk, Tile &tile) {
    UNROLLED for (int o = 0; o < OUTPUTS; o++)
        tile.weights[o] = entry(p.weight, p.outputs, p.chunks, output + o, chunk);
    if (BITS < 16) {
        unsigned group = chunk / (p.chunks / p.groups);
        UNROLLED for (int o = 0; o < OUTPUTS; o++)
            tile.scales[o] = entry(p.scales, p.outputs, p.groups, output + o, group);
    }
    asm volatile("" ::: "memory");  // or compilers put each load off until its use
}

template <int ROWS>
INLINE void add_tile(const Problem &p, unsigned row, unsigned chunk, const Tile &tile,
                     float (&sums)[ROWS][OUTPUTS]) {
    float unscaled[ROWS][OUTPUTS] = {};
    UNROLLED for (int piece = 0; piece < FIELDS; piece++) {
        Chunk x[ROWS];
        UNROLLED for (int r = 0; r < ROWS; r++)
            x[r] = entry(p.x + piece, p.rows, p.chunks * FIELDS, row + r, chunk * FIELDS);
        UNROLLED for (int pair = 0; pair < 4; pair++)
            UNROLLED for (int o = 0; o < OUTPUTS; o++) {
                unsigned two = weight_pair(tile.weights[o], 4 * piece + pair);
                UNROLLED for (int r = 0; r < ROWS; r++) {
                    float &sum = BITS < 16 ? unscaled[r][o] : sums[r][o];
                    sum = add_products(two, input_pair(x[r], pair), sum);
                }
            }
    }
    if (BITS < 16)
        UNROLLED for (int r = 0; r < ROWS; r++)
            UNROLLED for (int o = 0; o < OUTPUTS; o++)
                sums[r][o] = fmaf(unscaled[r][o], value_of(tile.scales[o]), sums[r][o]);
}

extern __shared__ float shared_sums[];  // [ROWS, threads, OUTPUTS]

template <int ROWS>
INLINE void multiply(const Problem &p) {
    // Blocks with the same outputs are neighbours, so that all but one find the weight in L2.
    const unsigned row = blockIdx.x * ROWS, output = blockIdx.y * OUTPUTS;
    const unsigned thread = threadIdx.x, threads = blockDim.x;

    float sums[ROWS][OUTPUTS] = {};
    if (unsigned chunk = thread; chunk < p.chunks) {
        Tile tile;
        read_tile(p, output, chunk, tile);
        _Pragma("unroll 1") while (true) {  // its branch keeps all loads ahead of the arithmetic
            add_tile(p, row, chunk, tile, sums);
            if ((chunk += threads) >= p.chunks) break;
            read_tile(p, output, chunk, tile);
        }
    }

    UNROLLED for (int r = 0; r < ROWS; r++)
        UNROLLED for (int o = 0; o < OUTPUTS; o++)
            shared_sums[(r * threads + thread) * OUTPUTS + o] = sums[r][o];
    __syncthreads();
    // Each thread adds up OUTPUTS sums of one output, in the place of the first.
    UNROLLED for (int r = 0; r < ROWS; r++) {
        float *own = shared_sums + r * threads * OUTPUTS + thread, sum = 0;
        UNROLLED for (int n = 0; n < OUTPUTS; n++) sum += own[n * threads];
        *own = sum;
    }
    __syncthreads();
    const unsigned r = thread / OUTPUTS, o = thread % OUTPUTS;
    if (r >= ROWS || row + r >= p.rows || output + o >= p.outputs) return;
    float sum = p.bias ? widened(p.bias[output + o]) : 0;
    for (unsigned n = o; n < threads; n += OUTPUTS) sum += shared_sums[r * threads * OUTPUTS + n];
    p.out[(size_t)(row + r) * p.outputs + output + o] = rounded(sum);
}

#define KERNEL extern "C" __global__ void __launch_bounds__(MOST_THREADS, 1)
KERNEL multiply_1(Problem p) { multiply<1>(p); }
KERNEL multiply_2(Problem p) { multiply<2>(p); }
KERNEL multiply_4(Problem p) { multiply<4>(p); }
