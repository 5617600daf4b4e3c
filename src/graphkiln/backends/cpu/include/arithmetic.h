/* The functions that all integers, or all floats, define alike. Their meaning is that of
 * graphkiln.ir.functions. */
#pragma once

#include "instructions.h"

#define GK_UNARY(NAME, S, value) GK_INLINE v##S NAME##_##S(v##S x) { return value; }
#define GK_BINARY(NAME, S, value) GK_INLINE v##S NAME##_##S(v##S a, v##S b) { return value; }
#define GK_COMPARISON(NAME, S, value) \
    GK_INLINE vbool NAME##_##S(v##S a, v##S b) { return GK_CONVERT((v##S##_mask)(value), vbool); }

/* where_S, for a condition that is a comparison of two vS. */
#define GK_BLEND(S, condition, a, b) gk_blend_##S((v##S##_mask)(condition), a, b)

/* clang 22 gets the truth table wrong when it folds a blend into the `vpternlog` before it (LLVM's
 * pull request 209782 has the fix). This hides from it where a blend's operand comes from. */
#if defined(__clang__) && GK_LANES == 16
#define GK_CONCEAL(x)                                                 \
    for (unsigned part = 0; part < sizeof(x) / sizeof(vi32); part++) \
    __asm__("" : "+v"(((vi32 *)&(x))[part]))
#else
#define GK_CONCEAL(x) (void)0
#endif

/* A butterfly, so that every lane gets the same result from the same order of operations. */
#define GK_PARTNER(lane, distance) (lane ^ distance)
#define GK_FOLD(combine, x, distance) \
    x = combine(x, __builtin_shufflevector(x, x, GK_EACH_LANE(GK_PARTNER, distance)))
#define GK_ACROSS(NAME, S) GK_UNARY(across_##NAME, S, gk_across_##S(x, NAME##_##S))

#define GK_DEFINE_NUMBER(S)                                                              \
    GK_BINARY(add, S, a + b)                                                             \
    GK_BINARY(sub, S, a - b)                                                             \
    GK_BINARY(mul, S, a * b)                                                             \
    GK_UNARY(neg, S, -x)                                                                 \
    GK_COMPARISON(eq, S, a == b)                                                         \
    GK_COMPARISON(ne, S, a != b)                                                         \
    GK_COMPARISON(lt, S, a < b)                                                          \
    GK_COMPARISON(le, S, a <= b)                                                         \
    GK_INLINE v##S gk_blend_##S(v##S##_mask mask, v##S a, v##S b) {                      \
        GK_CONCEAL(a);                                                                   \
        GK_CONCEAL(b);                                                                   \
        return (v##S)((mask & (v##S##_mask)a) | (~mask & (v##S##_mask)b));               \
    }                                                                                    \
    /* Testing the sign gets a blend even where clang cannot tell that it has a mask. */ \
    GK_INLINE v##S where_##S(vbool mask, v##S a, v##S b) {                               \
        return GK_BLEND(S, GK_CONVERT(mask, v##S##_mask) < 0, a, b);                     \
    }

#define GK_DEFINE_REDUCTIONS(S)                                      \
    GK_INLINE v##S gk_across_##S(v##S x, v##S combine(v##S, v##S)) { \
        if (GK_LANES > 8) GK_FOLD(combine, x, 8 % GK_LANES);         \
        if (GK_LANES > 4) GK_FOLD(combine, x, 4 % GK_LANES);         \
        GK_FOLD(combine, x, 2);                                      \
        GK_FOLD(combine, x, 1);                                      \
        return x;                                                    \
    }                                                                \
    GK_ACROSS(add, S)                                                \
    GK_ACROSS(mul, S)                                                \
    GK_ACROSS(max, S)                                                \
    GK_ACROSS(min, S)

