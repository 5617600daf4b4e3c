/* Winograd's transforms for a window of 3 by 3, with tiles of 2 by 2 or 4 by 4 results. The points
 * are 0, infinity, and on both sides of 0 either 1 or the two below; winograd_base.py holds the
 * matching transform of the weights. */
#pragma once

#include "kernel.h"
#include "outliers.h"

#define GK_NEAR_POINT 0.625f
#define GK_FAR_POINT 1.5f

GK_INLINE void gk_winograd_spread(int tile, const vf32 *d, vf32 *to, int step) {
    if (tile == 2) {
        to[0] = d[0] - d[2];
        to[step] = d[1] + d[2];
        to[2 * step] = d[2] - d[1];
        to[3 * step] = d[1] - d[3];
        return;
    }
    const vf32 a = splat_f32(GK_NEAR_POINT), b = splat_f32(GK_FAR_POINT), aa = a * a, bb = b * b;
    vf32 near_even = fma_f32(-bb, d[2], d[4]), near_odd = fma_f32(-bb, d[1], d[3]);
    vf32 far_even = fma_f32(-aa, d[2], d[4]), far_odd = fma_f32(-aa, d[1], d[3]);
    to[0] = fma_f32(-aa, fma_f32(-bb, d[0], d[2]), near_even);
    to[step] = fma_f32(a, near_odd, near_even);
    to[2 * step] = fma_f32(-a, near_odd, near_even);
    to[3 * step] = fma_f32(b, far_odd, far_even);
    to[4 * step] = fma_f32(-b, far_odd, far_even);
    to[5 * step] = fma_f32(-aa, near_odd, fma_f32(-bb, d[3], d[5]));
}

GK_INLINE void gk_winograd_gather(int tile, const vf32 *m, vf32 *to, int step) {
    vf32 sum = m[1] + m[2], difference = m[1] - m[2];
    if (tile == 2) {
        to[0] = m[0] + sum;
        to[step] = difference - m[3];
        return;
    }
    vf32 far_sum = m[3] + m[4], far_difference = m[3] - m[4];
    const vf32 a = splat_f32(GK_NEAR_POINT), b = splat_f32(GK_FAR_POINT);
    to[0] = m[0] + sum + far_sum;
    to[step] = fma_f32(b, far_difference, a * difference);
    to[2 * step] = fma_f32(b * b, far_sum, a * a * sum);
    to[3 * step] = fma_f32(b * b * b, far_difference, fma_f32(a * a * a, difference, m[5]));
}

/* One vector of channels of one tile, from a pointer to each of its pixels. */
GK_INLINE void gk_winograd_input(int tile, const float *const *pixels, int64_t channel, int masked,
                                 vbool mask, float *to, int64_t stride, const float *gains,
                                 gk_tile_energy *energy) {
    const int n = tile + 2;
    vf32 half[36], line[6], whole[6], squares[2] = {0}, gain = load_f32(gains + channel);
    GK_UNROLLED for (int y = 0; y < 6; y++) if (y < n) {
        GK_UNROLLED for (int x = 0; x < 6; x++) if (x < n) {
            const float *from = pixels[y * n + x] + channel;
            line[x] = masked ? load_masked_f32(from, mask) : load_f32(from);
            gk_count_pixel(tile, y, x, line[x], gain, squares, energy);
        }
        gk_winograd_spread(tile, line, half + y, n);
        /* Otherwise the compiler puts off the squares, and spills every pixel until then. */
        GK_SETTLE(squares[0]);
        GK_SETTLE(squares[1]);
    }
    energy->others = fma_f32(squares[0] + squares[1], gain, energy->others);
    GK_UNROLLED for (int x = 0; x < 6; x++) if (x < n) {
        gk_winograd_spread(tile, half + x * n, whole, 1);
        GK_UNROLLED for (int y = 0; y < 6; y++) if (y < n)
            store_f32(to + (y * n + x) * stride + channel, whole[y]);
    }
}

/* One vector of filters of one tile. `results` gets its pixels row by row. */
GK_INLINE void gk_winograd_output(int tile, const float *from, int64_t stride, vf32 *results) {
    const int n = tile + 2;
    vf32 half[24], line[6];
    GK_UNROLLED for (int y = 0; y < 6; y++) if (y < n) {
        GK_UNROLLED for (int x = 0; x < 6; x++) if (x < n)
            line[x] = load_f32(from + (y * n + x) * stride);
        gk_winograd_gather(tile, line, half + y, n);
    }
    GK_UNROLLED for (int x = 0; x < 4; x++) if (x < tile)
        gk_winograd_gather(tile, half + x * n, results + x, tile);
}
