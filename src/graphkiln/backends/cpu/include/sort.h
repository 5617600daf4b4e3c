/* A stable sort of positions by unsigned keys, and keys that order as their values do. */
#pragma once

#include <stdint.h>

typedef struct gk_keyed {
    uint64_t key;
    int64_t position;
} gk_keyed;

static inline uint64_t gk_unsigned_key(uint64_t value) { return value; }
static inline uint64_t gk_signed_key(int64_t value) { return (uint64_t)value ^ 1ull << 63; }

/* NaN is the largest value, and the two zeros are equal. */
static inline uint64_t gk_float_key(double value) {
    if (value != value) return UINT64_MAX;
    uint64_t bits;
    value += 0.0;
    __builtin_memcpy(&bits, &value, sizeof bits);
    return bits >> 63 ? ~bits : bits | 1ull << 63;
}

/* `items` has room for twice `count`. Returns the half in which the sorted items ended up. */
static inline const gk_keyed *gk_sort(gk_keyed *items, int64_t count) {
    gk_keyed *from = items, *to = items + count;
    for (int64_t run = 1; run < count; run *= 2) {
        for (int64_t start = 0; start < count; start += 2 * run) {
            int64_t middle = start + run < count ? start + run : count;
            int64_t end = middle + run < count ? middle + run : count;
            int64_t left = start, right = middle;
            for (int64_t k = start; k < end; k++) {
                int take_right = left == middle || (right < end && from[right].key < from[left].key);
                to[k] = from[take_right ? right++ : left++];
            }
        }
        gk_keyed *sorted = to;
        to = from;
        from = sorted;
    }
    return from;
}
