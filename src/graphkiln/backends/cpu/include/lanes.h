/* The element and vector types, and the ways to spell something once for each lane. */
#pragma once

#include <stdint.h>

/* Vectors wider than a register only pass between static functions, so their ABI is of no
 * concern. */
#pragma GCC diagnostic ignored "-Wpsabi"

#define GK_INLINE static inline __attribute__((always_inline, unused))
#define GK_UNROLLED _Pragma("GCC unroll 16")
#define GK_ROLLED _Pragma("GCC unroll 1")

#define GK_FOUR_LANES(F, x, n) F(n, x), F((n + 1), x), F((n + 2), x), F((n + 3), x)
#define GK_EIGHT_LANES(F, x, n) GK_FOUR_LANES(F, x, n), GK_FOUR_LANES(F, x, (n + 4))

/* The list F(0, x), F(1, x), ... for an initializer or a shuffle. */
#if GK_LANES == 4
#define GK_EACH_LANE(F, x) GK_FOUR_LANES(F, x, 0)
#elif GK_LANES == 8
#define GK_EACH_LANE(F, x) GK_EIGHT_LANES(F, x, 0)
#elif GK_LANES == 16
#define GK_EACH_LANE(F, x) GK_EIGHT_LANES(F, x, 0), GK_EIGHT_LANES(F, x, 8)
#else
#error "define GK_LANES as 4, 8 or 16"
#endif

#define GK_SAME(lane, x) x
#define GK_PLUS(lane, x) (lane + x)

#define GK_TYPES(S, ELEMENT, LANE) \
    typedef ELEMENT gk_##S;        \
    typedef LANE v##S __attribute__((vector_size(GK_LANES * sizeof(LANE))))

GK_TYPES(bool, uint8_t, int32_t); /* a true lane is -1 */
GK_TYPES(i8, int8_t, int8_t);
GK_TYPES(i16, int16_t, int16_t);
GK_TYPES(i32, int32_t, int32_t);
GK_TYPES(i64, int64_t, int64_t);
GK_TYPES(u8, uint8_t, uint8_t);
GK_TYPES(u16, uint16_t, uint16_t);
GK_TYPES(u32, uint32_t, uint32_t);
GK_TYPES(u64, uint64_t, uint64_t);
GK_TYPES(f16, uint16_t, float);
GK_TYPES(bf16, uint16_t, float);
GK_TYPES(f32, float, float);
GK_TYPES(f64, double, double);

/* Converts each lane as C converts a scalar. A C cast between vectors keeps the bits instead. */
#define GK_CONVERT(v, VECTOR) __builtin_convertvector(v, VECTOR)

/* vS_mask is a comparison of two vS: signed lanes of the same width. The compiler's own type for it
 * will not do, because for bytes that is `char`, which Arm makes unsigned. */
typedef vi8 vi8_mask, vu8_mask;
typedef vi16 vi16_mask, vu16_mask;
typedef vi32 vi32_mask, vu32_mask, vf16_mask, vbf16_mask, vf32_mask;
typedef vi64 vi64_mask, vu64_mask, vf64_mask;

/* The VECTOR whose lanes are `value`, an expression in the variable `lane`. */
#define GK_LANE_BY_LANE(VECTOR, value)                                                \
    ({                                                                                \
        VECTOR gk_lanes = {0};                                                        \
        GK_ROLLED for (int lane = 0; lane < GK_LANES; lane++) gk_lanes[lane] = value; \
        gk_lanes;                                                                     \
    })

#define GK_BITS(ELEMENT) (8 * (int)sizeof(ELEMENT))
#define GK_IS_SIGNED(ELEMENT) ((ELEMENT)-1 < 1)
