/* The runtime calls kernels with denormals flushed to zero, since some processors take a hundred
 * times as long over them. Only products may do that. Every other kernel starts with
 * GK_KEEP_DENORMALS, which lasts until its function returns. */
#pragma once

#include "lanes.h"

/* No operation can move across this, since every value comes from memory and goes there. */
GK_INLINE int gk_flush_denormals(int flush) {
#ifdef __aarch64__
    __asm__ volatile("msr fpcr, %0" : : "r"((uint64_t)flush << 24) : "memory");
#else
    static const uint32_t modes[] = {0x1f80, 0x9fc0};
    __asm__ volatile("ldmxcsr %0" : : "m"(modes[flush]) : "memory");
#endif
    return flush;
}

GK_INLINE void gk_flush_again(int *mode) { gk_flush_denormals(1); }

#define GK_KEEP_DENORMALS \
    int gk_mode __attribute__((cleanup(gk_flush_again), unused)) = gk_flush_denormals(0)
