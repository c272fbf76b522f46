// Matmuls of large fp32 matrices. A block of the right one stays in a core's second cache, while
// strips of the left one pass through its first.
#include "threads.h"

enum {
    ROWS = 6,  // of a strip
    VECTORS = LANES / 4,
    PANEL = VECTORS * LANES,  // columns of the right matrix that meet a strip in registers
    DEPTH = LANES == 16 ? 384 : 256,
    COLUMNS = LANES == 16 ? 384 : 192,
    // Beside a transposed left matrix, which is copied anew for each block.
    MORE_COLUMNS = LANES == 16 ? 384 : 576,
    BAND = 16 * ROWS,  // rows of a transposed left matrix that are copied at a time
    MOST_ROWS = 2048,
    SLOT = 8,  // numbers that a strip's column takes in that copy
};

typedef struct {
    const float *data;
    long row, step;  // strides, to the next row and along the sum
} Strip;

// c = start + strip @ panel. Each row of `start` lies `start_row` after the last.
INLINE void patch(float *c, long c_row, const float *start, long start_row, Strip a, const float *b,
                  long depth, const char *ahead) {
    Floats sums[ROWS][VECTORS] = {0};
    UNROLLED for (int r = 0; r < ROWS; r++) {
        UNROLLED for (int v = 0; v < VECTORS; v++) __builtin_prefetch(c + r * c_row + v * LANES, 1);
    }
    _Pragma("GCC unroll 2") for (long k = 0; k < depth; k++, a.data += a.step, b += PANEL) {
        __builtin_prefetch(ahead + 4 * k, 0, 2);
        UNROLLED for (int r = 0; r < ROWS; r++) {
            UNROLLED for (int v = 0; v < VECTORS; v++)
                sums[r][v] += a.data[r * a.row] * load(FP32, b, v * LANES);
        }
    }
    UNROLLED for (int r = 0; r < ROWS; r++) {
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            Floats before = load(FP32, start + r * start_row, v * LANES);
            store(c + r * c_row, v * LANES, sums[r][v] + before);
        }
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

// [rows, depth] as strips of [depth, SLOT].
static void copy_band(float *to, Strip a, long rows, long depth) {
    for (long k = 0; k < depth; k++, a.data += a.step) {
        for (long r = 0; r < rows + 15; r += 16) __builtin_prefetch(a.data + 12 * a.step + r, 0, 2);
        for (long r = 0; r < rows; r += ROWS) {
            float *slot = to + (r / ROWS * depth + k) * SLOT;
            if (a.row == 1 && r + SLOT <= rows) memcpy(slot, a.data + r, 4 * SLOT);
            else
                for (long i = 0; i < ROWS; i++)
                    slot[i] = r + i < rows ? a.data[(r + i) * a.row] : 0;
        }
    }
}

typedef struct {
    float *data;
    long row;
    const float *start;  // what the matmul is added to
    long start_row;
} Target;

static void strip_by_block(Target c, Strip a, const float *block, long rows, long columns,
                           long depth) {
    for (long n = 0; n < columns; n += PANEL, block += PANEL * depth) {
        const char *ahead = (const char *)(a.data + (ROWS + n / PANEL % ROWS) * a.row);
        float edge[ROWS * PANEL], *to = c.data + n;
        const float *start = c.start + n;
        long to_row = c.row, start_row = c.start_row, bytes = 4 * least(PANEL, columns - n);
        bool is_edge = rows < ROWS || n + PANEL > columns;
        if (is_edge) {
            memset(edge, 0, sizeof edge);
            for (long r = 0; r < rows; r++) memcpy(edge + r * PANEL, start + r * start_row, bytes);
            start = to = edge, start_row = to_row = PANEL;
        }
        if (a.step == 1)
            patch(to, to_row, start, start_row, (Strip){a.data, a.row, 1}, block, depth, ahead);
        else patch(to, to_row, start, start_row, (Strip){a.data, 1, SLOT}, block, depth, ahead);
        for (long r = 0; is_edge && r < rows; r++)
            memcpy(c.data + r * c.row + n, edge + r * PANEL, bytes);
    }
}

typedef struct {
    const Array *left, *right, *start, *out;
    long height, width, reach;  // of a task's part of `out`, and of a block along the sum
} Gemm;

static void multiply_tile(const void *context, long task, long end) {
    static const float nothing[MORE_COLUMNS];
    const Gemm *p = context;
    const Array *left = p->left, *right = p->right, *start = p->start, *out = p->out;
    long m = out->size[0], n = out->size[1], k = left->size[1];
    long height = p->height, width = p->width, reach = p->reach, across = divide_up(n, width);
    float *block = scratch_floats(DEPTH * width);
    float *band = scratch_floats(DEPTH * BAND / ROWS * SLOT);
    long top = task / across * height, bottom = least(top + height, m);
    long first = task % across * width, columns = least(width, n - first);
    for (long from = 0; from < k; from += reach) {
        long depth = least(reach, k - from);
        copy_block(block, (float *)at2(right, from, first), right->stride[0] / 4,
                   right->stride[1] / 4, depth, columns);
        for (long i = top; i < bottom; i += ROWS) {
            Strip a = {(float *)at2(left, i, from), left->stride[0] / 4,
                       left->stride[1] / 4};
            long place = a.step == 1 ? 0 : (i - top) % BAND, rows = least(ROWS, bottom - i);
            if (a.step != 1 || rows < ROWS) {
                if (!place) copy_band(band, a, least(BAND, bottom - i), depth);
                a = (Strip){band + place / ROWS * depth * SLOT, 1, SLOT};
            }
            const Array *before = from ? out : start;
            Target c = {(float *)at2(out, i, first), out->stride[0] / 4, nothing, 0};
            if (before) {
                c.start = (float *)at2(before, i, first);
                c.start_row = before->stride[0] / 4;
            }
            strip_by_block(c, a, block, rows, columns, depth);
        }
    }
}

// out = start + left @ right. Each has a dense axis, which for `start` and `out` is the last.
void multiply_matrices(const Array *left, const Array *right, const Array *start,
                       const Array *out) {
    long m = out->size[0], n = out->size[1], k = left->size[1], threads = thread_count();
    long widest = left->stride[1] == 4 ? COLUMNS : MORE_COLUMNS;
    long width = round_up(divide_up(n, divide_up(n, widest)), PANEL), across = divide_up(n, width);
    long down = divide_up(m, MOST_ROWS);
    while (across * down % threads && across * down < 8 * threads && m / down > BAND) down++;
    long height = round_up(divide_up(m, down), ROWS), reach = divide_up(k, divide_up(k, DEPTH));
    down = divide_up(m, height);
    Gemm gemm = {left, right, start, out, height, width, reach};
    parallel_for(across * down, 1, multiply_tile, &gemm);
}
