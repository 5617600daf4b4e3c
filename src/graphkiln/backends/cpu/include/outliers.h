/* Finds the tiles that Winograd's transforms would spoil, and convolves them directly.
 *
 * A pixel's energy is its sum of squares over the channels, each times the channel's `gain`: how
 * much the weights make of it. With tiles of 4 by 4, every result gets rounding errors in
 * proportion to the root of the whole tile's energy, where it should get them only from its own
 * window. Tiles of 2 by 2 keep to each window. Both make NaN of an infinity. */
#pragma once

#include "vector.h"

/* A tile may have this many times the energy of a window. Errors then stay below 1e-4 of what that
 * window's results typically are. An even image gives 4. */
#define GK_MOST_ENERGY 4096.0f

/* By lanes. Each window of a 4 by 4 tile holds one of the four `central` pixels. */
typedef struct gk_tile_energy {
    vf32 central[4], others;
} gk_tile_energy;

/* For one vector of channels. `squares` sums the other pixels, as yet without the gain. */
GK_INLINE void gk_count_pixel(int tile, int y, int x, vf32 pixel, vf32 gain, vf32 *squares,
                              gk_tile_energy *energy) {
    /* A corner reaches only the one result whose window holds it. */
    if (y % (tile + 1) == 0 && x % (tile + 1) == 0) return;
    int is_central = tile == 4 && y / 2 == 1 && x / 2 == 1;
    vf32 *sum = is_central ? &energy->central[y % 2 * 2 + x % 2] : &squares[x % 2];
    *sum = fma_f32(is_central ? pixel * gain : pixel, pixel, *sum);
}

GK_INLINE float gk_lane_sum(vf32 x) { return across_add_f32(x)[0]; }

/* The exact test for a 4 by 4 tile. The image ends after `rows` and `columns`. */
static __attribute__((noinline, unused)) int gk_dwarfs_a_window(const float *const *pixels,
                                                                const float *gains,
                                                                int64_t channels, int64_t rows,
                                                                int64_t columns) {
    float energies[36], whole = 0;
    GK_ROLLED for (int k = 0; k < 36; k++) {
        vf32 sum = {0};
        GK_ROLLED for (int64_t c = 0; c < channels; c += GK_LANES) {
            vf32 x = load_masked_f32(pixels[k] + c, first_lanes(channels - c));
            sum = fma_f32(x * load_f32(gains + c), x, sum);
        }
        whole += energies[k] = gk_lane_sum(sum);
    }
    GK_ROLLED for (int y = 0; y < gk_min(rows, 4); y++)
        GK_ROLLED for (int x = 0; x < gk_min(columns, 4); x++) {
            float window = 0;
            GK_UNROLLED for (int k = 0; k < 9; k++) window += energies[(y + k / 3) * 6 + x + k % 3];
            if (whole > GK_MOST_ENERGY * window) return 1;
        }
    return !(whole < GK_INFINITY);
}

GK_INLINE int gk_has_outlier(int tile, const gk_tile_energy *energy, const float *const *pixels,
                             const float *gains, int64_t channels, int64_t rows, int64_t columns) {
    if (tile == 2) return !all_lanes(energy->others < GK_INFINITY);
    /* The central pixels bound every window from below, which nearly always settles it. */
    const vf32 *c = energy->central;
    vf32 least = at_most_f32(at_most_f32(c[0], c[1]), at_most_f32(c[2], c[3]));
    vf32 whole = energy->others + (c[0] + c[1]) + (c[2] + c[3]);
    if (__builtin_expect(gk_lane_sum(GK_MOST_ENERGY * least - whole) >= 0, 1)) return 0;
    return gk_dwarfs_a_window(pixels, gains, channels, rows, columns);
}

/* One vector of filters of one tile, two rows at a time. They read `channels` from `first` on, and
 * `weights` holds the 9 taps by those channels. */
static __attribute__((noinline, unused)) void gk_direct_tile(int tile, const float *const *pixels,
                                                             int64_t first, int64_t channels,
                                                             const float *weights, int64_t stride,
                                                             vf32 *results) {
    const int n = tile + 2;
    GK_ROLLED for (int top = 0; top < tile; top += 2) {
        vf32 sums[8] = {0};
        GK_ROLLED for (int tap = 0; tap < 9; tap++) {
            const float *from[8], *row = weights + tap * channels * stride;
            GK_UNROLLED for (int k = 0; k < 8; k++)
                from[k] = pixels[(top + k / 4 + tap / 3) * n + k % 4 % tile + tap % 3] + first;
            GK_ROLLED for (int64_t c = 0; c < channels; c++, row += stride)
                GK_UNROLLED for (int k = 0; k < 8; k++)
                    sums[k] = fma_f32(broadcast_f32(from[k] + c), load_f32(row), sums[k]);
        }
        GK_UNROLLED for (int k = 0; k < 8; k++)
            results[(top + k / 4) * tile + k % 4 % tile] = sums[k];
    }
}
