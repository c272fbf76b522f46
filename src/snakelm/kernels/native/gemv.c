// Matmuls of a few rows with a weight, at the rate at which memory supplies it.
#include "threads.h"

// A core reads memory fastest from several places at once, so a tile's rows lie far apart.
enum { FEW_STREAMS = LANES / 2, STREAMS = 12, PAIR = 2, MOST_PAIRED = 4 };

typedef struct {
    const float *x;  // [tokens, width] up to MOST_PAIRED, and then [tokens / LANES, width, LANES]
    long tokens, width, group;
    const Array *weight, *scales, *bias, *out;
} Gemv;

// Outputs `row`, `row + gap` and so on, for the tokens from the `first`.
typedef struct {
    long row, gap, first;
} Tile;

INLINE float scale_of(const Gemv *p, Type type, long row, long group) {
    return type < INT8 ? 1 : ((const float *)at(p->scales, row))[group];
}

// Asks for the same place in each stream's next row, once for each line of the cache.
INLINE void read_ahead(const Gemv *p, Type type, const char *row, long gap, long i,
                       int streams) {
    if (bytes_of(type, i) % 64) return;
    UNROLLED for (int s = 0; s < streams; s++)
        __builtin_prefetch(row + s * gap + bytes_of(type, i + p->width), 0, 2);
}

static void finish(const Gemv *p, long row, long first, const float *sums, long tokens) {
    float bias = p->bias ? get(p->bias->type, p->bias->data, row) : 0;
    for (long t = 0; t < tokens; t++) put(p->out->type, at(p->out, first + t), row, sums[t] + bias);
}

// For one or two tokens. A vector's lanes are columns.
INLINE void by_dots(const Gemv *p, Type type, Tile tile, int tokens) {
    const char *row = at(p->weight, tile.row);
    const float *x = p->x + tile.first * p->width;
    long gap = tile.gap * p->weight->stride[0];
    Floats totals[FEW_STREAMS][PAIR] = {0};
    for (long g = 0, i = 0; i < p->width; g++) {
        Floats sums[FEW_STREAMS][PAIR] = {0};
        for (long end = i + p->group; i < end; i += LANES) {
            read_ahead(p, type, row, gap, i, FEW_STREAMS);
            UNROLLED for (int s = 0; s < FEW_STREAMS; s++) {
                UNROLLED for (int t = 0; t < tokens; t++)
                    sums[s][t] += load(type, row + s * gap, i) * load(FP32, x + t * p->width, i);
            }
        }
        UNROLLED for (int s = 0; s < FEW_STREAMS; s++) {
            UNROLLED for (int t = 0; t < tokens; t++)
                totals[s][t] += sums[s][t] * scale_of(p, type, tile.row + s * tile.gap, g);
        }
    }
    float results[FEW_STREAMS][PAIR];
    UNROLLED for (int s = 0; s < FEW_STREAMS; s++) {
        UNROLLED for (int t = 0; t < tokens; t++) results[s][t] = sum_of(totals[s][t]);
    }
    for (int s = 0; s < FEW_STREAMS; s++)
        finish(p, tile.row + s * tile.gap, tile.first, results[s], tokens);
}

// For up to LANES tokens, which are the lanes. Each weight is widened once for them all.
INLINE void by_lanes(const Gemv *p, Type type, Tile tile) {
    const char *row = at(p->weight, tile.row);
    const float *x = p->x + tile.first * p->width;
    long gap = tile.gap * p->weight->stride[0];
    Floats sums[STREAMS] = {0};
    float w[STREAMS][LANES] __attribute__((aligned(64)));
    for (long g = 0, i = 0; i < p->width; g++) {
        for (long end = i + p->group; i < end; i += LANES) {
            read_ahead(p, type, row, gap, i, STREAMS);
            for (int s = 0; s < STREAMS; s++) {
                float scale = scale_of(p, type, tile.row + s * tile.gap, g);
                store(w[s], 0, load(type, row + s * gap, i) * scale);
            }
            for (int column = 0; column < LANES; column++, x += LANES) {
                UNROLLED for (int s = 0; s < STREAMS; s++)
                    sums[s] += w[s][column] * load(FP32, x, 0);
            }
        }
    }
    UNROLLED for (int s = 0; s < STREAMS; s++) store(w[s], 0, sums[s]);
    for (int s = 0; s < STREAMS; s++)
        finish(p, tile.row + s * tile.gap, tile.first, w[s], least(LANES, p->tokens - tile.first));
}

