/* Moves a block of GK_LANES lines between two forms: line after line, and a vector for each column,
 * whose lanes are the lines. */
#pragma once

#include "kernel.h"

/* A square of GK_LANES by GK_LANES elements. Each pitch is the distance between its rows. */
GK_INLINE void gk_transpose_square(const float *from, int64_t from_pitch, float *to,
                                   int64_t to_pitch) {
    vf32 square[GK_LANES];
    GK_UNROLLED for (int k = 0; k < GK_LANES; k++) square[k] = load_f32(from + k * from_pitch);
    transpose_f32(square);
    GK_UNROLLED for (int k = 0; k < GK_LANES; k++) store_f32(to + k * to_pitch, square[k]);
}

/* Lines that a block lacks become zeros, since stale bits could be denormals, which are slow. */
GK_INLINE void gk_lines_to_columns(float *lines, int64_t pitch, int64_t count, int64_t length,
                                   float *columns) {
    GK_ROLLED for (int64_t first = 0; first < length; first += GK_LANES) {
        GK_ROLLED for (int64_t line = count; line < GK_LANES; line++)
            store_f32(lines + line * pitch + first, splat_f32(0));
        gk_transpose_square(lines + first, pitch, columns + first * GK_LANES, GK_LANES);
    }
}
