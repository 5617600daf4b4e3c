/* The ends of GK_LANES dot products at once. Adding up each vector by itself would take a shuffle
 * and an addition for every halving, where here a pair of vectors shares them. */
#pragma once

#include "lanes.h"

/* Positions in the pair (a, b). Shuffles are cheapest within a block of four lanes, or of whole
 * blocks, so the lanes of each block are added first, and then the blocks. */
#define GK_ALTERNATE_LANES(lane, odd) (lane % 4 / 2 * GK_LANES + lane / 4 * 4 + lane % 2 * 2 + odd)
#define GK_ALTERNATE_BLOCKS(lane, odd) (lane / 4 * 8 + odd * 4 + lane % 4)

#define GK_ADD_PAIRS(rows, count, pattern)                                                    \
    GK_UNROLLED for (int gk_k = 0; gk_k < (count); gk_k++) {                                  \
        __typeof__(rows[0]) gk_a = rows[2 * gk_k], gk_b = rows[2 * gk_k + 1];                 \
        rows[gk_k] = __builtin_shufflevector(gk_a, gk_b, GK_EACH_LANE(pattern, 0)) +          \
                     __builtin_shufflevector(gk_a, gk_b, GK_EACH_LANE(pattern, 1));           \
    }

/* The vector whose lane k is the sum of the lanes of rows[k]. It overwrites the rows. */
#define GK_SUM_EACH(rows)                                          \
    ({                                                             \
        GK_ADD_PAIRS(rows, GK_LANES / 2, GK_ALTERNATE_LANES)       \
        GK_ADD_PAIRS(rows, GK_LANES / 4, GK_ALTERNATE_LANES)       \
        GK_ADD_PAIRS(rows, GK_LANES / 8, GK_ALTERNATE_BLOCKS)      \
        GK_ADD_PAIRS(rows, GK_LANES / 16, GK_ALTERNATE_BLOCKS)     \
        rows[0];                                                   \
    })
