// Tensors as library.py passes them, and arithmetic on AVX2's or AVX-512's vectors.
#pragma once

#include <immintrin.h>
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

// Inlined so that an argument which is constant at the call specialises the code.
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 12")

#ifdef __AVX512F__
#define LANES 16
#define INTRINSIC(name) _mm512_##name
typedef __m256i Halves;
#else
#define LANES 8
#define INTRINSIC(name) _mm256_##name
typedef __m128i Halves;
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));

typedef enum { FP32, FP16, BF16, INT8, INT4 } Type;

typedef struct {
    char *data;
    int64_t type, size[4];
    int64_t stride[4];  // in bytes
} Array;

INLINE char *at(const Array *a, long i) { return a->data + i * a->stride[0]; }
INLINE char *at2(const Array *a, long i, long j) { return at(a, i) + j * a->stride[1]; }
INLINE char *at3(const Array *a, long i, long j, long k) { return at2(a, i, j) + k * a->stride[2]; }

INLINE long least(long a, long b) { return a < b ? a : b; }
INLINE long divide_up(long count, long step) { return (count + step - 1) / step; }
INLINE long round_up(long count, long step) { return divide_up(count, step) * step; }
INLINE long bytes_of(Type type, unsigned long count) {
    return type == FP32 ? 4 * count : type == INT8 ? count : type == INT4 ? count / 2 : 2 * count;
}

INLINE Floats all(float x) { return INTRINSIC(set1_ps)(x); }
INLINE Floats larger(Floats a, Floats b) { return INTRINSIC(max_ps)(a, b); }  // b, if one is NaN
INLINE Floats magnitude(Floats x) { return (Floats)((Ints)x & INT32_MAX); }
INLINE Floats where(Ints is, Floats a, Floats b) {
    return (Floats)((is & (Ints)a) | (~is & (Ints)b));
}

INLINE Ints counting_from(int first) {
    static const int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    Ints lanes;
    memcpy(&lanes, numbers, sizeof lanes);
    return lanes + first;
}

// Lanes of `a` and then `b`, by their numbers.
INLINE Floats pick(Floats a, Floats b, Ints lanes) {
#if LANES == 16
    return _mm512_permutex2var_ps(a, (__m512i)lanes, b);
#else
    Floats of_a = _mm256_permutevar8x32_ps(a, (__m256i)lanes);
    return where(lanes < LANES, of_a, _mm256_permutevar8x32_ps(b, (__m256i)lanes));
#endif
}

INLINE float sum_of(Floats x) {
#if LANES == 16
    return _mm512_reduce_add_ps(x);
#else
    __m128 four = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
    __m128 two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
#endif
}

INLINE float largest_of(Floats x) {
    float most = x[0];
    for (int lane = 1; lane < LANES; lane++) most = x[lane] > most ? x[lane] : most;
    return most;
}

INLINE bool any(Ints is) {
#if LANES == 16
    return _mm512_test_epi32_mask((__m512i)is, (__m512i)is);
#else
    return _mm256_movemask_ps((Floats)is);
#endif
}

INLINE Words scrambled(Words x) {
    x = (x ^ x >> 16) * 0x85ebca6bu;  // MurmurHash3's finaliser
    x = (x ^ x >> 13) * 0xc2b2ae35u;
    return x ^ x >> 16;
}

// Within 2 ulp, up to 88. Below -60 it is 0, since denormal products would be very slow.
INLINE Floats exponential(Floats x) {
    Floats shifted = x * 1.44269504f + 12582912.0f;  // 1.5 * 2^23 rounds to a whole number
    Floats n = shifted - 12582912.0f;
    Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2, in two parts
    Floats p = ((r * 1.381461e-3f + 8.368710e-3f) * r + 4.166839e-2f) * r + 0.1666652f;
    p = ((p * r + 0.4999999f) * r + 1.0f) * r + 1.0f;
    Floats power = (Floats)(((Words)shifted + 127) << 23);
    return where(x < -60.0f, all(0), p * power);
}

// LANES numbers, from the `first`.
INLINE Floats load(Type type, const void *row, long first) {
    const void *from = (const char *)row + bytes_of(type, first);
    if (type == FP32) return INTRINSIC(loadu_ps)(from);
    Halves halves;
    memcpy(&halves, from, sizeof halves);
    if (type == FP16) return INTRINSIC(cvtph_ps)(halves);
    return (Floats)((Words)INTRINSIC(cvtepu16_epi32)(halves) << 16);
}

