// Weights for inference, as gemv.py packs them.
//
// A panel has PANEL outputs, column after column. A core reads memory fastest from several places
// at once, so a panel's lines of the cache are dealt out in turn: [STREAMS, panels, lines].
#pragma once

#include "threads.h"

enum {
    PANEL = 16,
    VECTORS = PANEL / LANES,
    STREAMS = 8,
    LINE = 64,  // bytes
    UNIT = 8,  // columns. Each group of them is filled up with zeros to whole units
    SPAN = 256,  // the most columns that are summed in one go. Integers could overflow beyond
    BLOCK = 192,  // rows that stay in the cache while the weight passes
};

// Where a panel's byte lies.
INLINE char *in_panel(const Array *weight, long panel, unsigned long byte) {
    return at2(weight, byte / LINE % STREAMS, panel) + byte / LINE / STREAMS * LINE + byte % LINE;
}

// out = x @ weight.T + bias. With `scales`, [panels, groups, PANEL], it has integers of `bits`.
void multiply(const Array *x, const Array *weight, const Array *scales, long bits,
              const Array *bias, const Array *out);

// The scales of a weight of floats have no data.
typedef struct {
    Array values, scales;
} Panels;

// Consecutive rows that meet one weight.
typedef struct {
    const Panels *weight;
    long rows;
} Group;

// The same for BLOCK rows at most, in groups whose weights have one shape. The threads share all
// of them at once. With `picked`, those are the rows of `x` that are taken, in their order.
void multiply_groups(const Array *x, const long *picked, const Group *groups, long count, long bits,
                     const Array *out);
