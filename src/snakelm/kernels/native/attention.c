// Attention and its gradients, a block of scores at a time, which stays in a core's first cache.
//
// A block is [keys, TILE]: a vector's lanes are queries. So any head size fills the vectors, and a
// softmax needs no sum across lanes. All arithmetic is in fp32.
#include "threads.h"

enum { VECTORS = LANES / 4, TILE = VECTORS * LANES, ROWS = 6, BLOCK = 8 * ROWS, ROWS_AHEAD = 8 };

// c[rows, width] (+)= a @ b, for a few `rows` and `vectors` of columns.
INLINE void patch(float *c, const float *a, long a_row, long a_step, const float *b, long width,
                  long depth, int rows, int vectors, bool adds) {
    Floats sums[ROWS][4];
    UNROLLED for (int r = 0; r < rows; r++) {
        UNROLLED for (int v = 0; v < vectors; v++)
            sums[r][v] = adds ? load(FP32, c + r * width, v * LANES) : all(0);
    }
    _Pragma("GCC unroll 4") for (long k = 0; k < depth; k++, a += a_step, b += width) {
        UNROLLED for (int r = 0; r < rows; r++) {
            UNROLLED for (int v = 0; v < vectors; v++)
                sums[r][v] += a[r * a_row] * load(FP32, b, v * LANES);
        }
    }
    UNROLLED for (int r = 0; r < rows; r++) {
        UNROLLED for (int v = 0; v < vectors; v++) store(c + r * width, v * LANES, sums[r][v]);
    }
}

// The three matmuls go on to a whole group of ROWS, for which their arrays have room.

// scores[count, TILE] = keys[count, size] @ columns[size, TILE]
static void scores_of(float *scores, const float *keys, const float *columns, long count,
                      long size, long width) {
    for (long r = 0; r < count; r += ROWS)
        patch(scores + r * TILE, keys + r * width, width, 1, columns, TILE, size, ROWS, VECTORS,
              false);
}

// columns[size, TILE] += keys[count, size].T @ scores[count, TILE]
static void add_to_queries(float *columns, const float *keys, const float *scores, long count,
                           long size, long width) {
    for (long r = 0; r < size; r += ROWS)
        patch(columns + r * TILE, keys + r, 1, width, scores, TILE, count, ROWS, VECTORS, true);
}

// keys[count, width] += scores[count, TILE] @ rows[TILE, width]
static void add_to_keys(float *keys, const float *scores, const float *rows, long count,
                        long width) {
    for (long r = 0; r < count; r += ROWS, keys += ROWS * width, scores += ROWS * TILE) {
        long i = 0;
        for (; width - i >= TILE && width - i != 3 * LANES; i += TILE)
            patch(keys + i, scores, TILE, 1, rows + i, width, TILE, ROWS, VECTORS, true);
        // A patch of one vector would wait for its loads, so three go together, in half the rows.
        for (long n = 0; width - i == 3 * LANES && n < ROWS; n += ROWS / 2)
            patch(keys + n * width + i, scores + n * TILE, TILE, 1, rows + i, width, TILE, ROWS / 2,
                  3, true);
        if (width - i == 2 * LANES)
            patch(keys + i, scores, TILE, 1, rows + i, width, TILE, ROWS, 2, true);
        if (width - i == LANES)
            patch(keys + i, scores, TILE, 1, rows + i, width, TILE, ROWS, 1, true);
    }
}

// What `AttentionMask` in kernels/mask.py describes, and the tensors: [batch, heads, length, size].
// `earliest` is [batch, queries]: the first key that each sees.
typedef struct {
    const Array *query, *key, *value, *context, *by_offset, *padding, *earliest, *seed;
    bool causal;
    float scale, dropout;
    const Array *out, *totals, *grad_out, *grad_query, *grad_key, *grad_value, *grad_bias;
} Problem;

