// Products of a few rows with a weight, at the rate at which memory supplies it.
#include "vectors.h"

// A core reads memory fastest from several places at once. The sums fill the registers.
enum { STREAMS = LANES / 2, TOKENS = 3 };

typedef struct {
    const float *x;  // [tokens, width]
    long tokens, width;
    const Array *weight, *scales, *bias, *out;
} Product;

// For `tokens` tokens from the `first`, the outputs `row`, `row + gap` and so on.
INLINE void tile(const Product *p, Type type, long row, long gap, long first, int tokens) {
    long width = p->width, group = type < INT8 ? width : width / p->scales->size[1];
    long rows[STREAMS];
    const char *weights[STREAMS];
    Floats sums[STREAMS][TOKENS];
    UNROLLED for (int s = 0; s < STREAMS; s++) {
        rows[s] = least(row + s * gap, p->weight->size[0] - 1);
        weights[s] = at(p->weight, rows[s]);
        UNROLLED for (int t = 0; t < tokens; t++) sums[s][t] = all(0);
    }
    // A row's tiles share the fetching of the next row, so that memory is never left idle.
    long pace = bytes_of(type, LANES) * tokens * 256 / p->tokens;
    long ahead = bytes_of(type, width) * (p->tokens + first) * 256 / p->tokens;
    for (long g = 0, i = 0; i < width; g++) {
        float scales[STREAMS];
        if (type >= INT8) {
            UNROLLED for (int s = 0; s < STREAMS; s++)
                scales[s] = ((const float *)at(p->scales, rows[s]))[g];
        }
        for (long end = i + group; i < end; i += LANES, ahead += pace) {
            Floats x[TOKENS];
            UNROLLED for (int t = 0; t < tokens; t++) x[t] = load(FP32, p->x + (first + t) * width, i);
            UNROLLED for (int s = 0; s < STREAMS; s++) {
                __builtin_prefetch(weights[s] + (ahead >> 8), 0, 2);
                Floats w = load(type, weights[s], i);
                if (type >= INT8) w *= scales[s];
                UNROLLED for (int t = 0; t < tokens; t++) sums[s][t] += w * x[t];
            }
        }
    }
    float totals[STREAMS][TOKENS];
    UNROLLED for (int s = 0; s < STREAMS; s++) {
        UNROLLED for (int t = 0; t < tokens; t++) totals[s][t] = sum_of(sums[s][t]);
    }
    for (int s = 0; s < STREAMS; s++) {
        float bias = p->bias ? get(p->bias->type, p->bias->data, rows[s]) : 0;
        for (int t = 0; t < tokens; t++)
            put(p->out->type, at(p->out, first + t), rows[s], totals[s][t] + bias);
    }
}

INLINE void share_of_rows(const Product *p, Type type) {
    long gap = (p->weight->size[0] + STREAMS - 1) / STREAMS;
#pragma omp for schedule(static) nowait
    for (long row = 0; row < gap; row++) {
        long first = 0;
        for (; first + TOKENS <= p->tokens; first += TOKENS) tile(p, type, row, gap, first, TOKENS);
        if (p->tokens - first == 2) tile(p, type, row, gap, first, 2);
        if (p->tokens - first == 1) tile(p, type, row, gap, first, 1);
    }
}

// out = x @ weight.T + bias. The width, and a group of quantised columns, are whole vectors.
void multiply(const Array *x, const Array *weight, const Array *scales, const Array *bias,
              const Array *out) {
    long tokens = x->size[0], width = x->size[1];
    float *wide = zeros(tokens * width);
    for (long t = 0; t < tokens; t++) widen(wide + t * width, x->type, at(x, t), width);
    Product product = {wide, tokens, width, weight, scales, bias, out};
#pragma omp parallel if (weight->size[0] * width > 1 << 15)
    {
        if (weight->type == FP32) share_of_rows(&product, FP32);
        else if (weight->type == FP16) share_of_rows(&product, FP16);
        else if (weight->type == BF16) share_of_rows(&product, BF16);
        else if (weight->size[1] == width) share_of_rows(&product, INT8);
        else share_of_rows(&product, INT4);
    }
    free(wide);
}

// Each row as multiples of its scale, to within half of one.
void round_rows(const Array *table, const Array *values, const Array *scales) {
    long width = table->size[1];
#pragma omp parallel for if (table->size[0] * width > 1 << 15)
    for (long row = 0; row < table->size[0]; row++) {
        Floats most = all(1e-30f), not_finite = all(0);
        for (long i = 0; i < width; i += LANES) {
            Floats w = load(table->type, at(table, row), i);
            most = larger(most, magnitude(w));
            not_finite += w * 0.0f;
        }
        float scale = largest_of(most) / 127 + sum_of(not_finite);
        *(float *)at(scales, row) = scale;
        for (long i = 0; i < width; i += LANES) {
            Ints rounded = (Ints)INTRINSIC(cvtps_epi32)(load(table->type, at(table, row), i) / scale);
            UNROLLED for (int lane = 0; lane < LANES; lane++) at(values, row)[i + lane] = rounded[lane];
        }
    }
}

// `rough` is x @ table.T to within a row's `slack` times the sum of x's magnitudes. `out` gets the
// exact products that could be the largest, or round to it at `epsilon`. The others become -inf.
void refine(const Array *x, const Array *table, const Array *slack, const Array *rough,
            const Array *out, float epsilon) {
    long rows = table->size[0], width = table->size[1];
    float *wide = zeros(width);
    for (long t = 0; t < x->size[0]; t++) {
        widen(wide, x->type, at(x, t), width);
        Floats magnitudes = all(0), floors = all(-INFINITY);
        for (long i = 0; i < width; i += LANES) magnitudes += magnitude(load(FP32, wide, i));
        float size = sum_of(magnitudes);
        for (long row = 0; row + LANES <= rows; row += LANES) {
            Floats lowest = load(FP32, at(rough, t), row) - size * load(FP32, slack->data, row);
            floors = larger(lowest, floors);
        }
        float floor = largest_of(floors);
        floor -= epsilon * fabsf(floor);
#pragma omp parallel for schedule(static, 256) if (rows * width > 1 << 15)
        for (long row = 0; row < rows; row++) {
            float logit = -INFINITY;
            // Written so that a NaN is passed on.
            if (!(get(FP32, at(rough, t), row) + size * get(FP32, slack->data, row) < floor)) {
                Floats sums = all(0);
                for (long i = 0; i < width; i += LANES)
                    sums += load(table->type, at(table, row), i) * load(FP32, wide, i);
                logit = sum_of(sums);
            }
            put(out->type, at(out, t), row, logit);
        }
    }
    free(wide);
}
