/* The process's worker threads. Worker k only ever takes seat k, in any job with that many seats,
 * so it meets the same part of the data from task to task and from call to call. */
#ifndef GK_POOL_H
#define GK_POOL_H

#include "job.h"

/* Runs a stage on the caller and on whichever workers have time for it. */
gk_status gk_pool_run(const gk_order *order, gk_fault *fault);

/* Wakes those workers for this many seats that are asleep. No system call when none is. */
void gk_pool_wake(int seats);

#endif
