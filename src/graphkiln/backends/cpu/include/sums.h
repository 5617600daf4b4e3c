/* Long float32 sums. Each addition rounds to the last place of the total so far, so a million terms
 * in a row can be off by a percent. They are added in short blocks, and the blocks in float64. */
#pragma once

#include "lanes.h"

typedef struct gk_blocked_sum {
    int terms; /* in the current block */
    vf64 earlier;
} gk_blocked_sum;

/* Counts a term, and says whether it was the last of a block. */
GK_INLINE int gk_ends_block(gk_blocked_sum *sum, int length) {
    if (__builtin_expect(++sum->terms < length, 1)) return 0;
    sum->terms = 0;
    return 1;
}

/* Gives the first value of the next block. */
GK_INLINE vf32 gk_add_block(gk_blocked_sum *sum, vf32 block) {
    sum->earlier += GK_CONVERT(block, vf64);
    return (vf32){0};
}

GK_INLINE vf32 gk_sum_total(const gk_blocked_sum *sum, vf32 last_block) {
    return GK_CONVERT(sum->earlier, vf32) + last_block;
}

/* The same for an array of sums that all have as many terms. The first call sets `earlier`. */
GK_INLINE void gk_add_blocks(vf64 *earlier, vf32 *blocks, int64_t count, int is_first) {
    GK_ROLLED for (int64_t k = 0; k < count; k++) {
        earlier[k] = (is_first ? (vf64){0} : earlier[k]) + GK_CONVERT(blocks[k], vf64);
        blocks[k] = (vf32){0};
    }
}

GK_INLINE void gk_sum_totals(const vf64 *earlier, vf32 *last_blocks, int64_t count) {
    GK_ROLLED for (int64_t k = 0; k < count; k++) last_blocks[k] += GK_CONVERT(earlier[k], vf32);
}
