// Operations on each row of a matrix.
#include "vectors.h"

#define IS_LARGE(matrix) ((matrix)->size[0] * (matrix)->size[1] > 1 << 14)

void add(const Array *a, const Array *b, const Array *out) {
    long n = a->size[1];
    for (long row = 0; row < a->size[0]; row++) {
        for (long i = 0; i < n; i += LANES) {
            Floats x = load_within(a->type, at(a, row), i, n);
            x += load_within(b->type, at(b, row), i, n);
            store_within(out->type, at(out, row), i, n, x);
        }
    }
}

// The tanh approximation.
void gelu(const Array *in, const Array *out) {
    long n = in->size[1];
#pragma omp parallel for if (IS_LARGE(in))
    for (long row = 0; row < in->size[0]; row++) {
        for (long i = 0; i < n; i += LANES) {
            Floats x = load_within(in->type, at(in, row), i, n);
            Floats u = -1.5957691216f * (x + 0.044715f * x * x * x);
            x = where(u > 60.0f, x * 0.0f, x / (1.0f + exponential(u)));
            store_within(out->type, at(out, row), i, n, x);
        }
    }
}

// LayerNorm or, without a bias, RMSNorm.
void normalise(const Array *in, const Array *gain, const Array *bias, float epsilon,
               const Array *out) {
    long n = in->size[1];
    for (long row = 0; row < in->size[0]; row++) {
        Floats sums = all(0), squares = all(0);
        for (long i = 0; bias && i < n; i += LANES)
            sums += load_within(in->type, at(in, row), i, n);
        float mean = sum_of(sums) / n;
        for (long i = 0; i < n; i += LANES) {
            Floats x = load_within(in->type, at(in, row), i, n) - mean;
            squares += where(counting_from(i) < (int)n, x * x, all(0));
        }
        float factor = 1 / sqrtf(sum_of(squares) / n + epsilon);
        for (long i = 0; i < n; i += LANES) {
            Floats x = (load_within(in->type, at(in, row), i, n) - mean) * factor;
            x *= load_within(gain->type, gain->data, i, n);
            if (bias) x += load_within(bias->type, bias->data, i, n);
            store_within(out->type, at(out, row), i, n, x);
        }
    }
}

INLINE Floats score_at(const float *scores, long first, long count) {
    if (first + LANES <= count) return load(FP32, scores, first);
    Floats x = load_within(FP32, scores, first, count);
    return where(counting_from(first) < (int)count, x, all(-INFINITY));
}

// In place. Returns the log-sum-exp.
float softmax_row(float *scores, long n) {
    Floats most = all(-INFINITY), sums = all(0), lost = all(0);
    for (long i = 0; i < n; i += LANES) most = larger(most, score_at(scores, i, n));
    float top = largest_of(most);
    for (long i = 0; i < n; i += LANES) {
        Floats x = exponential(score_at(scores, i, n) - top);
        store_within(FP32, scores, i, n, x);
        Floats term = x - lost, next = sums + term;  // Kahan's sum, for a vocabulary's long tail
        lost = (next - sums) - term;
        sums = next;
    }
    float total = sum_of(sums), factor = 1 / total;
    for (long i = 0; i < n; i += LANES)
        store_within(FP32, scores, i, n, load_within(FP32, scores, i, n) * factor);
    return top + logf(total);
}

void softmax(const Array *scores, const Array *totals) {
#pragma omp parallel for if (IS_LARGE(scores))
    for (long row = 0; row < scores->size[0]; row++)
        *(float *)at(totals, row) = softmax_row((float *)at(scores, row), scores->size[1]);
}
