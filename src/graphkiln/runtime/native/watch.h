/* The calling thread's tie to its host while it runs a model. */
#ifndef GK_WATCH_H
#define GK_WATCH_H

#include "platform.h"
#include "runtime.h"

#define GK_WATCH_NANOSECONDS (100 * 1000 * 1000)

typedef struct gk_watch {
    const gk_host *host;
    void *left;
    uint64_t host_float_mode;
    bool interruptible, interrupted;
    int64_t next_look;
} gk_watch;

static inline void gk_leave_host(gk_watch *watch) {
    if (watch->host) watch->left = watch->host->leave();
    watch->host_float_mode = gk_swap_float_mode(GK_FLOAT_MODE);
    if (watch->interruptible)
        watch->next_look = gk_nanoseconds(CLOCK_MONOTONIC_COARSE) + GK_WATCH_NANOSECONDS;
}

static inline void gk_enter_host(gk_watch *watch) {
    gk_swap_float_mode(watch->host_float_mode);
    if (watch->host) watch->host->enter(watch->left);
}

/* Cheap enough to ask before every tile: the coarse clock is a read from memory. */
static inline bool gk_interrupted(gk_watch *watch) {
    if (watch->interruptible && gk_nanoseconds(CLOCK_MONOTONIC_COARSE) >= watch->next_look) {
        gk_enter_host(watch);
        watch->interrupted = watch->host->interrupted();
        watch->interruptible = !watch->interrupted;
        gk_leave_host(watch);
    }
    return watch->interrupted;
}

#endif
