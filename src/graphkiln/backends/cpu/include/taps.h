/* The rows, or the columns, of an image that one bin of a region reads. */
#pragma once

#include <stdint.h>

typedef struct gk_tap {
    int64_t position;
    double weight;
} gk_tap;

typedef struct gk_taps {
    gk_tap *listed;
    int64_t count;
    int has_zero; /* whether a tap outside the image was left out */
} gk_taps;

/* Neighbouring samples share pixels, which a sum need read only once. A weight of zero stays
 * apart, since it makes NaN of an infinite pixel. */
static inline void gk_add_tap(gk_taps *taps, int64_t position, double weight, int is_sum) {
    if (position < 0) {
        taps->has_zero = 1;
        return;
    }
    for (int back = 1; is_sum && weight > 0 && back <= 2 && back <= taps->count; back++) {
        gk_tap *earlier = &taps->listed[taps->count - back];
        if (earlier->position == position && earlier->weight > 0) {
            earlier->weight += weight;
            return;
        }
    }
    taps->listed[taps->count++] = (gk_tap){position, weight};
}
