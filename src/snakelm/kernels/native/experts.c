// A mixture of experts at inference. It routes the tokens itself, so a graph may replay it.
//
// A token's experts are added up in the order of their numbers. Its result is thus the same to the
// last bit, whatever other tokens there are.
#include "gemv.h"

float softmax_row(float *scores, long n);
void swiglu(const Array *in, const Array *out);

// As `Routing` in experts.py.
typedef struct {
    int64_t real_tokens, bytes_read;
} Routing;

typedef struct {
    long expert;
    float share;
} Choice;

typedef struct {
    const Array *logits;
    long per_token;
    bool normalizes;
    Choice *choices;  // [tokens, per_token]
} Router;

// A tie goes to the lower number. With a NaN, any experts are chosen, and their shares are NaN.
static void route_tokens(const void *context, long first, long end) {
    const Router *p = context;
    long count = p->logits->size[1];
    bool *is_taken = scratch(count);
    for (long token = first; token < end; token++) {
        float *scores = (float *)at(p->logits, token), total = 0;
        Choice *own = p->choices + token * p->per_token;
        memset(is_taken, 0, count);
        for (long n = 0; n < p->per_token; n++) {
            long best = -1;
            for (long e = 0; e < count; e++)
                if (!is_taken[e] && (best < 0 || scores[e] > scores[best])) best = e;
            own[n].expert = best, is_taken[best] = true;
        }
        softmax_row(scores, count);
        for (long n = 0; n < p->per_token; n++) total += own[n].share = scores[own[n].expert];
        for (long n = 0; p->normalizes && n < p->per_token; n++) own[n].share /= total;
    }
}

static Array scratch_matrix(long rows, long columns) {
    return (Array){scratch(4 * rows * columns), FP32, {rows, columns}, {4 * columns, 4}};
}

// Rows, sorted by expert, that pass both matmuls together. In decoding, those are all.
typedef struct {
    const Array *x, *sums;
    long units, bits;
    const long *tokens;  // of each row
    const float *shares;
    long rows, experts;
    Group ups[BLOCK], downs[BLOCK];
    Array results;
} Block;

static void add_columns(const void *context, long first, long end) {
    const Block *p = context;
    for (long row = 0; row < p->rows; row++) {
        char *result = at(&p->results, row), *sum = at(p->sums, p->tokens[row]);
        Floats share = all(p->shares[row]);
        for (long i = first; i < end; i += LANES) {
            Floats x = load_within(FP32, result, i, end), before = load_within(FP32, sum, i, end);
            store_within(FP32, sum, i, end, INTRINSIC(fmadd_ps)(share, x, before));
        }
    }
}

// The next block then begins where this one ended.
static void finish_block(Block *p) {
    int kept = scratch_in_use();
    long width = p->x->size[1];
    Array both = scratch_matrix(p->rows, 2 * p->units), units = scratch_matrix(p->rows, p->units);
    p->results = scratch_matrix(p->rows, width);
    multiply_groups(p->x, p->tokens, p->ups, p->experts, p->bits, &both);
    swiglu(&both, &units);
    multiply_groups(&units, NULL, p->downs, p->experts, p->bits, &p->results);
    parallel_for(width, round_up(grain_of(p->rows), LINE), add_columns, p);
    release_scratch(kept);
    p->tokens += p->rows, p->shares += p->rows, p->rows = p->experts = 0;
}

// Fills in each row's token and share, and returns where each expert's rows end.
static long *sort_by_expert(const Router *router, long rows, long *tokens, float *shares) {
    long count = router->logits->size[1];
    long *next = memset(scratch(8 * (count + 1)), 0, 8 * (count + 1));
    for (long n = 0; n < rows; n++) next[router->choices[n].expert + 1]++;
    for (long e = 0; e < count; e++) next[e + 1] += next[e];
    for (long n = 0; n < rows; n++) {
        long row = next[router->choices[n].expert]++;
        tokens[row] = n / router->per_token, shares[row] = router->choices[n].share;
    }
    return next;
}

// `ups` and `downs` have the `Panels` of each expert in a row. It overwrites `logits`.
void mix_experts(const Array *x, const Array *logits, long per_token, long normalizes,
                 const Array *ups, const Array *downs, long units, long bits, long expert_bytes,
                 const Array *state, const Array *out) {
    Routing *routing = (Routing *)state->data;
    long real = least(x->size[0], routing->real_tokens), rows = real * per_token;
    long count = logits->size[1], width = x->size[1];
    Router router = {logits, per_token, normalizes, scratch(rows * sizeof(Choice))};
    parallel_for(real, grain_of(per_token * count), route_tokens, &router);
    long *tokens = scratch(8 * rows);
    float *shares = scratch_floats(rows);
    const long *ends = sort_by_expert(&router, rows, tokens, shares);

    Array sums = scratch_matrix(x->size[0], width);
    memset(sums.data, 0, x->size[0] * sums.stride[0]);
    Block block;  // without an initialiser, which would clear its groups in every call
    block.x = x, block.sums = &sums, block.units = units, block.bits = bits;
    block.tokens = tokens, block.shares = shares, block.rows = block.experts = 0;
    for (long e = 0, row = 0; e < count; e++) {
        if (row < ends[e]) routing->bytes_read += expert_bytes;
        while (row < ends[e]) {
            long own = divide_up(ends[e] - row, divide_up(ends[e] - row, BLOCK));
            if (block.rows + own > BLOCK) finish_block(&block);
            block.ups[block.experts] = (Group){(const Panels *)at(ups, e), own};
            block.downs[block.experts++] = (Group){(const Panels *)at(downs, e), own};
            block.rows += own, row += own;
        }
    }
    if (block.rows) finish_block(&block);
    for (long token = 0; token < x->size[0]; token++)
        narrow(out->type, at(out, token), (float *)at(&sums, token), width);
}
