#include "pool.h"

#include <pthread.h>
#include <signal.h>
#include <string.h>

#define SLOTS 64
#define ASLEEP UINT32_MAX

/* A slot's `users`: two flags, then the number of workers inside. A caller takes only a slot with
 * no user at all, so it never waits for a worker that is slow to leave. */
enum { OWNED = 1, OPEN = 2, WORKER = 4 };

typedef struct slot {
    _Alignas(GK_APART) atomic_uint users;
    _Atomic pthread_t owner;
    gk_job job;
} slot;

static struct pool {
    _Alignas(GK_APART) _Atomic uint64_t open; /* a bit for each slot */
    _Alignas(GK_APART) atomic_int workers;
    atomic_bool hiring;
    /* By seat: ASLEEP, or else the number of seats for which the worker was last woken. */
    atomic_uint beds[GK_MAX_THREADS];
    slot slots[SLOTS];
} pool;

/* Each thread that is woken wakes two more, so that no one makes a system call for every core. */
void gk_pool_wake(int seats) {
    for (int seat = 1, woken = 0; seat < seats && woken < 2; seat++) {
        atomic_uint *bed = &pool.beds[seat];
        if (atomic_load(bed) == ASLEEP && atomic_exchange(bed, seats) == ASLEEP) {
            gk_futex_wake(bed);
            woken++;
        }
    }
}

static bool visit(slot *slot, int seat) {
    unsigned users = atomic_load(&slot->users);
    do {
        if (!(users & OPEN)) return false;
    } while (!atomic_compare_exchange_weak(&slot->users, &users, users + WORKER));
    bool worked = seat < slot->job.order.seats && gk_job_help(&slot->job, seat);
    atomic_fetch_sub(&slot->users, WORKER);
    return worked;
}

static bool visit_open_slots(int seat) {
    uint64_t open = atomic_load(&pool.open);
    for (int looks = 0; !open && looks < GK_LOOKS; looks++) {
        gk_pause();
        open = atomic_load(&pool.open);
    }
    bool worked = false;
    for (; open; open &= open - 1) worked |= visit(&pool.slots[__builtin_ctzll(open)], seat);
    return worked;
}

static void sleep_until_needed(int seat) {
    atomic_uint *bed = &pool.beds[seat];
    atomic_store(bed, ASLEEP);
    /* Whoever posted work before that store has not seen it. */
    if (!visit_open_slots(seat)) gk_futex_wait(bed, ASLEEP, NULL);
    unsigned seats = atomic_exchange(bed, 0);
    if (seats != ASLEEP) gk_pool_wake(seats);
}

static struct {
    atomic_bool claimed, known;
    cpu_set_t bound, all;
} masks;

void gk_unbind_workers(const void *bound, const void *all) {
    if (atomic_exchange(&masks.claimed, true)) return;
    memcpy(&masks.bound, bound, sizeof masks.bound);
    memcpy(&masks.all, all, sizeof masks.all);
    atomic_store(&masks.known, true);
}

/* Any other mask is the program's own choice. */
static void unbind(void) {
    cpu_set_t inherited;
    if (!atomic_load(&masks.known) || sched_getaffinity(0, sizeof inherited, &inherited)) return;
    if (CPU_EQUAL(&inherited, &masks.bound)) sched_setaffinity(0, sizeof masks.all, &masks.all);
}

static void *work(void *argument) {
    int seat = (intptr_t)argument;
    unbind();
    gk_swap_float_mode(GK_FLOAT_MODE);
    for (int64_t idle_since = 0;;) {
        if (visit_open_slots(seat)) {
            idle_since = 0;
        } else if (!gk_keep_waiting(&idle_since)) {
            sleep_until_needed(seat);
            idle_since = 0;
        }
    }
    return NULL;
}

/* A worker that cannot be started costs only speed, since others steal its share. */
static void hire(int workers) {
    if (atomic_load(&pool.workers) >= workers || atomic_exchange(&pool.hiring, true)) return;
    /* Workers inherit this mask, which leaves signals to the host's threads. SIGBUS comes from a
     * worker's own read of a file that was cut short. */
    sigset_t all, before;
    sigfillset(&all);
    sigdelset(&all, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (intptr_t seat = atomic_load(&pool.workers) + 1; seat <= workers; seat++) {
        pthread_t thread;
        if (pthread_create(&thread, NULL, work, (void *)seat)) break;
        pthread_setname_np(thread, "graphkiln");
        pthread_detach(thread);
        atomic_store(&pool.workers, seat);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    atomic_store(&pool.hiring, false);
}

static slot *take_slot(void) {
    for (slot *slot = pool.slots; slot < pool.slots + SLOTS; slot++) {
        unsigned users = atomic_load(&slot->users);
        if (!users && atomic_compare_exchange_strong(&slot->users, &users, OWNED)) return slot;
    }
    return NULL;
}

static void give_back(slot *slot) {
    atomic_store_explicit(&slot->owner, 0, memory_order_release);
    atomic_fetch_and(&slot->users, ~(OWNED | OPEN));
}

gk_status gk_pool_run(const gk_order *order, gk_fault *fault) {
    hire(order->seats - 1);
    slot *slot = take_slot();
    if (!slot) return gk_run_alone(order, fault);
    atomic_store_explicit(&slot->owner, pthread_self(), memory_order_release);
    if (!gk_job_prepare(&slot->job, order)) {
        give_back(slot);
        return GK_OUT_OF_MEMORY;
    }
    uint64_t bit = UINT64_C(1) << (slot - pool.slots);
    atomic_store(&slot->users, OWNED | OPEN);
    atomic_fetch_or(&pool.open, bit);
    gk_status status = gk_job_lead(&slot->job, fault);
    atomic_fetch_and(&pool.open, ~bit);
    give_back(slot);
    return status;
}

/* The child of a fork has none of the other threads, and the pool has no lock that they could have
 * held. It starts afresh, and forgets the memory of jobs that they were in the middle of. After a
 * fork in a signal handler, this thread may itself return to a job, whose workers are gone. */
static void start_afresh(void) {
    for (slot *slot = pool.slots; slot < pool.slots + SLOTS; slot++) {
        if (!atomic_load(&slot->users)) continue;
        if (atomic_load(&slot->owner) != pthread_self()) *slot = (struct slot){0};
        else if (atomic_exchange(&slot->users, OWNED) & OPEN) gk_job_abandon(&slot->job);
    }
    for (int seat = 0; seat < GK_MAX_THREADS; seat++) atomic_store(&pool.beds[seat], 0);
    atomic_store(&pool.open, 0);
    atomic_store(&pool.workers, 0);
    atomic_store(&pool.hiring, false);
}

/* What pthread_atfork calls. That function itself is only in the static part of glibc. */
extern int __register_atfork(void (*prepare)(void), void (*parent)(void), void (*child)(void),
                             void *library);

__attribute__((constructor)) static void watch_for_forks(void) {
    __register_atfork(NULL, NULL, start_afresh, NULL);
}
