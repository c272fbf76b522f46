// Choosing a token from each row of logits, without sorting. kernels/sampling.py has the method.
#include "threads.h"

enum { NO_TOKEN = -1 };

typedef struct {
    double temperature, top_k, top_p, seed;
} Choice;

// Of a row, the vectors that may still hold a candidate.
typedef struct {
    float *scores, *weights;
    int32_t *tokens;  // each vector's first
    long length;
    float lowest, highest;  // of the finite scores
} Row;

// Returns false if a score is NaN, or the highest is infinite.
static bool read_row(Row *row, const float *logits, long n) {
    row->length = round_up(n, LANES);
    memcpy(row->scores, logits, 4 * n);
    for (long i = n; i < row->length; i++) row->scores[i] = -INFINITY;
    Floats highest = all(-INFINITY), negated = all(-INFINITY);
    Ints is_nan = {0};
    for (long i = 0; i < row->length; i += LANES) {
        Floats x = load(FP32, row->scores, i);
        highest = larger(highest, x);
        negated = larger(negated, where(x > -INFINITY, -x, x));
        is_nan |= x != x;
        row->tokens[i / LANES] = i;
    }
    row->highest = largest_of(highest), row->lowest = -largest_of(negated);
    return !any(is_nan) && isfinite(row->highest);
}

// The sum of `weights` over the scores from `floor` up, and how many those are.
static float weight_from(const Row *row, const float *weights, float floor, float *count) {
    Floats counts = all(0), sums = all(0);
    for (long i = 0; i < row->length; i += LANES) {
        Ints is_kept = load(FP32, row->scores, i) >= floor;
        counts += where(is_kept, all(1), all(0));
        if (weights) sums += where(is_kept, load(FP32, weights, i), all(0));
    }
    *count = sum_of(counts);
    return weights ? sum_of(sums) : *count;
}

static void drop_below(Row *row, float *weights, float floor) {
    long kept = 0;
    for (long i = 0; i < row->length; i += LANES) {
        Floats x = load(FP32, row->scores, i);
        store(row->scores, kept, x);
        if (weights) store(weights, kept, load(FP32, weights, i));
        row->tokens[kept / LANES] = row->tokens[i / LANES];
        kept += any(x >= floor) ? LANES : 0;
    }
    row->length = kept, row->lowest = floor;
}

// Raises `lowest` by bisection, as far as it keeps the `wanted` weight or, without weights, count.
static void truncate_row(Row *row, float *weights, float wanted) {
    float high = nextafterf(row->highest, INFINITY), most = INFINITY, fewest = 0, count;
    while (most - fewest > 1) {
        float middle = row->lowest / 2 + high / 2;
        if (!(row->lowest < middle && middle < high)) break;
        if (weight_from(row, weights, middle, &count) >= wanted && count)
            drop_below(row, weights, middle), most = count;
        else high = middle, fewest = count;
    }
}

static long draw(Row *row, Choice choice, long n) {
    float coldness = 1 / choice.temperature, best = 0, count;
    if (choice.top_k < n) truncate_row(row, NULL, choice.top_k);
    for (long i = 0; i < row->length; i += LANES)
        store(row->weights, i, exponential((load(FP32, row->scores, i) - row->highest) * coldness));
    if (choice.top_p < 1) {
        float total = weight_from(row, row->weights, row->lowest, &count);
        truncate_row(row, row->weights, choice.top_p * total);
    }
    long token = NO_TOKEN;
    for (long i = 0; i < row->length; i += LANES) {
        int first = row->tokens[i / LANES];
        Words bits = scrambled((Words)counting_from(first) * 0x9e3779b9u + (uint32_t)choice.seed);
        Floats uniform = __builtin_convertvector((Ints)(bits >> 1), Floats);
        uniform = (uniform + 0.5f) * 0x1.fffffcp-32f;
        Floats weights = load(FP32, row->weights, i);
        // The noise is larger than `uniform`, so few tokens need its logarithm.
        Ints may_win = (load(FP32, row->scores, i) >= row->lowest) & (weights > best * uniform);
        for (int lane = 0; any(may_win) && lane < LANES; lane++) {
            float score = may_win[lane] ? weights[lane] / -log1pf(-uniform[lane]) : 0;
            if (score > best) best = score, token = first + lane;
        }
    }
    return token;
}

static long likeliest(const Row *row) {
    long i = 0;
    while (!any(load(FP32, row->scores, i) == row->highest)) i += LANES;
    while (row->scores[i] != row->highest) i++;
    return i;
}

typedef struct {
    const Array *logits, *choices, *tokens;
} Batch;

static void sample_rows(const void *context, long first, long end) {
    const Batch *p = context;
    long n = p->logits->size[1], length = round_up(n, LANES);
    Row row = {scratch_floats(length), scratch_floats(length), scratch(4 * length / LANES)};
    for (long r = first; r < end; r++) {
        Choice choice = *(Choice *)at(p->choices, r);
        long token = NO_TOKEN;
        if (read_row(&row, (float *)at(p->logits, r), n))
            token = choice.temperature ? draw(&row, choice, n) : likeliest(&row);
        *(double *)at(p->tokens, r) = token;
    }
}

// `logits` are in fp32, and the other two in fp64.
void sample(const Array *logits, const Array *choices, const Array *tokens) {
    Batch batch = {logits, choices, tokens};
    parallel_for(logits->size[0], grain_of(logits->size[1]), sample_rows, &batch);
}