INLINE void tiles_of(const Gemv *p, Type type, long first, long end) {
    long tokens = p->tokens, streams = tokens > MOST_PAIRED ? STREAMS : FEW_STREAMS;
    long gap = p->weight->size[0] / streams;
    for (long n = first; n < end; n++) {
        Tile tile = n < gap ? (Tile){n, gap, 0} : (Tile){n + gap * (streams - 1), 0, 0};
        for (; tokens > MOST_PAIRED && tile.first < tokens; tile.first += LANES)
            by_lanes(p, type, tile);
        for (; tile.first + PAIR <= tokens; tile.first += PAIR) by_dots(p, type, tile, PAIR);
        if (tile.first < tokens) by_dots(p, type, tile, 1);
    }
}

static void multiply_tiles(const void *context, long first, long end) {
    const Gemv *p = context;
    if (p->weight->type == FP32) tiles_of(p, FP32, first, end);
    else if (p->weight->type == FP16) tiles_of(p, FP16, first, end);
    else if (p->weight->type == BF16) tiles_of(p, BF16, first, end);
    else if (p->weight->size[1] == p->width) tiles_of(p, INT8, first, end);
    else tiles_of(p, INT4, first, end);
}

static float *laid_out(const Array *x) {
    long tokens = x->size[0], width = x->size[1];
    float *wide = scratch_zeros(width * (tokens > MOST_PAIRED ? round_up(tokens, LANES) : tokens));
    for (long t = 0; t < tokens; t++) {
        float *lane = wide + (t - t % LANES) * width + t % LANES;
        if (tokens <= MOST_PAIRED) widen(wide + t * width, x->type, at(x, t), width);
        else for (long i = 0; i < width; i++) lane[i * LANES] = get(x->type, at(x, t), i);
    }
    return wide;
}

// out = x @ weight.T + bias. The width, and a group of quantised columns, are whole vectors.
void multiply(const Array *x, const Array *weight, const Array *scales, const Array *bias,
              const Array *out) {
    long width = x->size[1], group = scales ? width / scales->size[1] : width;
    float *wide = laid_out(x);
    Gemv gemv = {wide, x->size[0], width, group, weight, scales, bias, out};
    long rows = weight->size[0], streams = gemv.tokens > MOST_PAIRED ? STREAMS : FEW_STREAMS;
    long tiles = rows / streams + rows % streams;
    parallel_for(tiles, grain_of(streams * width / 2), multiply_tiles, &gemv);
}

static void round_some(const void *context, long first, long end) {
    const Array *const *arrays = context;
    const Array *table = arrays[0], *values = arrays[1], *scales = arrays[2];
    long width = table->size[1];
    for (long row = first; row < end; row++) {
        Floats most = all(1e-30f), not_finite = all(0);
        for (long i = 0; i < width; i += LANES) {
            Floats w = load(table->type, at(table, row), i);
            most = larger(most, magnitude(w));
            not_finite += w * 0.0f;
        }
        float scale = largest_of(most) / 127 + sum_of(not_finite);
        *(float *)at(scales, row) = scale;
        for (long i = 0; i < width; i += LANES) {
            Ints rounded =
                (Ints)INTRINSIC(cvtps_epi32)(load(table->type, at(table, row), i) / scale);
            UNROLLED for (int lane = 0; lane < LANES; lane++)
                at(values, row)[i + lane] = rounded[lane];
        }
    }
}

// Each row as multiples of its scale, to within half of one.
void round_rows(const Array *table, const Array *values, const Array *scales) {
    const Array *arrays[] = {table, values, scales};
    parallel_for(table->size[0], grain_of(table->size[1]), round_some, arrays);
}

typedef struct {
    const Array *table, *slack, *out;
    const float *x, *rough;
    long token;
    float size, floor;
} Candidates;

static void refine_rows(const void *context, long first, long end) {
    Candidates p = *(const Candidates *)context;
    for (long row = first; row < end; row++) {
        float logit = -INFINITY;
        // Written so that a NaN is passed on.
        if (!(p.rough[row] + p.size * get(FP32, p.slack->data, row) < p.floor)) {
            Floats sums = all(0);
            for (long i = 0; i < p.table->size[1]; i += LANES)
                sums += load(p.table->type, at(p.table, row), i) * load(FP32, p.x, i);
            logit = sum_of(sums);
        }
        put(p.out->type, at(p.out, p.token), row, logit);
    }
}

// `rough` is x @ table.T to within a row's `slack` times the sum of x's magnitudes. `out` gets the
// exact logits that could be the largest, or round to it at `epsilon`. The others become -inf.
void refine(const Array *x, const Array *table, const Array *slack, const Array *rough,
            const Array *out, float epsilon) {
    long rows = table->size[0], width = table->size[1];
    float *wide = scratch_zeros(width);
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
        Candidates p = {table, slack, out, wide, (float *)at(rough, t), t, size, floor};
        parallel_for(rows, 1024, refine_rows, &p);
    }
}
