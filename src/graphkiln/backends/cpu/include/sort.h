/* Stable selection and sorting of signed keys, of 32 or 64 bits. Each gives positions. */
#pragma once

#include "bits.h"
#include "vector.h"

typedef struct gk_order {
    const int64_t *positions;
    int64_t count;
} gk_order;

/* The scratch memory of gk_sort is a table of this many int64, the keys, and four more arrays. */
enum { GK_DIGIT_BITS = 11, GK_DIGITS = 1 << GK_DIGIT_BITS };

GK_INLINE void *gk_sort_keys(char *scratch) { return scratch + GK_DIGITS * sizeof(int64_t); }

/* The elements in each of those arrays. */
GK_INLINE int64_t gk_sort_room(int64_t count) { return (count + 2 * GK_WORD - 1) & -GK_WORD; }

GK_INLINE int gk_bit_width(uint64_t value) { return value ? 64 - __builtin_clzll(value) : 0; }

/* An LSD radix sort by `bits` bits, from bit `low` on. The two arrays swap at each digit. */
static void gk_radix_sort(uint64_t *arrays[2], int64_t *starts, int64_t count, int low, int bits) {
    int widest = gk_min(gk_max(gk_bit_width(count) - 2, 6), GK_DIGIT_BITS);
    for (int passes = (bits + widest - 1) / widest; passes; passes--) {
        int width = (bits + passes - 1) / passes;
        uint64_t *from = arrays[0], *to = arrays[1], mask = (UINT64_C(1) << width) - 1;
        for (uint64_t digit = 0; digit <= mask; digit++) starts[digit] = 0;
        for (int64_t k = 0; k < count; k++) starts[from[k] >> low & mask]++;
        for (uint64_t digit = 0, start = 0; digit <= mask; digit++) {
            int64_t items = starts[digit];
            starts[digit] = start;
            start += items;
        }
        for (int64_t k = 0; k < count; k++) to[starts[from[k] >> low & mask]++] = from[k];
        arrays[0] = to, arrays[1] = from;
        low += width, bits -= width;
    }
}

#define GK_JOIN(name, S) name##_##S
#define GK_SUFFIXED(name, S) GK_JOIN(name, S)
#define GK_KEYED(name) GK_SUFFIXED(name, GK_KEY)

#define GK_KEY i32
#define GK_HIGHEST_KEY INT32_MAX
#define gk_key gk_i32
#define vkey vi32
#include "sort_keys.h"

#define GK_KEY i64
#define GK_HIGHEST_KEY INT64_MAX
#define gk_key gk_i64
#define vkey vi64
#include "sort_keys.h"
