// The matmuls of inference: few rows at the rate at which memory supplies the weight, and many at
// the rate of the arithmetic.
//
// A vector's lanes are outputs, so each output is summed in the order of the columns. A row's
// result is thus the same to the last bit, whatever other rows there are.
#include "gemv.h"

enum {
    FLOAT_ROWS = 12 / VECTORS,  // of a strip, as the registers allow
    INTEGER_ROWS = 8 / VECTORS,
    AHEAD = 384,  // bytes of each stream that are prefetched
};

typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
typedef uint16_t Nibbles __attribute__((vector_size(4 * LANES)));
typedef __typeof__(INTRINSIC(cvtps_epi32)(all(0))) Bits;

// A block of rows is cut into strips, each of which meets a panel in registers.
typedef struct {
    const Array *x, *weight, *scales, *bias, *out;
    Type type;
    long groups, group, units, spans;  // the last three in a group
    long top, rows, strips;
    char *inputs;  // for each strip, [units, rows, UNIT] of floats, or else of 16-bit integers
    float *steps;  // for each strip, [spans, rows]: what 1 stands for in those integers
    const long *picked;  // the rows of `x`, unless they are all taken in turn
} Matmul;

INLINE long first_row(const Matmul *p, long strip) { return p->rows * strip / p->strips; }

INLINE char *inputs_of(const Matmul *p, long row) {
    return p->inputs + row * p->groups * p->units * UNIT * (p->type < INT8 ? 4 : 2);
}

// Rounds to 16 bits, and returns the step. With those, a CPU multiplies twice as fast as in fp32.
INLINE float round_span(char *to, long stride, const float *x, long length) {
    Floats most = all(1e-30f), not_finite = all(0);
    for (long i = 0; i < length; i += LANES) {
        most = larger(most, magnitude(load(FP32, x, i)));
        not_finite += load(FP32, x, i) * 0.0f;
    }
    float largest = largest_of(most), inverse = INT16_MAX / largest;
    for (long i = 0; i < length; i += UNIT, to += stride) {
        __m256i whole = _mm256_cvtps_epi32(_mm256_loadu_ps(x + i) * inverse);
        __m128i high = _mm256_extracti128_si256(whole, 1);
        _mm_storeu_si128((__m128i *)to, _mm_packs_epi32(_mm256_castsi256_si128(whole), high));
    }
    return largest * (1.0f / INT16_MAX) + sum_of(not_finite);
}

static void lay_out_strips(const void *context, long first, long end) {
    const Matmul *p = context;
    long bytes = UNIT * (p->type < INT8 ? 4 : 2);
    float wide[SPAN];
    for (long strip = first; strip < least(end, p->strips); strip++) {
        long top = first_row(p, strip), rows = first_row(p, strip + 1) - top, stride = rows * bytes;
        for (long r = 0; r < rows; r++) {
            long row = p->picked ? p->picked[p->top + top + r] : p->top + top + r;
            char *to = inputs_of(p, top) + r * bytes;
            float *step = p->steps + top * p->groups * p->spans + r;
            for (long g = 0; g < p->groups; g++) {
                for (long i = 0; i < p->group; i += SPAN, step += rows) {
                    long length = least(SPAN, p->group - i), units = divide_up(length, UNIT);
                    widen(wide, p->x->type, at2(p->x, row, g * p->group + i), length);
                    if (p->type >= INT8) *step = round_span(to, stride, wide, length);
                    for (long u = 0; p->type < INT8 && u < units; u++)
                        memcpy(to + u * stride, wide + u * UNIT, 4 * UNIT);
                    to += units * stride;
                }
            }
        }
    }
}

// A place in a strip and in a panel. It prefetches from `ahead` bytes further on in each stream,
// and that distance changes by `drift` with each line.
typedef struct {
    const char *x, *w;
    long stream, apart, ahead, drift;
} Reader;

INLINE const char *next_line(Reader *from) {
    __builtin_prefetch(from->w + from->ahead);
    const char *line = from->w;
    from->w += from->apart;
    return line;
}