// One query head of one sample, with its KV head copied to where its numbers lie close together.
typedef struct {
    const Problem *problem;
    long sample, number, queries, keys, size, width;  // the width is the size in whole vectors
    long context, unpadded;                           // counts of keys
    long kv_number;                                   // of the KV head that it reads
    uint32_t seed;
    float *key, *value;  // [keys, width]
    float *padding;      // [keys]
    float *bias;         // by query - key + keys - 1
    int32_t *earliest;   // [queries], in whole tiles
    float *scores;       // [BLOCK, TILE]
} Head;

// A tile of queries, or of something that each query has.
typedef struct {
    float *rows;     // [TILE, width]
    float *columns;  // [width, TILE]
} Tile;

static Head new_head(const Problem *p) {
    Head head = {p, .queries = p->query->size[2], .keys = p->key->size[2], .size = p->key->size[3]};
    head.width = round_up(head.size, LANES);
    head.key = scratch_floats((head.keys + ROWS) * head.width);
    head.value = scratch_floats((head.keys + ROWS) * head.width);
    memset(head.key + head.keys * head.width, 0, 4 * ROWS * head.width);
    memset(head.value + head.keys * head.width, 0, 4 * ROWS * head.width);
    head.padding = scratch_zeros(head.keys);
    head.bias = scratch_zeros(head.queries + head.keys + TILE);
    head.earliest = (int32_t *)scratch_zeros(head.queries + TILE);
    head.scores = scratch_zeros(BLOCK * TILE);
    return head;
}

static Tile new_tile(const Head *head) {
    return (Tile){scratch_zeros(TILE * head->width), scratch_zeros((head->width + ROWS) * TILE)};
}

INLINE char *row_of(const Head *head, const Array *array, long row) {
    bool is_shared = array->size[1] < head->problem->query->size[1];
    return at3(array, head->sample, is_shared ? head->kv_number : head->number, row);
}

// A head's rows lie too far apart for the CPU to foresee them.
INLINE void fetch(const Head *head, const Array *array, long row) {
    const char *start = row_of(head, array, row);
    for (long i = 0; i < bytes_of(array->type, head->size) + 63; i += 64)
        __builtin_prefetch(start + i, 0, 2);
}

// Of `from`, [rows, columns], which are multiples of 4.
static void transpose(float *to, long to_width, const float *from, long width, long rows,
                      long columns) {
    for (long r = 0; r < rows; r += 4) {
        for (long c = 0; c < columns; c += 4)
            transpose_four(to + c * to_width + r, to_width, from + r * width + c, width);
    }
}

static void read_head(Head *head, long task) {
    const Problem *p = head->problem;
    long heads = p->query->size[1];
    long b = head->sample = task / heads, h = head->number = task % heads;
    head->kv_number = h / (heads / p->key->size[1]);
    head->context = p->context ? *(int64_t *)at(p->context, b) : 0;
    head->seed = p->seed ? scrambled((Words){task} + (uint32_t)*(int64_t *)p->seed->data)[0] : 0;
    head->unpadded = 0;
    for (long j = 0; j < head->keys; j++) {
        fetch(head, p->key, j + ROWS_AHEAD), fetch(head, p->value, j + ROWS_AHEAD);
        widen(head->key + j * head->width, p->key->type, row_of(head, p->key, j), head->size);
        widen(head->value + j * head->width, p->value->type, row_of(head, p->value, j), head->size);
        if (p->padding) head->padding[j] = get(p->padding->type, at(p->padding, b), j);
        if (head->padding[j] != -INFINITY) head->unpadded = j + 1;
    }
    for (long last = head->queries + head->keys - 2, i = 0; p->by_offset && i <= last; i++)
        head->bias[i] = get(p->by_offset->type, at(p->by_offset, h), last - i);
    for (long q = 0; p->earliest && q < head->queries + TILE; q++) {
        int64_t key = *(int64_t *)at2(p->earliest, b, least(q, head->queries - 1));
        head->earliest[q] = key < 0 ? 0 : least(key, head->keys);
    }
}

static void read_rows(const Head *head, float *rows, const Array *from, long first) {
    long count = least(TILE, head->queries - first);
    for (long q = 0; q < count; q++) {
        fetch(head, from, first + q + TILE);
        const char *row = at3(from, head->sample, head->number, first + q);
        widen(rows + q * head->width, from->type, row, head->size);
    }
    memset(rows + count * head->width, 0, 4 * (TILE - count) * head->width);
}

