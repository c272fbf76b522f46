// A decoding step's attention to the keys and values in the cache.
#include "threads.h"

float softmax_row(float *scores, long n);

enum { SLOTS_AHEAD = 12 };

INLINE void attend_once(Type type, const float *query, const char *keys, const char *values,
                        long size, const long *seen, long count, float *scores, float *out) {
    long slot_bytes = bytes_of(type, size);
    for (long n = 0; n < count; n++) {
        const char *key = keys + seen[n] * slot_bytes, *value = values + seen[n] * slot_bytes;
        Floats sums = all(0);
        for (long i = 0; i < size; i += LANES) {
            __builtin_prefetch(key + SLOTS_AHEAD * slot_bytes + bytes_of(type, i), 0, 2);
            __builtin_prefetch(value + bytes_of(type, i), 0, 2);
            sums += load(FP32, query, i) * load_within(type, key, i, size);
        }
        scores[n] = sum_of(sums) / sqrtf(size);
    }
    softmax_row(scores, count);
    for (long i = 0; i < size; i += LANES) {
        Floats sums = all(0);
        for (long n = 0; n < count; n++)
            sums += scores[n] * load_within(type, values + seen[n] * slot_bytes, i, size);
        store(out, i, sums);
    }
}

typedef struct {
    const Array *query, *keys, *values, *masked, *out;
} Step;

static void attend_heads(const void *context, long first, long end) {
    const Step *p = context;
    const Array *query = p->query, *keys = p->keys, *values = p->values;
    const Array *masked = p->masked, *out = p->out;
    long heads = query->size[1], beams = query->size[2], size = query->size[3];
    long slots = keys->size[2], padded = round_up(size, LANES), kv_heads = keys->size[1];
    Type type = keys->type;
    float *wide = scratch_floats(padded), *result = scratch_floats(padded);
    float *scores = scratch_floats(slots);
    long *seen = scratch(sizeof(long) * slots);
    for (long task = first; task < end; task++) {
        long b = task / heads, h = task % heads, kv_head = h / (heads / kv_heads);
        const char *k = at2(keys, b, kv_head), *v = at2(values, b, kv_head);
        for (long beam = 0; beam < beams; beam++) {
            long count = 0;
            for (long slot = 0; slot < slots; slot++)
                if (!masked || !*at3(masked, b, beam, slot)) seen[count++] = slot;
            widen(wide, type, at3(query, b, h, beam), size);
            if (type == FP32) attend_once(FP32, wide, k, v, size, seen, count, scores, result);
            else attend_once(type, wide, k, v, size, seen, count, scores, result);
            narrow(type, at3(out, b, h, beam), result, size);
        }
    }
}

// The first three and `out` are [batch, heads, beams, size]; `keys` and `values` have slots for
// beams. Each beam's key and value go to its `newest` slot. `masked` is [batch, beams, slots].
// Neighbouring query heads may share a KV head, which the first then brings into a core's cache.
void attend_to_cache(const Array *query, const Array *key, const Array *value, const Array *keys,
                     const Array *values, const Array *newest, const Array *masked,
                     const Array *out) {
    long heads = query->size[1], beams = query->size[2], size = query->size[3];
    long slots = keys->size[2], kv_heads = keys->size[1];
    Type type = keys->type;
    for (long n = 0; n < query->size[0] * kv_heads * beams; n++) {
        long b = n / beams / kv_heads, h = n / beams % kv_heads, beam = n % beams;
        long slot = *(int64_t *)at2(newest, b, beam);
        memcpy(at3(keys, b, h, slot), at3(key, b, h, beam), bytes_of(type, size));
        memcpy(at3(values, b, h, slot), at3(value, b, h, beam), bytes_of(type, size));
    }
    Step step = {query, keys, values, masked, out};
    parallel_for(query->size[0] * heads, grain_of(slots * size), attend_heads, &step);
}
