// Candidate pruning: finding the largest logit from an int8 copy of the output layer.
#include "gemv.h"

typedef uint16_t Pairs __attribute__((vector_size(2 * LANES)));

INLINE Floats column_of(const Array *table, long panel, long column, long first) {
    const char *from = in_panel(table, panel, bytes_of(table->type, column * PANEL + first));
    return load_within(table->type, from, 0, LANES);
}

static void round_panels(const void *context, long first, long end) {
    const Array *const *arrays = context;
    const Array *table = arrays[0], *values = arrays[1], *scales = arrays[2];
    long width = STREAMS * table->size[2] / PANEL;
    for (long n = first * VECTORS; n < end * VECTORS; n++) {
        long panel = n / VECTORS, lane = n % VECTORS * LANES;
        Floats most = all(0), not_finite = all(0);
        for (long i = 0; i < width; i++) {
            Floats w = column_of(table, panel, i, lane);
            most = larger(most, magnitude(w));
            not_finite += w * 0.0f;
        }
        Floats scale = where(most == 0, most, larger(most, all(1e-30f)) / 127);
        Floats inverse = where(most == 0, most, 1 / scale);
        store((float *)at(scales, panel), lane, scale + not_finite);
        for (long i = 0; i < width; i += 2) {
            Ints even = (Ints)INTRINSIC(cvtps_epi32)(column_of(table, panel, i, lane) * inverse);
            Ints odd = (Ints)INTRINSIC(cvtps_epi32)(column_of(table, panel, i + 1, lane) * inverse);
            Pairs pairs = __builtin_convertvector(((Words)even & 255) | (Words)odd << 8, Pairs);
            memcpy(in_panel(values, panel, i * PANEL + 2 * lane), &pairs, sizeof pairs);
        }
    }
}

// Each row as multiples of its scale, to within half of one. A row of zeros has the scale 0.
void round_rows(const Array *table, const Array *values, const Array *scales) {
    const Array *arrays[] = {table, values, scales};
    parallel_for(table->size[1], grain_of(STREAMS * table->size[2]), round_panels, arrays);
}

typedef struct {
    Array x;  // one row
    const Array *table, *out;
    const float *rough, *slack;
    char *logits;
    float size, floor;
} Candidates;

static void refine_panels(const void *context, long first, long end) {
    const Candidates *p = context;
    for (long panel = first; panel < end; panel++) {
        float exact[PANEL];
        bool is_known = false;
        for (long i = panel * PANEL; i < (panel + 1) * PANEL; i += LANES) {
            Floats most = load(FP32, p->rough, i) + p->size * load(FP32, p->slack, i);
            Ints loses = most < p->floor;  // which a NaN does not, so it is passed on
            if (!is_known && sum_of(where(loses, all(0), all(1)))) {
                Array one = *p->table, result = {(char *)exact, FP32, {1, PANEL}};
                one.data = at2(p->table, 0, panel), one.size[1] = 1;
                multiply(&p->x, &one, NULL, 0, NULL, &result);
                is_known = true;
            }
            Floats logits = all(-INFINITY);
            if (is_known) logits = where(loses, logits, load(FP32, exact, i % PANEL));
            store_within(p->out->type, p->logits, i, p->out->size[1], logits);
        }
    }
}

// The sum of the magnitudes bounds what rounding the weights does. Rounding x itself to 16 bits
// does at most as much as the largest of each span would add to that.
static float size_of(const Array *x) {
    Floats sums = all(0);
    float largest = 0;
    for (long span = 0, width = x->size[1]; span < width; span += SPAN) {
        Floats most = all(0);
        for (long i = span; i < least(span + SPAN, width); i += LANES) {
            Floats sizes = magnitude(load_within(x->type, x->data, i, width));
            sums += sizes, most = larger(most, sizes);
        }
        largest += largest_of(most);
    }
    return sum_of(sums) + largest;
}

// `rough` is x @ table.T to within a row's `slack` times the size of x. `out` gets the exact logits
// that could be the largest, or round to it at `epsilon`. The others become -inf.
void refine(const Array *x, const Array *table, const Array *slack, const Array *rough,
            const Array *out, float epsilon) {
    for (long t = 0; t < x->size[0]; t++) {
        Candidates p = {*x, table, out, (float *)at(rough, t), (float *)slack->data, at(out, t)};
        p.x.data = at(x, t), p.x.size[0] = 1, p.size = size_of(&p.x);
        Floats floors = all(-INFINITY);
        for (long i = 0; i < out->size[1]; i += LANES)
            floors = larger(load(FP32, p.rough, i) - p.size * load(FP32, p.slack, i), floors);
        p.floor = largest_of(floors) - epsilon * fabsf(largest_of(floors));
        // Few panels to a task, which keeps the scratch memory of each until it ends.
        parallel_for(table->size[1], 8, refine_panels, &p);
    }
}
