/* Long float32 sums in a scatter. A destination is an element, or a row of `width` of them. It takes
 * its first updates in place, and any further ones in float64 on the side. Few ever get so many. */
#pragma once

#include <stdint.h>

enum { GK_PLAIN_UPDATES = 1024 };

typedef struct gk_side_sum {
    float *destination;
    double terms[];
} gk_side_sum;

/* Past GK_PLAIN_UPDATES, an entry of `updates` stops counting, and numbers the side sum instead. */
typedef struct gk_side_sums {
    int32_t *updates;
    char *sums;
    int64_t width, count;
} gk_side_sums;

static inline gk_side_sum *gk_side_sum_at(const gk_side_sums *all, int64_t number) {
    return (gk_side_sum *)(all->sums + number * (sizeof(gk_side_sum) + all->width * sizeof(double)));
}

/* Counts an update. Gives the side sum that takes it, or null. */
static inline double *gk_count_update(gk_side_sums *all, int64_t number, float *destination) {
    int32_t *updates = &all->updates[number];
    if (__builtin_expect(*updates < GK_PLAIN_UPDATES, 1)) {
        ++*updates;
        return 0;
    }
    if (*updates == GK_PLAIN_UPDATES) {
        gk_side_sum *sum = gk_side_sum_at(all, all->count++);
        *updates += all->count;
        sum->destination = destination;
        for (int64_t k = 0; k < all->width; k++) sum->terms[k] = 0;
    }
    return gk_side_sum_at(all, *updates - GK_PLAIN_UPDATES - 1)->terms;
}