// After the last stream comes the first one's next line.
INLINE void end_unit(Reader *from, Type type, int rows) {
    from->x += rows * UNIT * (type < INT8 ? 4 : 2);
    if (type != FP32 && (from->stream += bytes_of(type, UNIT * PANEL) / LINE) < STREAMS) return;
    from->w += LINE - STREAMS * from->apart, from->ahead += from->drift, from->stream = 0;
}

// Volatile, so that they leave the registers to the sums.
typedef volatile Floats Totals[FLOAT_ROWS][VECTORS];

#define EACH_ROW UNROLLED for (int r = 0; r < rows; r++)
#define EACH_VECTOR UNROLLED for (int v = 0; v < VECTORS; v++)

INLINE void add_floats(Totals totals, Reader *from, long units, Type type, int rows) {
    const int columns = LINE / bytes_of(type, PANEL);
    Floats sums[FLOAT_ROWS][VECTORS], weights[VECTORS];
    EACH_ROW EACH_VECTOR sums[r][v] = all(0);
    do {
        const char *line = NULL;
        UNROLLED for (int i = 0; i < UNIT; i++) {
            if (i % columns == 0) line = next_line(from);
            const float *x = (const float *)from->x + i;
            EACH_VECTOR weights[v] = load(type, line, i % columns * PANEL + v * LANES);
            EACH_ROW EACH_VECTOR sums[r][v] =
                INTRINSIC(fmadd_ps)(all(x[r * UNIT]), weights[v], sums[r][v]);
        }
        end_unit(from, type, rows);
    } while (--units);
    EACH_ROW EACH_VECTOR totals[r][v] += sums[r][v];
}

// In each lane, an output's integers for two columns.
INLINE Shorts load_pair(Type type, const char *line, int pair, int first) {
    if (type == INT8) {
        Halves bytes;
        memcpy(&bytes, line + 2 * (pair * PANEL + first), sizeof bytes);
        return (Shorts)INTRINSIC(cvtepi8_epi16)(bytes);
    }
    Nibbles nibbles;
    memcpy(&nibbles, line + 4 * first, sizeof nibbles);
    return (Shorts)(nibbles << (12 - 4 * pair)) >> 12;  // to the top, and down with its sign
}

INLINE void add_integers(Totals totals, Reader *from, long units, Type type, int rows,
                         const Floats *scales, const float *steps) {
    const int pairs = LINE / bytes_of(type, 2 * PANEL);
    Ints sums[FLOAT_ROWS][VECTORS];
    Shorts weights[VECTORS];
    EACH_ROW EACH_VECTOR sums[r][v] = (Ints){0};
    do {
        const char *line = NULL;
        UNROLLED for (int pair = 0; pair < UNIT / 2; pair++) {
            if (pair % pairs == 0) line = next_line(from);
            EACH_VECTOR weights[v] = load_pair(type, line, pair % pairs, v * LANES);
            EACH_ROW {
                int32_t two;
                memcpy(&two, from->x + 2 * (r * UNIT + 2 * pair), sizeof two);
                EACH_VECTOR {
                    Bits inputs = INTRINSIC(set1_epi32)(two);
                    Ints sum = sums[r][v] + (Ints)INTRINSIC(madd_epi16)(inputs, (Bits)weights[v]);
                    __asm__("" : "+v"(sum));  // or sums are reordered, and outgrow the registers
                    sums[r][v] = sum;
                }
            }
        }
        end_unit(from, type, rows);
    } while (--units);
    EACH_ROW EACH_VECTOR {
        Floats sum = INTRINSIC(cvtepi32_ps)((Bits)sums[r][v]);
        totals[r][v] = INTRINSIC(fmadd_ps)(sum, scales[v] * steps[r], totals[r][v]);
    }
}

// As [groups, PANEL] floats.
static void widen_scales(Floats *wide, const Array *scales, long panel) {
    const char *from = at(scales, panel);
    for (long byte = 0; byte < scales->stride[0]; byte += LINE)
        __builtin_prefetch(from + 2 * scales->stride[0] + byte);
    widen((float *)wide, scales->type, from, scales->size[1] * PANEL);
}

