/* Clocks, waiting and the floating-point mode, for Linux on x86-64 and AArch64. */
#ifndef GK_PLATFORM_H
#define GK_PLATFORM_H

#include <linux/futex.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* Padding against false sharing: two cache lines, as Intel's prefetcher moves them in pairs. */
#define GK_CACHE_PAIR 128

static inline int64_t gk_round_up(int64_t value, int64_t step) {
    return (value + step - 1) / step * step;
}

static inline int64_t gk_nanoseconds(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static inline void gk_futex_wait(atomic_uint *word, unsigned value, const struct timespec *limit) {
    syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, value, limit, NULL, 0);
}

static inline void gk_futex_wake(atomic_uint *word) {
    syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, 1, NULL, NULL, 0);
}

#if defined(__x86_64__)
/* Round to nearest, no traps, flush to zero, denormals are zero. */
#define GK_FLOAT_MODE 0x9fc0

static inline void gk_pause(void) { __builtin_ia32_pause(); }

/* Processors that lack this instruction treat it as a no-op. */
static inline void gk_prefetch_to_write(const void *address) {
    __asm__("prefetchw (%0)" : : "r"(address));
}

static inline uint64_t gk_swap_float_mode(uint64_t mode) {
    uint32_t old, new = (uint32_t)mode;
    __asm__ volatile("stmxcsr %0; ldmxcsr %1" : "=m"(old) : "m"(new) : "memory");
    return old;
}
#else
/* The status register in the upper half, the control register in the lower: flush to zero. */
#define GK_FLOAT_MODE (1 << 24)

static inline void gk_pause(void) { __asm__ volatile("isb"); }

static inline void gk_prefetch_to_write(const void *address) { __builtin_prefetch(address, 1); }

static inline uint64_t gk_swap_float_mode(uint64_t mode) {
    uint64_t control, status;
    __asm__ volatile("mrs %0, fpcr; mrs %1, fpsr" : "=r"(control), "=r"(status) : : "memory");
    __asm__ volatile("msr fpcr, %0; msr fpsr, %1"
                     :
                     : "r"(mode & UINT32_MAX), "r"(mode >> 32)
                     : "memory");
    return status << 32 | control;
}
#endif

/* Polls for work between two calls of gk_keep_waiting: a few microseconds' worth. */
#define GK_SPIN_POLLS 128

/* Whether a thread that has been idle since `*since` (0 at first) should go on polling rather than
 * sleep. It soon begins to yield, since the thread that it waits for may need this core. */
static inline bool gk_keep_waiting(int64_t *since) {
    enum { SPIN_NANOSECONDS = 50 * 1000, YIELD_NANOSECONDS = 1000 * 1000 };
    int64_t now = gk_nanoseconds(CLOCK_MONOTONIC);
    if (!*since) *since = now;
    if (now - *since > YIELD_NANOSECONDS) return false;
    if (now - *since > SPIN_NANOSECONDS) sched_yield();
    return true;
}

#endif
