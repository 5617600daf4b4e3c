/* The process's thread pool. Worker k is always thread k, in any job that has that many threads,
 * so it works on the same part of the data from task to task and from call to call. */
#ifndef GK_POOL_H
#define GK_POOL_H

#include "job.h"

/* Runs a stage on the caller and on whichever workers have time for it. */
gk_status gk_pool_run(const gk_job_spec *spec, gk_fault *fault);

/* Wakes the sleeping workers among the first `threads`. Makes no system call if none sleeps. */
void gk_pool_wake(int threads);

#endif
