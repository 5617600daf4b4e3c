/* Lane masks, and moves between memory, scalars and vectors. No address needs more alignment than
 * its element's. A masked load gives 0 in the other lanes, and never touches their memory. */
#pragma once

#include "instructions.h"
#include "sizes.h"

GK_INLINE vi32 iota_i32(void) { return (vi32){GK_EACH_LANE(GK_PLUS, 0)}; }

GK_INLINE vbool first_lanes(int64_t count) {
    return iota_i32() < (int32_t)gk_max(gk_min(count, GK_LANES), 0);
}

GK_INLINE int any_lane(vbool mask) { return gk_lane_bits(mask) != 0; }
GK_INLINE int all_lanes(vbool mask) { return gk_lane_bits(mask) == (1u << GK_LANES) - 1; }

#define GK_DEFINE_SPLAT(S, NUMBER) \
    GK_INLINE v##S splat_##S(NUMBER value) { return (v##S){GK_EACH_LANE(GK_SAME, value)}; }

/* For a dtype whose lanes are its elements. */
#define GK_DEFINE_MOVES(S)                                                                  \
    typedef v##S gk_unaligned_##S __attribute__((aligned(sizeof(gk_##S)), may_alias));      \
    GK_INLINE v##S load_##S(const gk_##S *from) { return *(const gk_unaligned_##S *)from; } \
    GK_INLINE void store_##S(gk_##S *to, v##S v) { *(gk_unaligned_##S *)to = v; }           \
    GK_INLINE v##S broadcast_##S(const gk_##S *from) { return splat_##S(*from); }           \
    GK_INLINE gk_##S lane_##S(v##S v, int lane) { return v[lane]; }

#define GK_DEFINE_MASKED_WORDS(S)                                     \
    GK_INLINE v##S load_masked_##S(const gk_##S *from, vbool mask) {  \
        return (v##S)gk_load_lanes((const float *)from, mask);        \
    }                                                                 \
    GK_INLINE void store_masked_##S(gk_##S *to, v##S v, vbool mask) { \
        gk_store_lanes((float *)to, (vf32)v, mask);                   \
    }

/* For elements of any size, through a whole vector on the stack. */
#define GK_DEFINE_MASKED(S)                                              \
    GK_INLINE v##S load_masked_##S(const gk_##S *from, vbool mask) {     \
        if (all_lanes(mask)) return load_##S(from);                      \
        gk_##S staged[GK_LANES] = {0};                                   \
        for (unsigned left = gk_lane_bits(mask); left; left &= left - 1) \
            staged[__builtin_ctz(left)] = from[__builtin_ctz(left)];     \
        return load_##S(staged);                                         \
    }                                                                    \
    GK_INLINE void store_masked_##S(gk_##S *to, v##S v, vbool mask) {    \
        if (all_lanes(mask)) {                                           \
            store_##S(to, v);                                            \
            return;                                                      \
        }                                                                \
        gk_##S staged[GK_LANES];                                         \
        store_##S(staged, v);                                            \
        for (unsigned left = gk_lane_bits(mask); left; left &= left - 1) \
            to[__builtin_ctz(left)] = staged[__builtin_ctz(left)];       \
    }

/* For a dtype that is stored as a PACKED vector, and has gk_pack_S and gk_unpack_S. */
#define GK_DEFINE_PACKED_MOVES(S, PACKED)                                                      \
    typedef PACKED gk_unaligned_##S __attribute__((aligned(sizeof(gk_##S)), may_alias));       \
    GK_INLINE v##S load_##S(const gk_##S *from) {                                              \
        return gk_unpack_##S(*(const gk_unaligned_##S *)from);                                 \
    }                                                                                          \
    GK_INLINE void store_##S(gk_##S *to, v##S v) { *(gk_unaligned_##S *)to = gk_pack_##S(v); } \
    GK_INLINE v##S broadcast_##S(const gk_##S *from) {                                         \
        return gk_unpack_##S((PACKED){0} + *from);                                             \
    }                                                                                          \
    GK_INLINE gk_##S lane_##S(v##S v, int lane) { return gk_pack_##S(v)[lane]; }
