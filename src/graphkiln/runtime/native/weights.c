#include "weights.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "checksum.h"

/* Smaller weights are not worth sharing, and their runs are too brief for four system calls. */
#define SHARED_FROM_BYTES (1 << 20)
/* If the file changes under this many attempts in a row, runs use a private copy instead. */
#define ATTEMPTS_ON_THE_MAPPING 3
#define SECOND INT64_C(1000000000)

/* Types of file system. */
#define NFS 0x6969u
#define CIFS 0xff534d42u
#define SMB2 0xfe534d42u

static int64_t nanoseconds(struct timespec time) {
    return (uint64_t)time.tv_sec * SECOND + time.tv_nsec;
}

/* By a system call, since glibc had no function named fstat before 2.33. */
static struct stat status_of(const gk_weights *weights) {
    struct stat status = {0};
    syscall(SYS_fstat, weights->section.descriptor, &status);
    return status;
}

/* The time of the last write is not enough, since `cp -p` sets it. */
static uint64_t stamp_of(struct stat status) {
    uint64_t stamp = status.st_size;
    stamp = stamp * 0x9e3779b97f4a7c15 + nanoseconds(status.st_mtim);
    stamp = stamp * 0x9e3779b97f4a7c15 + nanoseconds(status.st_ctim);
    return stamp ? stamp : 1;
}

/* A write within the same tick of the file system's clock would leave the stamp as it is. */
static void wait_for_next_tick(struct timespec changed) {
    int64_t tick_end = nanoseconds(changed) + (changed.tv_nsec ? 0 : 2 * SECOND);
    for (;;) {
        int64_t now = gk_nanoseconds(CLOCK_REALTIME_COARSE);
        bool by_another_clock = nanoseconds(changed) - now > SECOND / 50;
        if (now > tick_end || by_another_clock) return;
        nanosleep(&(struct timespec){0, SECOND / 1000}, NULL);
    }
}

/* A process that has the file open for writing can change it with no new stamp: in a write that has
 * begun, or through a mapping. A read lease is refused just then, but only the owner may ask. */
static bool has_writer(int descriptor) {
    /* Opening the file while we hold the lease signals us. Unlike SIGIO, SIGURG is ignored. */
    if (syscall(SYS_fcntl, descriptor, F_SETSIG, SIGURG)) return false;
    if (!syscall(SYS_fcntl, descriptor, F_SETLEASE, F_RDLCK)) {
        syscall(SYS_fcntl, descriptor, F_SETLEASE, F_UNLCK);
        return false;
    }
    if (errno != EAGAIN) return false;
    /* File servers give the same answer when they merely grant no lease. */
    struct statfs system = {0};
    syscall(SYS_fstatfs, descriptor, &system);
    uint32_t type = system.f_type;
    return type != NFS && type != CIFS && type != SMB2;
}

static gk_status make_copy(gk_weights *weights, gk_caller *caller) {
    int64_t bytes = weights->section.size + 1; /* since no mapping is empty */
    char *copy = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (copy == MAP_FAILED) return GK_OUT_OF_MEMORY;
    gk_status status = gk_verify(&weights->section, copy, weights->threads, caller);
    char *none = NULL;
    if (status || !atomic_compare_exchange_strong(&weights->copy, &none, copy)) munmap(copy, bytes);
    return status;
}

static gk_status view_copy(gk_weights *weights, gk_caller *caller, gk_view *view) {
    gk_status status = weights->copy ? GK_OK : make_copy(weights, caller);
    *view = (gk_view){weights->copy, 0};
    return status;
}

gk_status gk_weights_view(gk_weights *weights, int attempt, gk_caller *caller, gk_view *view) {
    if (weights->copy) return view_copy(weights, caller, view);
    struct stat file = status_of(weights);
    uint64_t stamp = stamp_of(file);
    if (file.st_size < weights->mapping->bytes) return GK_BAD_WEIGHTS;
    if (stamp != weights->verified) {
        wait_for_next_tick(file.st_ctim);
        bool is_open = has_writer(weights->section.descriptor);
        gk_status status = gk_verify(&weights->section, NULL, weights->threads, caller);
        if (status) return status;
        if (is_open) return view_copy(weights, caller, view);
        weights->verified = stamp;
    }
    if (attempt >= ATTEMPTS_ON_THE_MAPPING || weights->mapping->lost)
        return view_copy(weights, caller, view);
    *view = (gk_view){weights->mapping->start + weights->section.offset, stamp};
    return GK_OK;
}

bool gk_weights_intact(const gk_weights *weights, const gk_view *view) {
    return !view->stamp || (stamp_of(status_of(weights)) == view->stamp && !weights->mapping->lost);
}

gk_status gk_weights_open(gk_weights *weights, gk_caller *caller) {
    const gk_section *section = &weights->section;
    if (section->size < SHARED_FROM_BYTES) return make_copy(weights, caller);
    /* No huge pages: they gave no measurable gain, and would make far more of an embedding table
     * resident than the rows that are read. */
    weights->mapping = gk_map(section->descriptor, section->offset + section->size);
    return weights->mapping ? gk_weights_view(weights, 0, caller, &(gk_view){0}) : GK_OUT_OF_MEMORY;
}

void gk_weights_close(gk_weights *weights) {
    if (weights->mapping) gk_unmap(weights->mapping);
    if (weights->copy) munmap(weights->copy, weights->section.size + 1);
}
