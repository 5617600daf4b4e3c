/* The transpose of a square of GK_LANES vectors. Shuffles are cheapest within a block of four lanes
 * or of whole blocks, so each 4x4 square is transposed where it lies, and then the squares move. */
#pragma once

#include "lanes.h"

/* Positions in the pair (a, b). `half` is 0 for the first output and 1 for the second. */
#define GK_ZIP_LANES(lane, half) (lane % 2 * GK_LANES + lane / 4 * 4 + half * 2 + lane % 4 / 2)
#define GK_ZIP_PAIRS(lane, half) (lane % 4 / 2 * GK_LANES + lane / 4 * 4 + half * 2 + lane % 2)
#define GK_UNZIP_BLOCKS(lane, half) (lane / 4 * 8 + half * 4 + lane % 4)
#define GK_SHUFFLE(a, b, pattern, half) __builtin_shufflevector(a, b, GK_EACH_LANE(pattern, half))

GK_INLINE void transpose_f32(vf32 rows[GK_LANES]) {
    enum { BLOCKS = GK_LANES / 4 };
    GK_UNROLLED for (int block = 0; block < BLOCKS; block++) {
        vf32 *square = rows + 4 * block;
        vf32 upper_left = GK_SHUFFLE(square[0], square[1], GK_ZIP_LANES, 0);
        vf32 upper_right = GK_SHUFFLE(square[0], square[1], GK_ZIP_LANES, 1);
        vf32 lower_left = GK_SHUFFLE(square[2], square[3], GK_ZIP_LANES, 0);
        vf32 lower_right = GK_SHUFFLE(square[2], square[3], GK_ZIP_LANES, 1);
        square[0] = GK_SHUFFLE(upper_left, lower_left, GK_ZIP_PAIRS, 0);
        square[1] = GK_SHUFFLE(upper_left, lower_left, GK_ZIP_PAIRS, 1);
        square[2] = GK_SHUFFLE(upper_right, lower_right, GK_ZIP_PAIRS, 0);
        square[3] = GK_SHUFFLE(upper_right, lower_right, GK_ZIP_PAIRS, 1);
    }
    GK_UNROLLED for (int round = 0; round < BLOCKS / 2; round++) {
        vf32 moved[GK_LANES];
        GK_UNROLLED for (int row = 0; row < GK_LANES / 2; row++) {
            vf32 a = rows[GK_UNZIP_BLOCKS(row, 0)], b = rows[GK_UNZIP_BLOCKS(row, 1)];
            moved[row] = GK_SHUFFLE(a, b, GK_UNZIP_BLOCKS, 0);
            moved[row + GK_LANES / 2] = GK_SHUFFLE(a, b, GK_UNZIP_BLOCKS, 1);
        }
        GK_UNROLLED for (int row = 0; row < GK_LANES; row++) rows[row] = moved[row];
    }
}

/* The same for vectors of any dtype. Lanes of another width are zipped as often as it takes. */
#define GK_ZIP(lane, half) (lane % 2 * GK_LANES + half * GK_LANES / 2 + lane / 2)
#define GK_TRANSPOSE(rows)                                                             \
    do {                                                                               \
        if (sizeof(rows[0]) == sizeof(vf32)) {                                         \
            transpose_f32((vf32 *)rows);                                               \
            break;                                                                     \
        }                                                                              \
        GK_UNROLLED for (int round = 0; round < __builtin_ctz(GK_LANES); round++) {    \
            __typeof__(rows[0]) moved[GK_LANES];                                       \
            GK_UNROLLED for (int row = 0; row < GK_LANES / 2; row++) {                 \
                __typeof__(rows[0]) a = rows[row], b = rows[row + GK_LANES / 2];       \
                moved[2 * row] = GK_SHUFFLE(a, b, GK_ZIP, 0);                          \
                moved[2 * row + 1] = GK_SHUFFLE(a, b, GK_ZIP, 1);                      \
            }                                                                          \
            GK_UNROLLED for (int row = 0; row < GK_LANES; row++) rows[row] = moved[row]; \
        }                                                                              \
    } while (0)
