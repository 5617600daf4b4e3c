/* Runs a model under Callgrind, which then writes the costs of each launch on their own. */
#include <stdio.h>

#include "runtime.h"

/* Callgrind's client requests. */
enum { DUMP = 'C' << 24 | 'T' << 16, ZERO, TOGGLE, DUMP_AS, START, STOP };

/* Valgrind takes these rotations, which change nothing, and the instruction after them as a call. */
static inline void ask(uint64_t request, const void *argument) {
    volatile uint64_t words[6] = {request, (uintptr_t)argument};
#if defined(__x86_64__)
    uint64_t answer = 0;
    __asm__ volatile("rolq $3, %%rdi; rolq $13, %%rdi; rolq $61, %%rdi; rolq $51, %%rdi;"
                     "xchgq %%rbx, %%rbx"
                     : "+d"(answer)
                     : "a"(words)
                     : "cc", "memory");
#else
    register uint64_t answer __asm__("x3") = 0;
    register volatile uint64_t *address __asm__("x4") = words;
    __asm__ volatile("ror x12, x12, #3; ror x12, x12, #13; ror x12, x12, #51; ror x12, x12, #61;"
                     "orr x10, x10, x10"
                     : "+r"(answer)
                     : "r"(address)
                     : "cc", "memory");
#endif
}

static char label[64];

static void begin(gk_observer *self, gk_event *event) {
    snprintf(label, sizeof label, "launch %ld %ld", (long)event->kernel, (long)event->stage);
    ask(ZERO, NULL);
}

static void end(gk_observer *self, gk_event *event) { ask(DUMP_AS, label); }

/* The request is for one thread. Both runs start here, so that no interpreter comes between them
 * and empties the caches. */
GK_PUBLIC gk_status gk_replay(__typeof__(gk_run) *run, gk_request *request, int warm_up) {
    gk_reply reply;
    ask(START, NULL);
    if (warm_up) run(request, &reply);
    request->observer = &(gk_observer){begin, end};
    gk_status status = run(request, &reply);
    ask(STOP, NULL);
    return status;
}
