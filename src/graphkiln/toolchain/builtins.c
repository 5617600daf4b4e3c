/* What clang calls where a target has no instruction. A host process need not have a compiler
 * runtime, so each library carries those of these that it uses. */
#include <stdint.h>

#define BITS_AS(To, value) (((union { __typeof__(value) from; To to; }){value}).to)

typedef unsigned __int128 uint128;

/* Rounds to nearest, ties to even, into a 16-bit format with this many fraction bits. */
static uint16_t round_to_16_bits(double value, int fraction_bits) {
    uint64_t bits = BITS_AS(uint64_t, value);
    uint64_t magnitude = bits & INT64_MAX;
    uint64_t sign = bits >> 48 & 0x8000;
    uint64_t infinity = 0x7fff >> fraction_bits << fraction_bits;
    if (magnitude > 0x7ffull << 52) return sign | infinity | 1 << (fraction_bits - 1);

    int bias = (1 << (14 - fraction_bits)) - 1;
    int exponent = (int)(magnitude >> 52) - 1023 + bias;
    int dropped = 52 - fraction_bits + (exponent < 1 ? 1 - exponent : 0);
    if (dropped > 53) return sign;
    uint64_t significand = (magnitude & ((1ull << 52) - 1)) | 1ull << 52;
    uint64_t odd = significand >> dropped & 1;
    uint64_t rounded = (significand + (1ull << (dropped - 1)) - 1 + odd) >> dropped;
    /* The leading bit of a normal significand adds the last 1 to the exponent. */
    if (exponent > 1) rounded += (uint64_t)(exponent - 1) << fraction_bits;
    return sign | (rounded < infinity ? rounded : infinity);
}

_Float16 __truncdfhf2(double value) { return BITS_AS(_Float16, round_to_16_bits(value, 10)); }
_Float16 __truncsfhf2(float value) { return BITS_AS(_Float16, round_to_16_bits(value, 10)); }
__bf16 __truncdfbf2(double value) { return BITS_AS(__bf16, round_to_16_bits(value, 7)); }
__bf16 __truncsfbf2(float value) { return BITS_AS(__bf16, round_to_16_bits(value, 7)); }

float __extendhfsf2(_Float16 value) {
    uint32_t bits = BITS_AS(uint16_t, value);
    uint32_t magnitude = bits & 0x7fff;
    uint32_t wide = magnitude < 0x0400   ? BITS_AS(uint32_t, magnitude * 0x1p-24f)
                    : magnitude < 0x7c00 ? (magnitude << 13) + ((127 - 15) << 23)
                                         : magnitude << 13 | 0x7f800000;
    return BITS_AS(float, wide | (bits & 0x8000) << 16);
}

static uint128 divide(uint128 dividend, uint128 divisor) {
    if (!((dividend | divisor) >> 64)) return (uint64_t)dividend / (uint64_t)divisor;
    uint128 quotient = 0;
    for (int bit = 127; bit >= 0; bit--) {
        if (dividend >> bit >= divisor) {
            dividend -= divisor << bit;
            quotient |= (uint128)1 << bit;
        }
    }
    return quotient;
}

uint128 __udivti3(uint128 a, uint128 b) { return divide(a, b); }
uint128 __umodti3(uint128 a, uint128 b) { return a - divide(a, b) * b; }

__int128 __divti3(__int128 a, __int128 b) {
    uint128 quotient = divide(a < 0 ? -(uint128)a : (uint128)a, b < 0 ? -(uint128)b : (uint128)b);
    return (a < 0) != (b < 0) ? -quotient : quotient;
}

__int128 __modti3(__int128 a, __int128 b) { return a - __divti3(a, b) * b; }