#define GK_DEFINE_INTEGER(S)                                             \
    GK_DEFINE_NUMBER(S)                                                  \
    GK_BINARY(and, S, a & b)                                             \
    GK_BINARY(or, S, a | b)                                              \
    GK_BINARY(xor, S, a ^ b)                                             \
    GK_UNARY(not, S, ~x)                                                 \
    GK_BINARY(max, S, GK_BLEND(S, a > b, a, b))                          \
    GK_BINARY(min, S, GK_BLEND(S, a < b, a, b))                          \
    GK_UNARY(abs, S, GK_BLEND(S, x < 0, -x, x))                          \
    GK_UNARY(sign, S, (v##S)((x < 0) - (x > 0)))                         \
    GK_INLINE v##S fma_##S(v##S a, v##S b, v##S c) { return a * b + c; } \
    GK_DEFINE_SHIFTS(S)                                                  \
    GK_DEFINE_DIVISION(S)                                                \
    GK_DEFINE_POWER(S)                                                   \
    GK_DEFINE_REDUCTIONS(S)

/* A count that is negative, or the width or more, shifts every bit out. */
#define GK_DEFINE_SHIFTS(S)                                                                \
    GK_INLINE v##S shl_##S(v##S x, v##S count) {                                           \
        v##S within = count & (GK_BITS(gk_##S) - 1);                                       \
        return (x << within) & (v##S)(within == count);                                    \
    }                                                                                      \
    GK_INLINE v##S shr_##S(v##S x, v##S count) {                                           \
        v##S within = count & (GK_BITS(gk_##S) - 1);                                       \
        return GK_BLEND(S, within == count, x >> within, x >> (GK_BITS(gk_##S) - 1) >> 1); \
    }

/* The processor may trap on a divisor of 0 or -1, so it divides by 1 in their place. */
#define GK_DEFINE_DIVISION(S)                                       \
    GK_INLINE v##S gk_divisor_##S(v##S b) {                         \
        v##S size = GK_IS_SIGNED(gk_##S) ? abs_##S(b) : b;          \
        return GK_BLEND(S, size >> 1 == 0, splat_##S(1), b);        \
    }                                                               \
    GK_INLINE v##S div_##S(v##S a, v##S b) {                        \
        v##S divisor = gk_divisor_##S(b);                           \
        return GK_BLEND(S, divisor == b, a / divisor, a * b);       \
    }                                                               \
    GK_BINARY(fmod, S, a % gk_divisor_##S(b))                       \
    GK_INLINE v##S mod_##S(v##S a, v##S b) {                        \
        v##S rest = fmod_##S(a, b);                                 \
        return rest + (b & (v##S)((rest != 0) & ((rest ^ b) < 0))); \
    }

/* A negative power truncates to 0, unless the base is 1 or -1. */
#define GK_DEFINE_POWER(S)                                                             \
    GK_INLINE v##S pow_##S(v##S base, v##S exponent) {                                 \
        v##S power = (v##S)((exponent >= 0) | (abs_##S(base) == 1)) & 1;               \
        exponent = GK_BLEND(S, exponent < 0, exponent & 1, exponent);                  \
        for (; any_lane(ne_##S(exponent, splat_##S(0))); exponent >>= 1, base *= base) \
            power = GK_BLEND(S, (exponent & 1) != 0, power * base, power);             \
        return power;                                                                  \
    }

#define GK_FROM_LIBM(NAME, S) GK_UNARY(NAME, S, GK_LANE_BY_LANE(v##S, __builtin_##NAME(x[lane])))

#define GK_DEFINE_FLOAT(S)                                                                       \
    GK_DEFINE_NUMBER(S)                                                                          \
    GK_BINARY(div, S, a / b)                                                                     \
    GK_UNARY(abs, S, (v##S)((v##S##_mask)x & ~(v##S##_mask)splat_##S(-0.0)))                     \
    GK_BINARY(gk_copysign, S, (v##S)((v##S##_mask)abs_##S(a) |                                   \
                                     ((v##S##_mask)b & (v##S##_mask)splat_##S(-0.0))))           \
    GK_UNARY(sign, S, GK_BLEND(S, abs_##S(x) > 0, gk_copysign_##S(splat_##S(1), x), x))          \
    GK_INLINE vbool isnan_##S(v##S x) { return ne_##S(x, x); }                                   \
    GK_INLINE vbool isinf_##S(v##S x) { return eq_##S(abs_##S(x), splat_##S(__builtin_inf())); } \
    GK_UNARY(floor, S, GK_ELEMENTWISE(floor, x))                                                 \
    GK_UNARY(ceil, S, GK_ELEMENTWISE(ceil, x))                                                   \
    GK_UNARY(round, S, GK_ELEMENTWISE(rint, x))                                                  \
    GK_UNARY(trunc, S, GK_ELEMENTWISE(trunc, x))                                                 \
    GK_UNARY(sqrt, S, GK_ELEMENTWISE(sqrt, x))                                                   \
    GK_BINARY(fmod, S, GK_LANE_BY_LANE(v##S, __builtin_fmod(a[lane], b[lane])))                  \
    GK_INLINE v##S mod_##S(v##S a, v##S b) {                                                     \
        v##S rest = fmod_##S(a, b);                                                              \
        rest = GK_BLEND(S, (rest != 0) & ((rest < 0) ^ (b < 0)), rest + b, rest);                \
        return gk_copysign_##S(rest, b);                                                         \
    }                                                                                            \
    GK_FROM_LIBM(tan, S)                                                                         \
    GK_FROM_LIBM(asin, S)                                                                        \
    GK_FROM_LIBM(acos, S)                                                                        \
    GK_FROM_LIBM(atan, S)                                                                        \
    GK_FROM_LIBM(sinh, S)                                                                        \
    GK_FROM_LIBM(cosh, S)                                                                        \
    GK_FROM_LIBM(asinh, S)                                                                       \
    GK_FROM_LIBM(acosh, S)                                                                       \
    GK_FROM_LIBM(atanh, S)
