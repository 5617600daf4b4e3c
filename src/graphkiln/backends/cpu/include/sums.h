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
