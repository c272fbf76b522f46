// Operations on each row of a matrix.
#include "threads.h"

// The arguments of whichever kernel.
typedef struct {
    const Array *in, *other, *gain, *bias, *out, *grad_out, *grad_in, *sums;
    float epsilon;
} Rows;

static void by_rows(Task *task, Rows p) {
    parallel_for(p.in->size[0], grain_of(p.in->size[1]), task, &p);
}

static void add_rows(const void *context, long first, long end) {
    Rows p = *(const Rows *)context;
    long n = p.in->size[1];
    for (long row = first; row < end; row++) {
        for (long i = 0; i < n; i += LANES) {
            Floats x = load_within(p.in->type, at(p.in, row), i, n);
            x += load_within(p.other->type, at(p.other, row), i, n);
            store_within(p.out->type, at(p.out, row), i, n, x);
        }
    }
}

void add(const Array *a, const Array *b, const Array *out) {
    by_rows(add_rows, (Rows){a, b, .out = out});
}

static void gelu_rows(const void *context, long first, long end) {
    Rows p = *(const Rows *)context;
    long n = p.in->size[1];
    for (long row = first; row < end; row++) {
        for (long i = 0; i < n; i += LANES) {
            Floats x = load_within(p.in->type, at(p.in, row), i, n);
            Floats u = -1.5957691216f * (x + 0.044715f * x * x * x);
            x = where(u > 60.0f, x * 0.0f, x / (1.0f + exponential(u)));
            store_within(p.out->type, at(p.out, row), i, n, x);
        }
    }
}

// The tanh approximation.
void gelu(const Array *in, const Array *out) {
    by_rows(gelu_rows, (Rows){in, .out = out});
}

static void normalise_rows(const void *context, long first, long end) {
    Rows p = *(const Rows *)context;
    long n = p.in->size[1];
    for (long row = first; row < end; row++) {
        Floats sums = all(0), squares = all(0);
        for (long i = 0; p.bias && i < n; i += LANES)
            sums += load_within(p.in->type, at(p.in, row), i, n);
        float mean = sum_of(sums) / n;
        for (long i = 0; i < n; i += LANES) {
            Floats x = load_within(p.in->type, at(p.in, row), i, n) - mean;
            squares += where(counting_from(i) < (int)n, x * x, all(0));
        }
        float factor = 1 / sqrtf(sum_of(squares) / n + p.epsilon);
        for (long i = 0; i < n; i += LANES) {
            Floats x = (load_within(p.in->type, at(p.in, row), i, n) - mean) * factor;
            x *= load_within(p.gain->type, p.gain->data, i, n);
            if (p.bias) x += load_within(p.bias->type, p.bias->data, i, n);
            store_within(p.out->type, at(p.out, row), i, n, x);
        }
    }
}

// LayerNorm or, without a bias, RMSNorm.
void normalise(const Array *in, const Array *gain, const Array *bias, float epsilon,
               const Array *out) {
    by_rows(normalise_rows, (Rows){in, .gain = gain, .bias = bias, .out = out, .epsilon = epsilon});
}

static void rms_norm_backward_rows(const void *context, long first, long end) {
    Rows p = *(const Rows *)context;
    long n = p.in->size[1], run = divide_up(p.in->size[0], p.sums->size[0]);
    for (long row = first; row < end; row++) {
        Floats squares = all(0), products = all(0);
        for (long i = 0; i < n; i += LANES) {
            Floats x = load_within(p.in->type, at(p.in, row), i, n);
            Floats grad = load_within(p.grad_out->type, at(p.grad_out, row), i, n);
            squares += x * x;
            products += x * grad * load_within(p.gain->type, p.gain->data, i, n);
        }
        float factor = 1 / sqrtf(sum_of(squares) / n + p.epsilon);
        float along = sum_of(products) * factor / n;
        char *sums = at(p.sums, row / run);
        for (long i = 0; i < n; i += LANES) {
            Floats x = load_within(p.in->type, at(p.in, row), i, n) * factor;
            Floats grad = load_within(p.grad_out->type, at(p.grad_out, row), i, n);
            store_within(FP32, sums, i, n, load_within(FP32, sums, i, n) + grad * x);
            grad *= load_within(p.gain->type, p.gain->data, i, n);
            store_within(p.grad_in->type, at(p.grad_in, row), i, n, (grad - x * along) * factor);
        }
    }
}

// `grad_gains` is of zeros in fp32. Each of its rows gets the sum over a run of the input's, so
// that the result does not depend on the threads.
void rms_norm_backward(const Array *in, const Array *gain, float epsilon, const Array *grad_out,
                       const Array *grad_in, const Array *grad_gains) {
    Rows p = {in, .gain = gain, .grad_out = grad_out, grad_in, grad_gains, epsilon};
    long rows = in->size[0];
    if (rows) parallel_for(rows, divide_up(rows, grad_gains->size[0]), rms_norm_backward_rows, &p);
}

