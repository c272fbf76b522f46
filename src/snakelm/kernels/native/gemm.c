// Matmuls of large fp32 matrices.
//
// The threads copy a slab of the right matrix into panels, which they share in the last cache. Then
// each task multiplies a band of the left one by it. A block of the slab stays in a core's second
// cache, while the band's strips pass through its first.
#include "threads.h"

enum {
    ROWS = 6,  // of a strip
    VECTORS = LANES / 4,
    PANEL = VECTORS * LANES,  // columns of the right matrix that meet a strip in registers
    BAND = 8 * ROWS,
    DEPTH = 384,  // of a block, at most. Nothing else decides the order of the sums
    COLUMNS = 12 * LANES,  // of a block
    SLAB = 1 << 20,        // numbers
    SLAB_COLUMNS = 1024,   // at least, since the left matrix is read again for each slab across
    PART_COLUMNS = 192,    // of the smallest part of a slab that is worth a task
    FEW_ROWS = 256,        // would not repay sharing a slab, so each task copies its own
    TASKS = 16,            // for each thread, since the last one keeps the others waiting
    LINE = 16,             // numbers in a line of the cache
    AHEAD = 4 * LINE,      // patches that ask for the next band
};

typedef struct {
    const float *data;
    long row, step;  // strides, to the next row and along the sum
} Band;

typedef struct {
    float *data;
    long row;
    const float *start;  // what the matmul is added to
    long start_row;
} Target;

// What the next band needs from memory. Each patch asks for a line for every LINE terms of its sum.
typedef struct {
    const float *firsts[AHEAD];
    long step, next;
} Ahead;

// In an unrolled loop, the compiler would move the sums between registers.
INLINE void add_product(Floats *sum, Floats a, Floats b) {
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(*sum) : "v"(a), "v"(b));
}

// A vector's lanes alternate between two rows, so `sums[r]` has both rows' even columns and
// `sums[r + 1]` their odd ones. That takes fewer loads than a row to a vector would.
INLINE void add_term(Floats sums[ROWS][VECTORS], const float *a, const float *b) {
    Floats pairs[ROWS / 2];
    UNROLLED for (int r = 0; r < ROWS; r += 2) {
        double pair;
        memcpy(&pair, a + r, sizeof pair);
        pairs[r / 2] = (Floats)INTRINSIC(set1_pd)(pair);
    }
    UNROLLED for (int v = 0; v < VECTORS; v++) {
        // As intrinsics, these two would become one load and two shuffles.
        const Floats *columns = (const Floats *)b + v;
        Floats twice;
        __asm__("vmovsldup %1, %0" : "=v"(twice) : "m"(*columns));
        UNROLLED for (int r = 0; r < ROWS; r += 2) add_product(&sums[r][v], pairs[r / 2], twice);
        __asm__("vmovshdup %1, %0" : "=v"(twice) : "m"(*columns));
        UNROLLED for (int r = 0; r < ROWS; r += 2)
            add_product(&sums[r + 1][v], pairs[r / 2], twice);
    }
}

// The even lanes of `a`, and the odd ones of `b`.
INLINE Floats in_turn(Floats a, Floats b) {
#if LANES == 16
    return _mm512_mask_blend_ps(0xaaaa, a, b);
#else
    return _mm256_blend_ps(a, b, 0xaa);
#endif
}

// c = start + strip @ panel.
INLINE void patch(Target c, const float *a, const float *b, long depth, Ahead *ahead) {
    Floats sums[ROWS][VECTORS] = {0};
    for (float *row = c.data; row < c.data + ROWS * c.row; row += c.row) {
        UNROLLED for (int n = 0; n < PANEL; n += LINE) __builtin_prefetch(row + n, 1);
    }
    const float *wanted = ahead->firsts[least(ahead->next++, AHEAD - 1)], *end = a + depth * ROWS;
    for (; a + LINE * ROWS <= end; a += LINE * ROWS, b += LINE * PANEL, wanted += ahead->step) {
        __builtin_prefetch(wanted, 0, 2);
        _Pragma("GCC unroll 16") for (int k = 0; k < LINE; k++)
            add_term(sums, a + k * ROWS, b + k * PANEL);
    }
    for (; a < end; a += ROWS, b += PANEL) add_term(sums, a, b);
    UNROLLED for (int r = 0; r < ROWS; r++, c.data += c.row, c.start += c.start_row) {
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            Floats even = sums[r & ~1][v], odd = sums[r | 1][v];
            Floats row = r % 2 ? in_turn(INTRINSIC(movehdup_ps)(even), odd)
                               : in_turn(even, INTRINSIC(moveldup_ps)(odd));
            store(c.data, v * LANES, row + load(FP32, c.start, v * LANES));
        }
    }
}