static void read_tile(const Head *head, Tile tile, const Array *from, long first, float scale) {
    read_rows(head, tile.rows, from, first);
    for (long i = 0; i < TILE * head->width; i += LANES)
        store(tile.rows, i, load(FP32, tile.rows, i) * scale);
    transpose(tile.columns, TILE, tile.rows, head->width, TILE, round_up(head->size, 4));
}

static void write_tile(const Head *head, Tile tile, const Array *to, long first, const float *by) {
    for (long i = 0; i < head->size * TILE; i += LANES)
        store(tile.columns, i, load(FP32, tile.columns, i) * load(FP32, by, i % TILE));
    transpose(tile.rows, head->width, tile.columns, TILE, round_up(head->size, 4), TILE);
    for (long q = 0; q < least(TILE, head->queries - first); q++) {
        fetch(head, to, first + q + TILE);
        char *row = at3(to, head->sample, head->number, first + q);
        narrow(to->type, row, tile.rows + q * head->width, head->size);
    }
}

// The first key that any query of the tile from `first` sees.
static long beginning(const Head *head, long first) {
    long key = head->keys;
    for (long q = first; q < first + TILE; q++) key = least(key, head->earliest[q]);
    return key;
}

// Of a causal mask: the keys before the first query's own.
INLINE long past(const Head *head) { return head->keys - head->queries; }

// The key after the last that they see.
static long reach(const Head *head, long first) {
    long end = past(head) + first + TILE, latest = end > head->context ? end : head->context;
    return head->problem->causal ? least(latest, head->unpadded) : head->unpadded;
}

static void score(const Head *head, Tile query, long first, long start, long count) {
    const Problem *p = head->problem;
    float *scores = head->scores;
    long own = past(head) + first;
    scores_of(scores, head->key + start * head->width, query.columns, count, head->size,
              head->width);
    bool is_plain = !p->by_offset && !p->padding && !(p->causal && start + count - 1 > own);
    for (long j = start; !is_plain && j < start + count; j++, scores += TILE) {
        bool hides = p->causal && j > own && j >= head->context;
        for (long q = 0; (hides || p->by_offset || p->padding) && q < TILE; q += LANES) {
            Floats x = load(FP32, scores, q) + head->padding[j];
            x += load(FP32, head->bias, first + q - j + head->keys - 1);
            store(scores, q,
                  hides ? where(counting_from(own + q) < (int)j, all(-INFINITY), x) : x);
        }
    }
    for (long q = 0; p->earliest && q < TILE; q += LANES) {
        Ints earliest = (Ints)load(FP32, head->earliest, first + q);
        long latest = 0;
        for (int lane = 0; lane < LANES; lane++)
            latest = earliest[lane] > latest ? earliest[lane] : latest;
        for (long j = 0; j < least(count, latest - start); j++) {
            float *row = head->scores + j * TILE;
            store(row, q, where(earliest > (int)(start + j), all(-INFINITY), load(FP32, row, q)));
        }
    }
}

// Dropout's factors for a key and a vector of queries. They follow from the seed and the place.
INLINE Floats kept(const Head *head, Words queries, long key) {
    float dropout = head->problem->dropout;
    Ints draws = (Ints)(scrambled(queries + (uint32_t)key * 0x9e3779b9u) >> 8);
    return where(draws < (int)(dropout * (1 << 24)), all(0), all(1 / (1 - dropout)));
}

INLINE Words streams(const Head *head, long first) {
    return scrambled((Words)counting_from(first) ^ head->seed);
}

