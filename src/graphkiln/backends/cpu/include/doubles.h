/* float64. Its elementary functions come from the C library. */
#pragma once

#include "arithmetic.h"
#include "moves.h"

GK_DEFINE_SPLAT(f64, gk_f64)
GK_DEFINE_MOVES(f64)
GK_DEFINE_MASKED(f64)
GK_DEFINE_FLOAT(f64)
GK_BINARY(max, f64, GK_BLEND(f64, (a > b) | (a != a), a, b))
GK_BINARY(min, f64, GK_BLEND(f64, (a < b) | (a != a), a, b))
GK_DEFINE_REDUCTIONS(f64)

GK_INLINE vf64 fma_f64(vf64 a, vf64 b, vf64 c) {
#if !GK_HAS_FMA
    return a * b + c;
#elif defined(__clang__)
    return __builtin_elementwise_fma(a, b, c);
#else
    return GK_LANE_BY_LANE(vf64, __builtin_fma(a[lane], b[lane], c[lane]));
#endif
}

GK_FROM_LIBM(exp, f64)
GK_FROM_LIBM(expm1, f64)
GK_FROM_LIBM(log, f64)
GK_FROM_LIBM(log1p, f64)
GK_FROM_LIBM(erf, f64)
GK_FROM_LIBM(tanh, f64)
GK_FROM_LIBM(sin, f64)
GK_FROM_LIBM(cos, f64)
GK_BINARY(pow, f64, GK_LANE_BY_LANE(vf64, __builtin_pow(a[lane], b[lane])))
GK_UNARY(sigmoid, f64, 1 / (1 + exp_f64(-x)))
GK_UNARY(softplus, f64, max_f64(x, splat_f64(0)) + log1p_f64(exp_f64(-abs_f64(x))))

/* x * gate, where a gate of 0 gives 0 even for an infinite x. */
GK_INLINE vf64 gk_gated(vf64 x, vf64 gate) { return GK_BLEND(f64, gate == 0, gate, x * gate); }

GK_UNARY(gelu, f64, gk_gated(x, (1 + erf_f64(x / __builtin_sqrt(2))) / 2))

GK_INLINE vf64 gelu_tanh_f64(vf64 x) {
    const double sqrt_8_over_pi = 1.5957691216057308;
    return gk_gated(x, sigmoid_f64(sqrt_8_over_pi * x * (1 + 0.044715 * x * x)));
}
