/* The SIMD layer of generated kernels: every value is a vector of GK_LANES lanes.
 *
 * Before including this, define GK_LANES as the target's float32 lanes (4, 8 or 16), and GK_USE_I64
 * and the like for each dtype in use other than bool, i32 and f32. Every kernel parses these
 * headers, so they include no intrinsics header and define nothing for a dtype that is not in use.
 *
 * With S a dtype's short name, gk_S is an element in memory and vS is a vector in registers.
 *
 *   load_S  store_S  load_masked_S  store_masked_S  broadcast_S  splat_S  lane_S
 *   NAME_S for each function of graphkiln.ir.functions that accepts S
 *   across_add_S  across_mul_S  across_max_S  across_min_S
 *   GK_CAST(FROM, TO, v)
 *   first_lanes  any_lane  all_lanes  iota_i32  iota_i64
 *   at_least_f32  at_most_f32  exp_nonpositive_f32  transpose_f32
 */
#pragma once

#include "sizes.h"

#include "lanes.h"
#include "instructions.h"
#include "moves.h"
#include "arithmetic.h"
#include "casts.h"

GK_DEFINE_SPLAT(i32, gk_i32)
GK_DEFINE_MOVES(i32)
GK_DEFINE_MASKED_WORDS(i32)
GK_DEFINE_INTEGER(i32)

GK_DEFINE_SPLAT(f32, gk_f32)
GK_DEFINE_MOVES(f32)
GK_DEFINE_MASKED_WORDS(f32)
GK_DEFINE_FLOAT(f32)
GK_DEFINE_REDUCTIONS(f32)

#include "booleans.h"
#include "elementary.h"
#include "transpose.h"

#define GK_ENABLE(S, KIND)     \
    GK_DEFINE_SPLAT(S, gk_##S) \
    GK_DEFINE_MOVES(S)         \
    GK_DEFINE_MASKED(S)        \
    GK_DEFINE_##KIND(S)

#ifdef GK_USE_I8
GK_ENABLE(i8, INTEGER)
#endif
#ifdef GK_USE_I16
GK_ENABLE(i16, INTEGER)
#endif
#ifdef GK_USE_I64
GK_ENABLE(i64, INTEGER)
GK_INLINE vi64 iota_i64(void) { return (vi64){GK_EACH_LANE(GK_PLUS, 0)}; }
#endif
#ifdef GK_USE_U8
GK_ENABLE(u8, INTEGER)
#endif
#ifdef GK_USE_U16
GK_ENABLE(u16, INTEGER)
#endif
#ifdef GK_USE_U32
GK_ENABLE(u32, INTEGER)
#endif
#ifdef GK_USE_U64
GK_ENABLE(u64, INTEGER)
#endif

#ifdef GK_USE_F64
#include "doubles.h"
#endif
#if defined(GK_USE_F16) || defined(GK_USE_BF16)
#include "halves.h"
#endif
