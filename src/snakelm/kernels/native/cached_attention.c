// Attention to a paged KV cache, whose layers are [2, KV heads, slots, size].
#include "threads.h"

float softmax_row(float *scores, long n);

enum { SLOTS_AHEAD = 8, FEWEST_TASKS = 8 };

// `key` and `value` are [1, KV heads, tokens, size].
void store_in_cache(const Array *cached, const Array *key, const Array *value, const Array *slots) {
    long bytes = bytes_of(cached->type, cached->size[3]);
    for (long token = 0; token < slots->size[0]; token++) {
        long slot = *(int64_t *)at(slots, token);
        for (long h = 0; h < cached->size[1]; h++) {
            memcpy(at3(cached, 0, h, slot), at3(key, 0, h, token), bytes);
            memcpy(at3(cached, 1, h, slot), at3(value, 0, h, token), bytes);
        }
    }
}

// The slots of one KV head that one query sees.
typedef struct {
    const char *keys, *values;
    const int64_t *slots;
    long count, size, slot_bytes;
} Seen;

INLINE void score(Type type, Seen seen, const float *query, float *scores, bool is_cold) {
    for (long n = 0; n < seen.count; n++) {
        const char *key = seen.keys + seen.slots[n] * seen.slot_bytes;
        long ahead = seen.slots[least(n + SLOTS_AHEAD, seen.count - 1)];
        for (long i = 0; is_cold && i < seen.slot_bytes; i += 64) {
            __builtin_prefetch(seen.keys + ahead * seen.slot_bytes + i, 0, 2);
            __builtin_prefetch(seen.values + seen.slots[n] * seen.slot_bytes + i, 0, 2);
        }
        Floats sums[4] = {0};
        long i = 0;
        for (; i + 4 * LANES <= seen.size; i += 4 * LANES) {
            UNROLLED for (int v = 0; v < 4; v++)
                sums[v] += load(FP32, query, i + v * LANES) * load(type, key, i + v * LANES);
        }
        for (; i < seen.size; i += LANES)
            sums[0] += load(FP32, query, i) * load_within(type, key, i, seen.size);
        scores[n] = sum_of((sums[0] + sums[1]) + (sums[2] + sums[3]));
    }
}

// So many vectors of the output, from its number `first`. Only a single one may be partial.
INLINE void weigh(Type type, Seen seen, const float *weights, float *out, long first, int vectors) {
    Floats sums[8] = {0};
    for (long n = 0; n < seen.count; n++) {
        const char *value = seen.values + seen.slots[n] * seen.slot_bytes;
        UNROLLED for (int v = 0; v < vectors; v++) {
            sums[v] += weights[n] * (vectors > 1 ? load(type, value, first + v * LANES)
                                                 : load_within(type, value, first, seen.size));
        }
    }
    UNROLLED for (int v = 0; v < vectors; v++) store(out, first + v * LANES, sums[v]);
}

typedef struct {
    const Array *query, *cached, *slots, *first, *last, *by_distance, *out;
    long window;
    float scale;
} Step;

// An item is a query head of a token. Those that read the same keys are neighbours.
INLINE void attend_as(Type type, const Step *p, long first_item, long end) {
    long tokens = p->query->size[2], size = p->query->size[3], padded = round_up(size, LANES);
    long group = p->query->size[1] / p->cached->size[1];
    float *query = scratch_floats(padded), *result = scratch_floats(padded);
    float *scores = scratch_floats(p->slots->size[1]);
    for (long item = first_item; item < end; item++) {
        long kv_head = item / group / tokens, token = item / group % tokens;
        long head = kv_head * group + item % group;
        long last = *(int64_t *)at(p->last, token);
        long count = least(last + 1 - *(int64_t *)at(p->first, token), p->window);
        Seen seen = {at2(p->cached, 0, kv_head), at2(p->cached, 1, kv_head),
                     (int64_t *)at2(p->slots, token, last + 1 - count), count, size,
                     p->cached->stride[2]};
        widen(query, type, at3(p->query, 0, head, token), size);
        for (long i = 0; i < size; i += LANES) store(query, i, load(FP32, query, i) * p->scale);
        score(type, seen, query, scores, item == first_item || item % group == 0);
        for (long n = 0; p->by_distance && n < count; n++)
            scores[n] += get(p->by_distance->type, at(p->by_distance, head), count - 1 - n);
        softmax_row(scores, count);
        long i = 0;
        for (; i + 8 * LANES <= size; i += 8 * LANES) weigh(type, seen, scores, result, i, 8);
        for (; i + 4 * LANES <= size; i += 4 * LANES) weigh(type, seen, scores, result, i, 4);
        for (; i < size; i += LANES) weigh(type, seen, scores, result, i, 1);
        narrow(type, at3(p->out, 0, head, token), result, size);
    }
}

static void attend_heads(const void *context, long first, long end) {
    const Step *p = context;
    if (p->cached->type == FP32) attend_as(FP32, p, first, end);
    else if (p->cached->type == FP16) attend_as(FP16, p, first, end);
    else attend_as(BF16, p, first, end);
}

// `query` and `out` are [1, heads, tokens, size]. A token sees its row of `slots` from `first` to
// `last`, but the last `window` of those at most.
void attend_to_cache(const Array *query, const Array *cached, const Array *slots,
                     const Array *first, const Array *last, int64_t window,
                     const Array *by_distance, float scale, const Array *out) {
    Step step = {query, cached, slots, first, last, by_distance, out, window, scale};
    long items = query->size[1] * query->size[2], group = query->size[1] / cached->size[1];
    long grain = grain_of(2 * slots->size[1] * query->size[3]);
    // Then only one core reads each KV head.
    if (items / group >= FEWEST_TASKS) grain = round_up(grain, group);
    parallel_for(items, grain, attend_heads, &step);
}