INLINE void multiply_strip(const Matmul *p, Totals totals, const Reader *start,
                           const Floats *scales, const float *steps, Type type, int rows) {
    Reader from = *start;
    EACH_ROW EACH_VECTOR totals[r][v] = all(0);
    for (long g = 0; g < p->groups; g++, scales += VECTORS) {
        for (long left = p->units; left > 0; left -= SPAN / UNIT, steps += rows) {
            long units = least(left, SPAN / UNIT);
            if (type < INT8) add_floats(totals, &from, units, type, rows);
            else add_integers(totals, &from, units, type, rows, scales, steps);
        }
    }
}

// A function for each type and number of rows. One for them all would allot its registers worse.
typedef void Strip(const Matmul *, Totals, const Reader *, const Floats *, const float *);
#define DEFINED(type, rows)                                                          \
    static void type##_##rows(const Matmul *p, Totals totals, const Reader *start,   \
                              const Floats *scales, const float *steps) {            \
        if (rows <= (type < INT8 ? FLOAT_ROWS : INTEGER_ROWS))                       \
            multiply_strip(p, totals, start, scales, steps, type, rows);             \
    }
#define LISTED(type, rows) [type][rows] = type##_##rows,
#define OF_TYPES(X, rows) X(FP32, rows) X(FP16, rows) X(BF16, rows) X(INT8, rows) X(INT4, rows)
#define OF_ROWS(X, a, b, c) OF_TYPES(X, a) OF_TYPES(X, b) OF_TYPES(X, c)
#define EACH(X) OF_ROWS(X, 1, 2, 3) OF_ROWS(X, 4, 5, 6) OF_ROWS(X, 7, 8, 9) OF_ROWS(X, 10, 11, 12)
EACH(DEFINED)
static Strip *const STRIPS[][13] = {EACH(LISTED)};

static void finish(const Matmul *p, Totals totals, long panel, long top, long rows) {
    long outputs = p->out->size[1];
    for (long v = 0, first = panel * PANEL; v < VECTORS && first < outputs; v++, first += LANES) {
        Floats bias = p->bias ? load_within(p->bias->type, p->bias->data, first, outputs) : all(0);
        for (long r = 0; r < rows; r++)
            store_within(p->out->type, at(p->out, top + r), first, outputs, totals[r][v] + bias);
    }
}

static void multiply_panels(const void *context, long first, long end) {
    const Matmul *p = context;
    long bytes = p->weight->stride[1], pace = divide_up(LINE, p->strips);
    Floats *scales = scratch(4 * p->groups * PANEL);
    for (long panel = first; panel < end; panel++) {
        if (p->scales) widen_scales(scales, p->scales, panel);
        // Several strips share the fetching of the next panel, so that memory is never idle.
        Reader from = {.w = at2(p->weight, 0, panel), .apart = p->weight->stride[0]};
        from.ahead = p->strips == 1 ? AHEAD : bytes, from.drift = pace - LINE;
        for (long strip = 0, top = 0; strip < p->strips; strip++, from.ahead += bytes / p->strips) {
            long rows = first_row(p, strip + 1) - top;
            Totals totals;
            from.x = inputs_of(p, top);
            STRIPS[p->type][rows](p, totals, &from, scales, p->steps + top * p->groups * p->spans);
            finish(p, totals, panel, p->top + top, rows);
            top += rows;
        }
    }
}

static Matmul matmul_of(const Array *x, const Array *weight, const Array *scales, long bits,
                        const Array *bias, const Array *out) {
    Matmul p = {x, weight, scales, bias, out, !scales ? weight->type : bits == 8 ? INT8 : INT4};
    p.groups = scales ? scales->size[1] : 1, p.group = x->size[1] / p.groups;
    p.units = divide_up(p.group, UNIT), p.spans = divide_up(p.group, SPAN);
    return p;
}

INLINE void take_rows(Matmul *p, long rows) {
    p->rows = rows, p->strips = divide_up(rows, p->scales ? INTEGER_ROWS : FLOAT_ROWS);
}

