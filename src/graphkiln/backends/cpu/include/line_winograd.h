/* Winograd's F(4,3) along one axis, with the test for outliers that outliers.h explains. */
#pragma once

#include "winograd.h"

/* What a tile of four results reads: `count` lines, each with `span` pointers to pixels. A result's
 * window has `taps` of every line. */
typedef struct gk_lines {
    const float *const *pixels;
    int count, taps, span;
    int64_t channels;
} gk_lines;

/* The exact test, for a tile whose energy is `whole`. The image ends after `results`. */
static __attribute__((noinline, unused)) int gk_dwarfs_a_line(gk_lines lines, const float *gains,
                                                              int64_t results, float whole) {
    GK_ROLLED for (int first = 0; first < gk_min(results, 4); first++) {
        vf32 window = {0};
        GK_ROLLED for (int k = 0; k < lines.count * lines.taps; k++) {
            const float *pixel = lines.pixels[k / lines.taps * lines.span + first + k % lines.taps];
            GK_ROLLED for (int64_t c = 0; c < lines.channels; c += GK_LANES) {
                vf32 x = load_masked_f32(pixel + c, first_lanes(lines.channels - c));
                window = fma_f32(x * load_f32(gains + c), x, window);
            }
        }
        if (whole > GK_MOST_ENERGY * gk_lane_sum(window)) return 1;
    }
    return !(whole < GK_INFINITY);
}

/* Writes a tile's six points, `stride` apart, and says whether it has an outlier. */
GK_INLINE int gk_line_input(gk_lines lines, const float *gains, int64_t results, float *to,
                            int64_t stride) {
    /* Every window holds the third pixel of each line, or the fourth. */
    vf32 whole = {0}, third = {0}, fourth = {0};
    GK_ROLLED for (int line = 0; line < lines.count; line++) {
        GK_ROLLED for (int tap = 0; tap < lines.taps; tap += 3, to += lines.channels) {
            const float *from[6];
            GK_UNROLLED for (int k = 0; k < 6; k++)
                from[k] = lines.pixels[line * lines.span + tap + k];
            GK_ROLLED for (int64_t c = 0; c < lines.channels; c += GK_LANES) {
                vf32 x[6], points[6], squares = {0}, gain = load_f32(gains + c);
                vbool mask = first_lanes(lines.channels - c);
                GK_UNROLLED for (int k = 0; k < 6; k++) {
                    x[k] = lines.channels % GK_LANES ? load_masked_f32(from[k] + c, mask)
                                                     : load_f32(from[k] + c);
                    squares = fma_f32(x[k], x[k], squares);
                }
                whole = fma_f32(squares, gain, whole);
                if (tap == 0) {
                    third = fma_f32(x[2] * gain, x[2], third);
                    fourth = fma_f32(x[3] * gain, x[3], fourth);
                }
                gk_winograd_spread(4, x, points, 1);
                GK_UNROLLED for (int k = 0; k < 6; k++) store_f32(to + k * stride + c, points[k]);
            }
        }
    }
    float total = gk_lane_sum(whole), most = total / GK_MOST_ENERGY;
    if (__builtin_expect(most < gk_lane_sum(third) && most < gk_lane_sum(fourth), 1)) return 0;
    return total != 0 && gk_dwarfs_a_line(lines, gains, results, total);
}

/* One vector of filters of one tile. */
GK_INLINE void gk_line_output(const float *from, int64_t stride, vf32 *results) {
    vf32 points[6];
    GK_UNROLLED for (int k = 0; k < 6; k++) points[k] = load_f32(from + k * stride);
    gk_winograd_gather(4, points, results, 1);
}

/* The same, directly. `weights` holds lines by taps by channels. */
static __attribute__((noinline, unused)) void gk_direct_line(gk_lines lines, const float *weights,
                                                             int64_t stride, vf32 *results) {
    vf32 sums[4] = {0};
    GK_ROLLED for (int tap = 0; tap < lines.count * lines.taps; tap++) {
        const float *const *from = lines.pixels + tap / lines.taps * lines.span + tap % lines.taps;
        GK_ROLLED for (int64_t c = 0; c < lines.channels; c++, weights += stride)
            GK_UNROLLED for (int k = 0; k < 4; k++)
                sums[k] = fma_f32(broadcast_f32(from[k] + c), load_f32(weights), sums[k]);
    }
    GK_UNROLLED for (int k = 0; k < 4; k++) results[k] = sums[k];
}