#if LANES == 16
INLINE Floats load_some(const float *from, int n) {
    return _mm512_maskz_loadu_ps((1 << n) - 1, from);
}
INLINE void store_some(float *to, int n, Floats x) { _mm512_mask_storeu_ps(to, (1 << n) - 1, x); }
#else
INLINE __m256i first_lanes(int n) { return (__m256i)(counting_from(0) < n); }
INLINE Floats load_some(const float *from, int n) {
    return _mm256_maskload_ps(from, first_lanes(n));
}
INLINE void store_some(float *to, int n, Floats x) { _mm256_maskstore_ps(to, first_lanes(n), x); }
#endif

static __attribute__((noinline, unused)) Floats load_last(Type type, const void *from, long count) {
    float padded[LANES] = {0};
    memcpy(padded, from, bytes_of(type, count));
    return load(type, padded, 0);
}

// Of a floating-point type, with zeros beyond the row's `length`.
INLINE Floats load_within(Type type, const void *row, long first, long length) {
    if (__builtin_expect(first + LANES > length, 0) && type == FP32)
        return load_some((const float *)row + first, length - first);
    if (__builtin_expect(first + LANES > length, 0))
        return load_last(type, (const char *)row + bytes_of(type, first), length - first);
    return type == FP32 ? load(FP32, row, first) : load(type == FP16 ? FP16 : BF16, row, first);
}

INLINE void store(float *row, long first, Floats x) { INTRINSIC(storeu_ps)(row + first, x); }

INLINE float get(Type type, const void *row, long index) {
    if (type == FP32) return ((const float *)row)[index];
    uint16_t half = ((const uint16_t *)row)[index];
    if (type == FP16) return _cvtsh_ss(half);
    return (union { uint32_t bits; float value; }){(uint32_t)half << 16}.value;
}

// It rounds to the nearest, and halves to even.
INLINE void put(Type type, void *row, long index, float x) {
    uint32_t bits = (union { float value; uint32_t bits; }){x}.bits;
    if (type == FP32) ((float *)row)[index] = x;
    else if (type == FP16) ((uint16_t *)row)[index] = _cvtss_sh(x, 0);
    else ((uint16_t *)row)[index] = x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

static __attribute__((noinline, unused)) void put_each(Type type, void *to, long count, Floats x) {
    for (long i = 0; i < count; i++) put(type, to, i, x[i]);
}

INLINE void store_within(Type type, void *row, long first, long length, Floats x) {
    if (first + LANES <= length && type == FP32) {
        store(row, first, x);
    } else if (type == FP32) {
        store_some((float *)row + first, length - first, x);
    } else if (first + LANES <= length && type == FP16) {
        Halves halves = INTRINSIC(cvtps_ph)(x, 0);
        memcpy((uint16_t *)row + first, &halves, sizeof halves);
    } else if (first + LANES <= length) {
        typedef uint16_t Shorts __attribute__((vector_size(2 * LANES)));
        Words bits = (Words)x, rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
        rounded = (Words)where(x != x, (Floats)((Words){0} + 0x7fc0), (Floats)rounded);
        Shorts halves = __builtin_convertvector(rounded, Shorts);
        memcpy((uint16_t *)row + first, &halves, sizeof halves);
    } else {
        put_each(type, (char *)row + bytes_of(type, first), least(LANES, length - first), x);
    }
}

// Four rows of four numbers. A width is the distance between rows.
INLINE void transpose_four(float *to, long to_width, const float *from, long width) {
    __m128 x[4];
    UNROLLED for (int i = 0; i < 4; i++) x[i] = _mm_loadu_ps(from + i * width);
    _MM_TRANSPOSE4_PS(x[0], x[1], x[2], x[3]);
    UNROLLED for (int i = 0; i < 4; i++) _mm_storeu_ps(to + i * to_width, x[i]);
}

// `wide` is filled up with zeros to whole vectors.
static inline void widen(float *wide, Type type, const void *row, long length) {
    for (long i = 0; i < length; i += LANES) store(wide, i, load_within(type, row, i, length));
}

static inline void narrow(Type type, void *row, const float *wide, long length) {
    for (long i = 0; i < length; i += LANES)
        store_within(type, row, i, length, load(FP32, wide, i));
}