void multiply(const Array *x, const Array *weight, const Array *scales, long bits,
              const Array *bias, const Array *out) {
    Matmul p = matmul_of(x, weight, scales, bits, bias, out);
    long rows = x->size[0], width = x->size[1], panels = weight->size[1];
    if (!rows) return;
    long height = divide_up(rows, divide_up(rows, BLOCK));
    p.inputs = scratch(height * p.groups * p.units * UNIT * 4);
    p.steps = scratch_floats(height * p.groups * p.spans);
    for (; p.top < rows; p.top += height) {
        take_rows(&p, least(height, rows - p.top));
        parallel_for(p.strips, grain_of(FLOAT_ROWS * width), lay_out_strips, &p);
        parallel_for(panels, grain_of(PANEL * width * p.strips / 2), multiply_panels, &p);
    }
}

// A task's items for several matmuls, one after the other.
typedef struct {
    Task *task;
    const Matmul *matmuls;
    long items;  // of each
} Several;

static void do_several(const void *context, long first, long end) {
    const Several *p = context;
    for (long n = first / p->items, start = n * p->items; start < end; n++, start += p->items) {
        int kept = scratch_in_use();
        p->task(&p->matmuls[n], first > start ? first - start : 0, least(end - start, p->items));
        release_scratch(kept);
    }
}

void multiply_groups(const Array *x, const long *picked, const Group *groups, long count, long bits,
                     const Array *out) {
    int kept = scratch_in_use();
    Matmul *matmuls = scratch(count * sizeof *matmuls);
    long rows = 0, strips = 0, most_strips = 0, inputs = 0, steps = 0;
    for (long n = 0; n < count; rows += groups[n++].rows) {
        const Array *values = &groups[n].weight->values, *scales = &groups[n].weight->scales;
        Matmul *p = &matmuls[n];
        *p = matmul_of(x, values, scales->data ? scales : NULL, bits, NULL, out);
        p->top = rows, p->picked = picked, take_rows(p, groups[n].rows);
        strips += p->strips, most_strips = p->strips > most_strips ? p->strips : most_strips;
        inputs += p->rows * p->groups * p->units * UNIT, steps += p->rows * p->groups * p->spans;
    }
    float *next_inputs = scratch_floats(inputs), *next_steps = scratch_floats(steps);
    for (Matmul *p = matmuls; p < matmuls + count; p++) {
        p->inputs = (char *)next_inputs, next_inputs += p->rows * p->groups * p->units * UNIT;
        p->steps = next_steps, next_steps += p->rows * p->groups * p->spans;
    }
    long width = x->size[1], panels = matmuls->weight->size[1], items = count * most_strips;
    Several laying_out = {lay_out_strips, matmuls, most_strips};
    Several multiplying = {multiply_panels, matmuls, panels};
    parallel_for(items, grain_of(rows * width / items), do_several, &laying_out);
    long grain = grain_of(PANEL * width * strips / count / 2);
    parallel_for(count * panels, grain, do_several, &multiplying);
    release_scratch(kept);
}

// Rows of a table of floats or of 8 bits. An id that it does not have gets NaNs.
void look_up(const Array *ids, const Array *table, const Array *scales, long rows,
             const Array *out) {
    long groups = scales ? scales->size[1] : 1, group = out->size[1] / groups;
    for (long n = 0; n < ids->size[0]; n++) {
        int64_t id = *(const int64_t *)at(ids, n);
        bool is_there = 0 <= id && id < rows;
        long panel = is_there ? id / PANEL : 0, lane = is_there ? id % PANEL : 0;
        for (long g = 0; g < groups; g++) {
            float scale = scales ? get(scales->type, at2(scales, panel, g), lane) : 1;
            for (long i = 0, k = g * round_up(group, UNIT); i < group; i++, k++) {
                long place = scales ? (k / 2 * PANEL + lane) * 2 + k % 2 : k * PANEL + lane;
                const char *number = in_panel(table, panel, bytes_of(table->type, place));
                float value = scales ? *(const int8_t *)number : get(table->type, number, 0);
                put(out->type, at(out, n), g * group + i, is_there ? value * scale : NAN);
            }
        }
    }
}