static __attribute__((noinline)) void patches(const Target *to, const float *a, const float *b,
                                              long panels, long depth, Ahead *ahead) {
    for (Target c = *to; panels; panels--, c.data += PANEL, c.start += PANEL, b += PANEL * depth)
        patch(c, a, b, depth, ahead);
}

static void strip_by_block(Target c, const float *a, const float *block, long rows, long columns,
                           long depth, Ahead *ahead) {
    long whole = rows == ROWS ? columns / PANEL : 0;
    patches(&c, a, block, whole, depth, ahead);
    for (long n = whole * PANEL; n < columns; n += PANEL) {
        float edge[ROWS][PANEL] = {0};
        long bytes = 4 * least(PANEL, columns - n);
        for (long r = 0; r < rows; r++) memcpy(edge[r], c.start + r * c.start_row + n, bytes);
        patches(&(Target){*edge, PANEL, *edge, PANEL}, a, block + n * depth, 1, depth, ahead);
        for (long r = 0; r < rows; r++) memcpy(c.data + r * c.row + n, edge[r], bytes);
    }
}

// [depth, columns] as panels of [depth, PANEL]. The last is filled up with zeros.
static void copy_block(float *to, const float *b, long step, long column, long depth,
                       long columns) {
    if (columns % PANEL) memset(to + columns / PANEL * PANEL * depth, 0, 4 * PANEL * depth);
    for (long k = 0; column == 1 && k < depth; k++) {
        for (long n = 0; n < columns; n += LANES) {
            __builtin_prefetch(b + (k + 8) * step + n, 0, 2);
            Floats x = load_within(FP32, b + k * step, n, columns);
            store(to + n / PANEL * PANEL * depth + k * PANEL, n % PANEL, x);
        }
    }
    for (long n = 0; column != 1 && n < columns; n += 4) {
        float *panel = to + n / PANEL * PANEL * depth + n % PANEL;
        const float *from = b + n * column;
        long k = 0;
        for (; n + 4 <= columns && k + 4 <= depth; k += 4) {
            __builtin_prefetch(from + (8 + k / 4 % 4) * column + k, 0, 2);
            transpose_four(panel + k * PANEL, PANEL, from + k, column);
        }
        for (; k < depth; k++)
            for (long i = 0; i < least(4, columns - n); i++)
                panel[k * PANEL + i] = from[i * column + k];
    }
}

// Four terms of a strip whose rows are dense.
INLINE void transpose_strip(float *to, const float *from, long row) {
    __m128 pairs[2][ROWS / 2];
    UNROLLED for (int r = 0; r < ROWS; r += 2) {
        __m128 upper = _mm_loadu_ps(from + r * row), lower = _mm_loadu_ps(from + (r + 1) * row);
        pairs[0][r / 2] = _mm_unpacklo_ps(upper, lower);
        pairs[1][r / 2] = _mm_unpackhi_ps(upper, lower);
    }
    UNROLLED for (int half = 0; half < 2; half++, to += 2 * ROWS) {
        const __m128 *x = pairs[half];
        _mm_storeu_ps(to, _mm_movelh_ps(x[0], x[1]));
        _mm_storeu_ps(to + 4, _mm_blend_ps(x[2], x[0], 12));
        _mm_storeu_ps(to + 8, _mm_movehl_ps(x[2], x[1]));
    }
}

// [rows, depth] as strips of [depth, ROWS]. The last is filled up with zeros.
static void copy_band(float *to, Band a, long rows, long depth) {
    long whole = rows / ROWS * ROWS, done = a.row == 1 ? depth : depth / 4 * 4;
    for (long k = 0; a.row == 1 && k < depth; k++) {
        for (long r = 0; r < whole; r += ROWS)
            memcpy(to + r * depth + k * ROWS, a.data + k * a.step + r, 4 * ROWS);
    }
    for (long r = 0; a.row != 1 && r < whole; r += ROWS) {
        for (long k = 0; k < done; k += 4)
            transpose_strip(to + r * depth + k * ROWS, a.data + r * a.row + k, a.row);
    }
    for (long r = 0; r < round_up(rows, ROWS); r++) {
        float *row = to + r / ROWS * ROWS * depth + r % ROWS;
        for (long k = r < whole ? done : 0; k < depth; k++)
            row[k * ROWS] = r < rows ? a.data[r * a.row + k * a.step] : 0;
    }
}

// The part of a matmul that has some `terms` of the sum, and some `columns` of the result.
typedef struct {
    const Array *left, *right, *start, *out;
    long depth;  // of each block but the sum's last
    long first_term, terms, first_column, columns;
    long height, width;  // of a task
    float *panels;
} Slab;

INLINE float *block_at(const Slab *s, long term, long column, long depth) {
    return s->panels + term * round_up(s->columns, PANEL) + column * depth;
}