static void forward_tile(const Head *head, Tile query, Tile out, long first, float *top,
                         float *sum) {
    for (long q = 0; q < TILE; q++)
        top[q] = -3e38f, sum[q] = 0;  // finite, as a block may be hidden
    memset(out.columns, 0, 4 * (head->width + ROWS) * TILE);
    long end = reach(head, first);
    float *scores = head->scores;
    bool drops = head->problem->dropout;
    for (long start = beginning(head, first); start < end; start += BLOCK) {
        long count = least(BLOCK, end - start);
        score(head, query, first, start, count);
        Floats most[VECTORS];
        UNROLLED for (int v = 0; v < VECTORS; v++) most[v] = load(FP32, top, v * LANES);
        for (long j = 0; j < count; j++) {
            UNROLLED for (int v = 0; v < VECTORS; v++)
                most[v] = larger(most[v], load(FP32, scores + j * TILE, v * LANES));
        }
        for (long q = 0; q < TILE; q += LANES) {
            Floats new_top = most[q / LANES], shrink = exponential(load(FP32, top, q) - new_top);
            Floats sums = load(FP32, sum, q) * shrink;
            Words queries = streams(head, first + q);
            for (long j = 0; j < count; j++) {
                Floats weight = exponential(load(FP32, scores + j * TILE, q) - new_top);
                sums += weight;
                if (drops) weight *= kept(head, queries, start + j);
                store(scores + j * TILE, q, weight);
            }
            store(top, q, new_top), store(sum, q, sums);
            for (float *row = out.columns; row < out.columns + head->size * TILE; row += TILE)
                store(row, q, load(FP32, row, q) * shrink);
        }
        add_to_queries(out.columns, head->value + start * head->width, scores, count, head->size,
                       head->width);
    }
}

INLINE long grain_of_heads(const Problem *p) {
    return grain_of(p->query->size[2] * p->key->size[2] * p->key->size[3]);
}

static void forward_heads(const void *context, long first_head, long end) {
    const Problem *p = context;
    Head head = new_head(p);
    Tile queries = new_tile(&head), result = new_tile(&head);
    float top[TILE], sum[TILE];
    for (long task = first_head; task < end; task++) {
        read_head(&head, task);
        for (long first = 0; first < head.queries; first += TILE) {
            read_tile(&head, queries, p->query, first, p->scale);
            forward_tile(&head, queries, result, first, top, sum);
            for (long q = 0; q < least(TILE, head.queries - first); q++) {
                *(float *)at3(p->totals, head.sample, head.number, first + q) =
                    top[q] + logf(sum[q]);
                sum[q] = 1 / sum[q];
            }
            write_tile(&head, result, p->out, first, sum);
        }
    }
}

// `totals` is [batch, heads, queries], and gets each query's log-sum-exp.
void attend(const Array *query, const Array *key, const Array *value, const Array *context,
            const Array *by_offset, const Array *padding, const Array *earliest, const Array *seed,
            int64_t causal, float scale, float dropout, const Array *out, const Array *totals) {
    Problem p = {query, key,    value, context, by_offset, padding, earliest,
                 seed,  causal, scale, dropout, out,       totals};
    parallel_for(query->size[0] * query->size[1], grain_of_heads(&p), forward_heads, &p);
}

typedef struct {
    Tile out, query;
    float *key, *value, *bias, *scores;  // laid out as the head's own
} Gradients;

// `mean` is the mean of the weights' gradients, by those weights.
static void backward_tile(const Head *head, Gradients grad, Tile query, long first,
                          const float *total, const float *mean) {
    long width = head->width, size = head->size;
    memset(grad.query.columns, 0, 4 * (width + ROWS) * TILE);
    long end = reach(head, first);
    float *scores = head->scores;
    bool drops = head->problem->dropout;
    for (long start = beginning(head, first); start < end; start += BLOCK) {
        long count = least(BLOCK, end - start), from = start * width;
        score(head, query, first, start, count);
        scores_of(grad.scores, head->value + from, grad.out.columns, count, size, width);
        for (long q = 0; q < TILE; q += LANES) {
            Words queries = streams(head, first + q);
            Floats totals = load(FP32, total, q), means = load(FP32, mean, q);
            for (long j = 0; j < count; j++) {
                Floats factor = drops ? kept(head, queries, start + j) : all(1);
                Floats weight = exponential(load(FP32, scores + j * TILE, q) - totals);
                Floats change = load(FP32, grad.scores + j * TILE, q) * factor - means;
                store(scores + j * TILE, q, weight * factor);
                store(grad.scores + j * TILE, q, weight * change);
            }
        }
        for (long j = 0; head->problem->by_offset && j < count; j++) {
            float *bias = grad.bias + first - (start + j) + head->keys - 1;
            for (long q = 0; q < TILE; q += LANES)
                store(bias, q, load(FP32, bias, q) + load(FP32, grad.scores + j * TILE, q));
        }
        // The matmuls go on to a whole group of rows, whose keys must get nothing.
        long spare = 4 * (round_up(count, ROWS) - count) * TILE;
        memset(scores + count * TILE, 0, spare), memset(grad.scores + count * TILE, 0, spare);
        add_to_keys(grad.value + from, scores, grad.out.rows, count, width);
        add_to_keys(grad.key + from, grad.scores, query.rows, count, width);
        add_to_queries(grad.query.columns, head->key + from, grad.scores, count, size, width);
    }
}

