// Choosing a token from each row of logits, without sorting. kernels/sampling.py has the method.
#include "threads.h"

enum { NO_TOKEN = -1 };

typedef struct {
    double temperature, top_k, top_p, seed;
} Choice;

// A copy of a row, in whole vectors.
typedef struct {
    float *scores, *weights;
    long length;
    float lowest, highest;  // of the finite scores
} Row;

// Returns false if a score is NaN, or the highest is infinite.
static bool read_row(Row *row, const float *logits, long n) {
    memcpy(row->scores, logits, 4 * n);
    for (long i = n; i < row->length; i++) row->scores[i] = -INFINITY;
    Floats highest = all(-INFINITY), negated = all(-INFINITY);
    Ints is_nan = {0};
    for (long i = 0; i < row->length; i += LANES) {
        Floats x = load(FP32, row->scores, i);
        highest = larger(highest, x);
        negated = larger(negated, where(x > -INFINITY, -x, x));
        is_nan |= x != x;
    }
    row->highest = largest_of(highest), row->lowest = -largest_of(negated);
    return !any(is_nan) && isfinite(row->highest);
}

typedef struct {
    float count, weight;
} Share;

static Share share_from(const Row *row, float floor) {
    Floats counts = all(0), weights = all(0);
    for (long i = 0; i < row->length; i += LANES) {
        Ints is_kept = load(FP32, row->scores, i) >= floor;
        counts += where(is_kept, all(1), all(0));
        weights += where(is_kept, load(FP32, row->weights, i), all(0));
    }
    return (Share){sum_of(counts), sum_of(weights)};
}

// By bisection, the highest floor above `low` that keeps the `wanted` count or weight.
static float floor_for(const Row *row, float low, Share wanted) {
    float high = nextafterf(row->highest, INFINITY), most = INFINITY, fewest = 0;
    for (float middle; most - fewest > 1 && (middle = low / 2 + high / 2) > low && middle < high;) {
        Share kept = share_from(row, middle);
        if (kept.count >= wanted.count && kept.weight >= wanted.weight)
            low = middle, most = kept.count;
        else high = middle, fewest = kept.count;
    }
    return low;
}

static long draw(const Row *row, Choice choice, long n) {
    float coldness = 1 / choice.temperature, floor = row->lowest, best = 0;
    for (long i = 0; i < row->length; i += LANES)
        store(row->weights, i, exponential((load(FP32, row->scores, i) - row->highest) * coldness));
    if (choice.top_k < n) floor = floor_for(row, floor, (Share){choice.top_k, 0});
    if (choice.top_p < 1)
        floor = floor_for(row, floor, (Share){1, choice.top_p * share_from(row, floor).weight});
    long token = NO_TOKEN;
    for (long i = 0; i < row->length; i += LANES) {
        Words bits = scrambled((Words)counting_from(i) * 0x9e3779b9u + (uint32_t)choice.seed);
        Floats uniform = (__builtin_convertvector((Ints)(bits >> 1), Floats) + 0.5f) * 0x1.fffffcp-32f;
        Floats weights = load(FP32, row->weights, i);
        // The noise is larger than `uniform`, so few tokens need its logarithm.
        Ints may_win = (load(FP32, row->scores, i) >= floor) & (weights > best * uniform);
        for (int lane = 0; any(may_win) && lane < LANES; lane++) {
            float score = may_win[lane] ? weights[lane] / -log1pf(-uniform[lane]) : 0;
            if (score > best) best = score, token = i + lane;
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
    Row row = {scratch_floats(length), scratch_floats(length), length};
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