typedef struct {
    Floats value, gate, sigmoid;
} Units;

// From the `first`, of a row that has a value and then a gate for each.
INLINE Units units_at(const Array *in, long row, long first) {
    long n = in->size[1], i = 2 * first;
    Floats a = load_within(in->type, at(in, row), i, n);
    Floats b = i + LANES < n ? load_within(in->type, at(in, row), i + LANES, n) : all(0);
    Floats value = pick(a, b, 2 * counting_from(0)), gate = pick(a, b, 2 * counting_from(0) + 1);
    return (Units){value, gate, where(gate < -60.0f, all(0), 1.0f / (1.0f + exponential(-gate)))};
}

static void swiglu_rows(const void *context, long first, long end) {
    Rows p = *(const Rows *)context;
    long n = p.out->size[1];
    for (long row = first; row < end; row++) {
        for (long i = 0; i < n; i += LANES) {
            Units u = units_at(p.in, row, i);
            store_within(p.out->type, at(p.out, row), i, n, u.value * (u.gate * u.sigmoid));
        }
    }
}

void swiglu(const Array *in, const Array *out) {
    by_rows(swiglu_rows, (Rows){in, .out = out});
}

static void swiglu_backward_rows(const void *context, long first, long end) {
    Rows p = *(const Rows *)context;
    long n = p.grad_out->size[1];
    Ints in_turn = (counting_from(0) >> 1) + (counting_from(0) & 1) * LANES;
    for (long row = first; row < end; row++) {
        for (long i = 0; i < n; i += LANES) {
            Units u = units_at(p.in, row, i);
            Floats grad = load_within(p.grad_out->type, at(p.grad_out, row), i, n) * u.sigmoid;
            Floats value = grad * u.gate, gate = grad * u.value * (1 + u.gate * (1 - u.sigmoid));
            for (int half = 0; half < 2 && 2 * i + half * LANES < 2 * n; half++)
                store_within(p.grad_in->type, at(p.grad_in, row), 2 * i + half * LANES, 2 * n,
                             pick(value, gate, in_turn + half * LANES / 2));
        }
    }
}

void swiglu_backward(const Array *in, const Array *grad_out, const Array *grad_in) {
    by_rows(swiglu_backward_rows, (Rows){in, .grad_out = grad_out, grad_in});
}

// Rounded before it is added to anything, so that the sum has the same bits as PyTorch's.
INLINE Floats product(Floats a, Floats b) {
    Floats result = a * b;
    __asm__("" : "+v"(result));
    return result;
}

typedef struct {
    const Array *in, *cosines, *sines, *out;
    float sign;
} Rotation;

static void rotate_tokens(const void *context, long first, long end) {
    Rotation p = *(const Rotation *)context;
    long heads = p.in->size[2], all_heads = p.in->size[1] * heads, n = p.in->size[3] / 2;
    long half = bytes_of(p.in->type, n);
    for (long token = first; token < end; token++) {
        long row = token % p.cosines->size[0];
        for (long h = 0; h < all_heads; h++) {
            const char *from = at3(p.in, token, h / heads, h % heads);
            char *to = at3(p.out, token, h / heads, h % heads);
            for (long i = 0; i < n; i += LANES) {
                Floats c = load_within(FP32, at(p.cosines, row), i, n);
                Floats s = load_within(FP32, at(p.sines, row), i, n) * p.sign;
                Floats a = load_within(p.in->type, from, i, n);
                Floats b = load_within(p.in->type, from + half, i, n);
                store_within(p.in->type, to, i, n, product(a, c) - product(b, s));
                store_within(p.in->type, to + half, i, n, product(b, c) + product(a, s));
            }
        }
    }
}

// RoPE on [tokens, groups, heads, size], forwards or, with a `sign` of -1, back. `cosines` and
// `sines` have a row for each token, or for each of one sample's.
void rotate(const Array *in, const Array *cosines, const Array *sines, float sign,
            const Array *out) {
    Rotation p = {in, cosines, sines, out, sign};
    parallel_for(in->size[0], grain_of(in->size[1] * in->size[2] * in->size[3]), rotate_tokens, &p);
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

static void softmax_rows(const void *context, long first, long end) {
    Rows p = *(const Rows *)context;
    for (long row = first; row < end; row++)
        *(float *)at(p.sums, row) = softmax_row((float *)at(p.in, row), p.in->size[1]);
}

void softmax(const Array *scores, const Array *totals) {
    by_rows(softmax_rows, (Rows){scores, .sums = totals});
}
