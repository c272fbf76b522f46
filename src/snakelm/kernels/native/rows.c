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

// A copy, since the compiler would read an `Array` again after each store.
typedef struct {
    char *data;
    Type type;
    long length;
} Row;

INLINE Row row_of(const Array *matrix, long row) {
    return (Row){at(matrix, row), matrix->type, matrix->size[1]};
}

INLINE Row whole(const Array *vector) { return (Row){vector->data, vector->type, vector->size[0]}; }
INLINE Floats of(Row row, long i) { return load_within(row.type, row.data, i, row.length); }
INLINE void set(Row row, long i, Floats x) { store_within(row.type, row.data, i, row.length, x); }

static void add_rows(const void *context, long first, long end) {
    const Rows *p = context;
    for (long row = first; row < end; row++) {
        Row a = row_of(p->in, row), b = row_of(p->other, row), out = row_of(p->out, row);
        for (long i = 0; i < a.length; i += LANES) set(out, i, of(a, i) + of(b, i));
    }
}

void add(const Array *a, const Array *b, const Array *out) {
    by_rows(add_rows, (Rows){a, b, .out = out});
}

static const float GELU_FACTOR = -1.5957691216f, GELU_CUBIC = 0.044715f;

// GELU's tanh approximation is x / (1 + exp(this)).
INLINE Floats gelu_exponent(Floats x) { return GELU_FACTOR * (x + GELU_CUBIC * x * x * x); }

static void gelu_rows(const void *context, long first, long end) {
    const Rows *p = context;
    for (long row = first; row < end; row++) {
        Row in = row_of(p->in, row), out = row_of(p->out, row);
        for (long i = 0; i < in.length; i += LANES) {
            Floats x = of(in, i), u = gelu_exponent(x);
            set(out, i, where(u > 60.0f, x * 0.0f, x / (1.0f + exponential(u))));
        }
    }
}

void gelu(const Array *in, const Array *out) { by_rows(gelu_rows, (Rows){in, .out = out}); }

static void gelu_backward_rows(const void *context, long first, long end) {
    const Rows *p = context;
    for (long row = first; row < end; row++) {
        Row in = row_of(p->in, row);
        Row grad_out = row_of(p->grad_out, row), grad_in = row_of(p->grad_in, row);
        for (long i = 0; i < in.length; i += LANES) {
            Floats x = of(in, i), u = gelu_exponent(x), share = 1.0f / (1.0f + exponential(u));
            Floats grad_u = GELU_FACTOR * (1.0f + 3 * GELU_CUBIC * x * x);
            Floats slope = share - share * (1.0f - share) * x * grad_u;
            set(grad_in, i, of(grad_out, i) * where(u > 60.0f, all(0), slope));
        }
    }
}

void gelu_backward(const Array *in, const Array *grad_out, const Array *grad_in) {
    by_rows(gelu_backward_rows, (Rows){in, .grad_out = grad_out, grad_in});
}

static void normalise_rows(const void *context, long first, long end) {
    const Rows *p = context;
    Row gain = whole(p->gain), bias = p->bias ? whole(p->bias) : (Row){0};
    for (long row = first; row < end; row++) {
        Row in = row_of(p->in, row), out = row_of(p->out, row);
        long n = in.length;
        Floats sums = all(0), squares = all(0);
        for (long i = 0; bias.data && i < n; i += LANES) sums += of(in, i);
        float mean = sum_of(sums) / n;
        for (long i = 0; i < n; i += LANES) {
            Floats x = of(in, i) - mean;
            squares += where(counting_from(i) < (int)n, x * x, all(0));
        }
        float factor = 1 / sqrtf(sum_of(squares) / n + p->epsilon);
        for (long i = 0; i < n; i += LANES) {
            Floats x = (of(in, i) - mean) * factor * of(gain, i);
            if (bias.data) x += of(bias, i);
            set(out, i, x);
        }
    }
}

