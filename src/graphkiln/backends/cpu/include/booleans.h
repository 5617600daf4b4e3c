/* bool: a byte in memory, where anything but 0 is true, and a lane mask in registers. */
#pragma once

#include "moves.h"

GK_INLINE vbool gk_unpack_bool(vu8 bytes) { return GK_CONVERT(bytes, vi32) != 0; }
GK_INLINE vu8 gk_pack_bool(vbool x) { return GK_CONVERT(x, vu8) & 1; }
GK_INLINE vbool splat_bool(int value) { return splat_i32(value ? -1 : 0); }

GK_DEFINE_PACKED_MOVES(bool, vu8)
GK_DEFINE_MASKED(bool)

GK_BINARY(and, bool, a & b)
GK_BINARY(or, bool, a | b)
GK_BINARY(xor, bool, a ^ b)
GK_UNARY(not, bool, ~x)
GK_BINARY(eq, bool, ~(a ^ b))
GK_BINARY(ne, bool, a ^ b)
GK_BINARY(lt, bool, ~a & b)
GK_BINARY(le, bool, ~a | b)
GK_BINARY(max, bool, a | b)
GK_BINARY(min, bool, a & b)
GK_UNARY(across_max, bool, splat_bool(any_lane(x)))
GK_UNARY(across_min, bool, splat_bool(all_lanes(x)))
GK_INLINE vbool where_bool(vbool mask, vbool a, vbool b) { return where_i32(mask, a, b); }
