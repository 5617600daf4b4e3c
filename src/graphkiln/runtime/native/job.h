/* One execution of a stage, shared out among threads. Each has a seat; the caller's is 0.
 *
 * The caller returns as soon as the last tile is done, while workers may still be looking for
 * work. So a thread reads the stage, the frame and the scratch only while it holds a tile or a
 * ready task, which keeps the stage from ending. All else that it reads belongs to the job. */
#ifndef GK_JOB_H
#define GK_JOB_H

#include "watch.h"

typedef struct gk_order {
    gk_stage stage;
    const gk_word *frame;
    char *scratch;
    int64_t scratch_stride; /* from one seat's to the next */
    int seats;
    gk_watch *watch; /* for seat 0 only */
    gk_observer *observer;
    int64_t stages_before;
} gk_order;

typedef struct gk_progress gk_progress;
typedef struct gk_seat gk_seat;

/* Fields are grouped by who writes them and when. All zeros is a job that has never been used. */
typedef struct gk_job {
    _Alignas(GK_APART) gk_order order;
    int64_t *tiles;          /* by task */
    gk_progress *progress;   /* by task */
    _Atomic uint64_t *board; /* the tasks that are open to all */
    char *seats;
    int64_t seat_stride, bank_words;
    void *memory; /* holds the four arrays above, and is kept for the next stage */
    int64_t capacity;

    _Alignas(GK_APART) _Atomic gk_status status;
    atomic_uint caller_asleep;
    atomic_int last_tasks; /* the unfinished ones among those with no successor */
    gk_fault fault;
} gk_job;

/* Runs the stage in order on the calling thread. */
gk_status gk_run_alone(const gk_order *order, gk_fault *fault);

/* False when out of memory. No other thread may be in the job. */
bool gk_job_prepare(gk_job *job, const gk_order *order);

/* The caller's part. Returns when every task has finished. */
gk_status gk_job_lead(gk_job *job, gk_fault *fault);

/* For the child of a fork: has the caller skip what is left, and give GK_START_AGAIN. */
void gk_job_abandon(gk_job *job);

/* Works until the job has been without work for GK_LOOKS looks. False if there was none at all. */
bool gk_job_help(gk_job *job, int seat);

#endif
