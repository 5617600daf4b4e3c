/* The elementary functions that float32 and float64 derive alike, from exponentials, logarithms,
 * sines and a polynomial of their own. */
#pragma once

#include "arithmetic.h"
#include "polynomials.h"

#define GK_COUNT(array) (sizeof array / sizeof *array)
#define GK_POLYNOMIAL_OF(S, terms, x) gk_horner_##S(terms, GK_COUNT(terms), x)

#define GK_DEFINE_HORNER(S)                                                        \
    GK_INLINE v##S gk_horner_##S(const gk_##S *terms, int count, v##S x) {         \
        v##S sum = splat_##S(terms[count - 1]);                                    \
        GK_UNROLLED for (int power = GK_MOST_TERMS - 2; power >= 0; power--)       \
            if (power < count - 1) sum = fma_##S(sum, x, splat_##S(terms[power])); \
        return sum;                                                                \
    }

#define GK_PI 3.141592653589793

/* x + x^3 P(x^2) */
#define GK_ODD(S, terms, x, square) fma_##S(GK_POLYNOMIAL_OF(S, terms, square) * square, x, x)

/* The sines of the first 30 degrees have the polynomial. The half-angle formula gives the rest:
 * acos(x) = 2 asin(sqrt((1 - x) / 2)). */
#define GK_DEFINE_ARC_SINES(S, terms)                                                  \
    GK_INLINE v##S gk_reduced_asin_##S(v##S size) {                                    \
        v##S square = GK_BLEND(S, size > 0.5f, (1 - size) / 2, size * size);           \
        v##S sine = GK_BLEND(S, size > 0.5f, sqrt_##S(square), size);                  \
        return GK_ODD(S, terms, sine, square);                                         \
    }                                                                                  \
    GK_INLINE v##S asin_##S(v##S x) {                                                  \
        v##S size = abs_##S(x), angle = gk_reduced_asin_##S(size);                     \
        v##S far = splat_##S(GK_PI / 2) - 2 * angle;                                   \
        return gk_copysign_##S(GK_BLEND(S, size > 0.5f, far, angle), x);               \
    }                                                                                  \
    GK_INLINE v##S acos_##S(v##S x) {                                                  \
        v##S size = abs_##S(x), angle = gk_copysign_##S(gk_reduced_asin_##S(size), x); \
        v##S far = 2 * angle + GK_BLEND(S, x < 0, splat_##S(GK_PI), splat_##S(0));     \
        return GK_BLEND(S, size > 0.5f, far, splat_##S(GK_PI / 2) - angle);            \
    }

/* The point (1, x) is turned back by 0, 45 or 90 degrees, to a slope of at most 1/2. */
#define GK_DEFINE_ARC_TANGENT(S, terms)                                             \
    GK_INLINE v##S atan_##S(v##S x) {                                               \
        v##S size = abs_##S(x), one = splat_##S(1);                                 \
        v##S##_mask flat = size < 0.5f, steep = size > 2;                           \
        v##S rise = GK_BLEND(S, flat, size, GK_BLEND(S, steep, -one, size - 1));    \
        v##S run = GK_BLEND(S, flat, one, GK_BLEND(S, steep, size, size + 1));      \
        v##S turn = GK_BLEND(S, steep, splat_##S(GK_PI / 2), splat_##S(GK_PI / 4)); \
        v##S slope = rise / run, square = slope * slope;                            \
        v##S angle = GK_ODD(S, terms, slope, square);                               \
        return gk_copysign_##S(GK_BLEND(S, flat, angle, turn + angle), x);          \
    }

/* Beyond 40 they are exp(x) / 2, which is taken as exp(x - 2) e^2 / 2 so that it does not overflow
 * early. */
#define GK_DEFINE_HYPERBOLIC(S)                                                                 \
    GK_INLINE v##S gk_lowered_##S(v##S size) { return GK_BLEND(S, size > 40, size - 2, size); } \
    GK_INLINE v##S gk_halved_sum_##S(v##S size, v##S growing, v##S other) {                     \
        v##S large = growing * splat_##S(3.694528049465325);                                    \
        return GK_BLEND(S, size > 40, large, (growing + other) / 2);                            \
    }                                                                                           \
    GK_INLINE v##S sinh_##S(v##S x) {                                                           \
        v##S size = abs_##S(x), expm1 = expm1_##S(gk_lowered_##S(size));                        \
        return gk_copysign_##S(gk_halved_sum_##S(size, expm1, expm1 / (expm1 + 1)), x);         \
    }                                                                                           \
    GK_INLINE v##S cosh_##S(v##S x) {                                                           \
        v##S size = abs_##S(x), exp = expm1_##S(gk_lowered_##S(size)) + 1;                      \
        return gk_halved_sum_##S(size, exp, 1 / exp);                                           \
    }

/* Each is log1p of something without cancellation. Beyond 2^28, asinh and acosh are log(x) + ln 2,
 * and x^2 must not be used, since it may overflow. */
#define GK_DEFINE_LOGARITHMIC(S)                                                             \
    GK_INLINE v##S gk_lost_##S(v##S x) {                                                     \
        v##S sum = 1 + x, lost = (x - (sum - 1)) / sum;                                      \
        return GK_BLEND(S, lost == lost, lost, splat_##S(0));                                \
    }                                                                                        \
    GK_UNARY(log1p, S, gk_copysign_##S(gk_log_plus_##S(1 + x, gk_lost_##S(x)), x))           \
    GK_INLINE v##S gk_area_##S(v##S size, v##S excess) {                                     \
        v##S##_mask large = size > 0x1p28f;                                                  \
        v##S small = GK_BLEND(S, large, splat_##S(0.6931471805599453), gk_lost_##S(excess)); \
        return gk_log_plus_##S(GK_BLEND(S, large, size, 1 + excess), small);                 \
    }                                                                                        \
    GK_INLINE v##S asinh_##S(v##S x) {                                                       \
        v##S size = abs_##S(x), excess = size + x * x / (1 + sqrt_##S(1 + x * x));           \
        return gk_copysign_##S(gk_area_##S(size, excess), x);                                \
    }                                                                                        \
    GK_INLINE v##S acosh_##S(v##S x) {                                                       \
        v##S above = x - 1, area = gk_area_##S(x, above + sqrt_##S(above * (x + 1)));        \
        return (v##S)((v##S##_mask)area | (x < 1));                                          \
    }                                                                                        \
    GK_INLINE v##S atanh_##S(v##S x) {                                                       \
        v##S size = abs_##S(x);                                                              \
        return gk_copysign_##S(log1p_##S(2 * size / (1 - size)) / 2, x);                     \
    }

#define GK_DEFINE_DERIVED(S)                      \
    GK_UNARY(tan, S, sin_##S(x) / cos_##S(x))     \
    GK_DEFINE_ARC_SINES(S, gk_asin_##S##_terms)   \
    GK_DEFINE_ARC_TANGENT(S, gk_atan_##S##_terms) \
    GK_DEFINE_HYPERBOLIC(S)                       \
    GK_DEFINE_LOGARITHMIC(S)