static void write_keys(const Head *head, float *from, const Array *to) {
    for (long j = 0; j < head->keys; j++) {
        fetch(head, to, j + ROWS_AHEAD);
        narrow(to->type, row_of(head, to, j), from + j * head->width, head->size);
    }
    memset(from, 0, 4 * (head->keys + ROWS) * head->width);
}

static void backward_heads(const void *context, long first_head, long end) {
    const Problem *p = context;
    long group = p->query->size[1] / p->key->size[1];
    Head head = new_head(p);
    long room = (head.keys + ROWS) * head.width, offsets = head.queries + head.keys - 1;
    Tile queries = new_tile(&head), result = new_tile(&head);
    Gradients grad = {new_tile(&head), new_tile(&head), scratch_zeros(room), scratch_zeros(room),
                      scratch_zeros(offsets + TILE), scratch_zeros(BLOCK * TILE)};
    float total[TILE], mean[TILE], scales[TILE];
    for (long q = 0; q < TILE; q++) scales[q] = p->scale;
    for (long task = first_head; task < end; task++) {
        read_head(&head, task);
        for (long first = 0; first < head.queries; first += TILE) {
            read_tile(&head, queries, p->query, first, p->scale);
            read_rows(&head, result.rows, p->out, first);
            read_tile(&head, grad.out, p->grad_out, first, 1);
            for (long q = 0; q < TILE; q++) {
                const char *saved = at3(p->totals, head.sample, head.number, first + q);
                total[q] = first + q < head.queries ? *(const float *)saved : INFINITY;
                Floats sums = all(0);
                for (long i = q * head.width; i < (q + 1) * head.width; i += LANES)
                    sums += load(FP32, result.rows, i) * load(FP32, grad.out.rows, i);
                mean[q] = sum_of(sums);
            }
            backward_tile(&head, grad, queries, first, total, mean);
            write_tile(&head, grad.query, p->grad_query, first, scales);
        }
        if (task % group == group - 1)
            write_keys(&head, grad.key, p->grad_key), write_keys(&head, grad.value, p->grad_value);
        for (long i = 0; p->grad_bias && i < offsets; i++)
            *(float *)at3(p->grad_bias, head.sample, head.number, i) = grad.bias[offsets - 1 - i];
        memset(grad.bias, 0, 4 * (offsets + TILE));
    }
}

// `grad_bias` is [batch, heads, offsets], in fp32.
void attend_backward(const Array *query, const Array *key, const Array *value, const Array *context,
                     const Array *by_offset, const Array *padding, const Array *earliest,
                     const Array *seed, int64_t causal, float scale, float dropout,
                     const Array *out, const Array *totals, const Array *grad_out,
                     const Array *grad_query, const Array *grad_key, const Array *grad_value,
                     const Array *grad_bias) {
    Problem p = {query,      key,      value,      context,  by_offset, padding, earliest,
                 seed,       causal,   scale,      dropout,  out,       totals,  grad_out,
                 grad_query, grad_key, grad_value, grad_bias};
    // A task has all the query heads of a KV head, and adds up its gradients over them.
    long grain = round_up(grain_of_heads(&p), query->size[1] / key->size[1]);
    parallel_for(query->size[0] * query->size[1], grain, backward_heads, &p);
}
