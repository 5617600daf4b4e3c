/* Comparisons of 64 elements as the bits of a word, and the positions of those that hold. */
#pragma once

#include "instructions.h"

enum { GK_WORD = 64 };

/* The bits for `count` elements, or for a whole word if there are more. */
GK_INLINE uint64_t gk_first_bits(int64_t count) {
    return count < GK_WORD ? (UINT64_C(1) << count) - 1 : UINT64_MAX;
}

/* Lists `first + k` for each bit k that is set, and gives their number. `room` is not exceeded. */
GK_INLINE int64_t gk_list_bits(int64_t *to, int64_t room, uint64_t bits, int64_t first) {
    /* The end of the loop is hard to predict, so it takes several bits a turn, set or not. */
    enum { TURN = 4 };
    int64_t count = __builtin_popcountll(bits);
    if (count + TURN <= room) {
        for (; bits; to += TURN)
            GK_UNROLLED for (int k = 0; k < TURN; k++, bits &= bits - 1)
                to[k] = first + __builtin_ctzll(bits | UINT64_C(1) << 63);
        return count;
    }
    for (count = 0; bits && count < room; bits &= bits - 1)
        to[count++] = first + __builtin_ctzll(bits);
    return count;
}