static void copy_blocks(const void *context, long task, long end) {
    const Slab *s = context;
    long across = divide_up(s->columns, PART_COLUMNS);
    long term = task / across * s->depth, depth = least(s->depth, s->terms - term);
    long column = task % across * PART_COLUMNS;
    const char *from = at2(s->right, s->first_term + term, s->first_column + column);
    copy_block(block_at(s, term, column, depth), (const float *)from, s->right->stride[0] / 4,
               s->right->stride[1] / 4, depth, least(PART_COLUMNS, s->columns - column));
}

INLINE Band band_at(const Slab *s, long row, long term) {
    const char *first = at2(s->left, row, s->first_term + term);
    return (Band){(const float *)first, s->left->stride[0] / 4, s->left->stride[1] / 4};
}

static Ahead ahead_of(Band band, long rows) {
    Ahead ahead = {.step = LINE * band.step};
    for (long n = 0; n < AHEAD; n++) {
        long row = band.step == 1 ? least(n, rows - 1) : least(n / LINE * LINE, rows - 1);
        ahead.firsts[n] = band.data + row * band.row + (band.step == 1 ? 0 : n % LINE * band.step);
    }
    return ahead;
}

static Target target_at(const Slab *s, long row, long term, long column) {
    static const float nothing[COLUMNS];
    const Array *before = s->first_term + term ? s->out : s->start;
    column += s->first_column;
    Target c = {(float *)at2(s->out, row, column), s->out->stride[0] / 4, nothing, 0};
    if (before) c.start = (float *)at2(before, row, column), c.start_row = before->stride[0] / 4;
    return c;
}

static void multiply_band(const void *context, long task, long end) {
    const Slab *s = context;
    long across = divide_up(s->columns, s->width);
    long top = task / across * s->height, rows = least(s->height, s->out->size[0] - top);
    long first = task % across * s->width, last = least(first + s->width, s->columns);
    float *copy = scratch_floats(BAND * DEPTH);
    for (long term = 0; term < s->terms; term += s->depth) {
        long depth = least(s->depth, s->terms - term), next = term + depth;
        copy_band(copy, band_at(s, top, term), rows, depth);
        long next_top = next < s->terms ? top : (task + 1) / across * s->height;
        Ahead ahead = ahead_of(band_at(s, next_top, next < s->terms ? next : 0), s->height);
        for (long column = first; column < last; column += COLUMNS) {
            for (long r = 0; r < rows; r += ROWS)
                strip_by_block(target_at(s, top + r, term, column), copy + r * depth,
                               block_at(s, term, column, depth), least(ROWS, rows - r),
                               least(COLUMNS, last - column), depth, &ahead);
        }
    }
}

// The length of the fewest equal parts, of about `most` at most, in whole `unit`s.
INLINE long part_of(long length, long most, long unit) {
    return round_up(divide_up(length, divide_up(length, most)), unit);
}

// From the slab's first column up to `end`, in slabs of its size.
static void multiply_slabs(Slab s, long end) {
    long terms = s.terms, columns = s.columns, k = s.left->size[1];
    long bands = divide_up(s.out->size[0], s.height);
    s.panels = scratch_floats(terms * columns);
    for (; s.first_column < end; s.first_column += columns) {
        s.columns = least(columns, end - s.first_column);
        for (s.first_term = 0; s.first_term < k; s.first_term += terms) {
            s.terms = least(terms, k - s.first_term);
            long blocks = divide_up(s.terms, s.depth) * divide_up(s.columns, PART_COLUMNS);
            parallel_for(blocks, 1, copy_blocks, &s);
            parallel_for(bands * divide_up(s.columns, s.width), 1, multiply_band, &s);
        }
    }
}

static void multiply_own_slabs(const void *context, long first, long end) {
    Slab s = *(const Slab *)context;
    s.first_column = first;
    multiply_slabs(s, end);
}

// out = start + left @ right. Each has a dense axis, which for `start` and `out` is the last.
void multiply_matrices(const Array *left, const Array *right, const Array *start,
                       const Array *out) {
    long m = out->size[0], n = out->size[1], k = left->size[1], threads = thread_count();
    Slab s = {left, right, start, out, part_of(k, DEPTH, LINE), .height = BAND};
    if (m <= FEW_ROWS) {
        s.terms = s.depth;
        s.width = s.columns = part_of(n, least(PART_COLUMNS, divide_up(n, threads)), PANEL);
        parallel_for(n, s.columns, multiply_own_slabs, &s);
        return;
    }
    s.columns = part_of(n, SLAB / k > SLAB_COLUMNS ? SLAB / k : SLAB_COLUMNS, PANEL);
    s.terms = part_of(k, SLAB / s.columns, s.depth);
    if (m < TASKS * threads * BAND) s.height = BAND / 2;
    long across = divide_up(TASKS * threads, divide_up(m, s.height));
    across = least(across, divide_up(s.columns, PART_COLUMNS));
    s.width = round_up(divide_up(s.columns, across), PANEL);
    multiply_slabs(s, n);
}
