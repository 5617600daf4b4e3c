/* One execution of a stage, shared among threads by work stealing. The caller is thread 0.
 *
 * The caller returns as soon as the last tile is done, while workers may still be looking for
 * work. So a thread reads the stage, the frame and the scratch only while it holds a tile or a
 * ready task, which keeps the stage from ending. All else that it reads belongs to the job. */
#ifndef GK_JOB_H
#define GK_JOB_H

#include "caller.h"

/* What to run, and with what. */
typedef struct gk_job_spec {
    gk_stage stage;
    const gk_word *frame;
    char *scratch;
    int64_t scratch_stride; /* from one thread's to the next */
    int threads;
    gk_caller *caller; /* for thread 0 only */
    gk_observer *observer;
    int64_t stages_before;
} gk_job_spec;

typedef struct gk_progress gk_progress;
typedef struct gk_thread_state gk_thread_state;

/* Fields are grouped by who writes them and when. All zeros is a job that has never been used. */
typedef struct gk_job {
    _Alignas(GK_CACHE_PAIR) gk_job_spec spec;
    int64_t *tiles;          /* by task */
    gk_progress *progress;   /* by task */
    _Atomic uint64_t *ready; /* a bit set of the tasks that any thread may join */
    char *thread_states;
    int64_t state_stride, stripe_words;
    void *memory; /* holds the four arrays above, and is kept for the next stage */
    int64_t capacity;

    _Alignas(GK_CACHE_PAIR) _Atomic gk_status status;
    atomic_uint caller_asleep;
    atomic_int last_tasks; /* the unfinished ones among those with no successor */
    gk_fault fault;
} gk_job;

/* Runs the stage in order on the calling thread. */
gk_status gk_run_alone(const gk_job_spec *spec, gk_fault *fault);

/* False when out of memory. No other thread may be in the job. */
bool gk_job_prepare(gk_job *job, const gk_job_spec *spec);

/* The caller's part. Returns when every task has finished. */
gk_status gk_job_lead(gk_job *job, gk_fault *fault);

/* For the child of a fork: makes the caller skip what is left, and return GK_START_AGAIN. */
void gk_job_abandon(gk_job *job);

/* A worker's part. Returns after GK_SPIN_POLLS polls in a row find no work: false if none did. */
bool gk_job_help(gk_job *job, int thread);

#endif