// LayerNorm or, without a bias, RMSNorm.
void normalise(const Array *in, const Array *gain, const Array *bias, float epsilon,
               const Array *out) {
    by_rows(normalise_rows, (Rows){in, .gain = gain, .bias = bias, .out = out, .epsilon = epsilon});
}

static void rms_norm_backward_rows(const void *context, long first, long end) {
    const Rows *p = context;
    long n = p->in->size[1], run = divide_up(p->in->size[0], p->sums->size[0]);
    Row gain = whole(p->gain), sums = row_of(p->sums, first / run);
    for (long row = first; row < end; row++) {
        Row in = row_of(p->in, row);
        Row grad_out = row_of(p->grad_out, row), grad_in = row_of(p->grad_in, row);
        Floats squares = all(0), products = all(0);
        for (long i = 0; i < n; i += LANES) {
            Floats x = of(in, i);
            squares += x * x;
            products += x * of(grad_out, i) * of(gain, i);
        }
        float factor = 1 / sqrtf(sum_of(squares) / n + p->epsilon);
        float along = sum_of(products) * factor / n;
        for (long i = 0; i < n; i += LANES) {
            Floats x = of(in, i) * factor, grad = of(grad_out, i);
            set(sums, i, of(sums, i) + grad * x);
            set(grad_in, i, (grad * of(gain, i) - x * along) * factor);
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
INLINE Units units_at(Row in, long first) {
    long i = 2 * first;
    Floats a = of(in, i), b = i + LANES < in.length ? of(in, i + LANES) : all(0);
    Floats value = pick(a, b, 2 * counting_from(0)), gate = pick(a, b, 2 * counting_from(0) + 1);
    return (Units){value, gate, where(gate < -60.0f, all(0), 1.0f / (1.0f + exponential(-gate)))};
}

static void swiglu_rows(const void *context, long first, long end) {
    const Rows *p = context;
    for (long row = first; row < end; row++) {
        Row in = row_of(p->in, row), out = row_of(p->out, row);
        for (long i = 0; i < out.length; i += LANES) {
            Units u = units_at(in, i);
            set(out, i, u.value * (u.gate * u.sigmoid));
        }
    }
}

void swiglu(const Array *in, const Array *out) { by_rows(swiglu_rows, (Rows){in, .out = out}); }

static void swiglu_backward_rows(const void *context, long first, long end) {
    const Rows *p = context;
    Ints in_turn = (counting_from(0) >> 1) + (counting_from(0) & 1) * LANES;
    for (long row = first; row < end; row++) {
        Row in = row_of(p->in, row);
        Row grad_out = row_of(p->grad_out, row), grad_in = row_of(p->grad_in, row);
        for (long i = 0; i < grad_out.length; i += LANES) {
            Units u = units_at(in, i);
            Floats grad = of(grad_out, i) * u.sigmoid;
            Floats value = grad * u.gate, gate = grad * u.value * (1 + u.gate * (1 - u.sigmoid));
            set(grad_in, 2 * i, pick(value, gate, in_turn));
            if (2 * i + LANES < in.length)
                set(grad_in, 2 * i + LANES, pick(value, gate, in_turn + LANES / 2));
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

// In place. Returns the log-sum-exp. Memory supplies the `next` row while this one computes.
INLINE float softmax_before(float *scores, long n, const float *next) {
    Floats most = all(-INFINITY), sums = all(0), lost = all(0);
    for (long i = 0; i < n; i += LANES) most = larger(most, score_at(scores, i, n));
    float top = largest_of(most);
    for (long i = 0; i < n; i += LANES) {
        __builtin_prefetch(next + i, 0, 2);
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

float softmax_row(float *scores, long n) { return softmax_before(scores, n, scores); }

static void softmax_rows(const void *context, long first, long end) {
    Rows p = *(const Rows *)context;
    for (long row = first; row < end; row++)
        *(float *)at(p.sums, row) =
            softmax_before((float *)at(p.in, row), p.in->size[1], (float *)at(p.in, row + 1));
}

void softmax(const Array *scores, const Array *totals) {
    by_rows(softmax_rows, (Rows){scores, .sums = totals});
}
