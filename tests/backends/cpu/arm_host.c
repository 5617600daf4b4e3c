/* The smallest runtime for a model with one input and one output, for aarch64 with no C library.
 * Standard input has three byte counts, the weights and the input; the output is written back. */
#include <stddef.h>

#include "abi.h"

enum { READ = 63, WRITE = 64, EXIT = 93 };

extern const gk_model gk_model_entry;

static long system_call(long number, long a, long b, long c) {
    register long x8 __asm__("x8") = number, x0 __asm__("x0") = a;
    register long x1 __asm__("x1") = b, x2 __asm__("x2") = c;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2) : "memory");
    return x0;
}

static void *move_all(long direction, void *data, long bytes) {
    for (char *at = data, *end = at + bytes; at < end;) {
        long moved = system_call(direction, direction == WRITE, (long)at, end - at);
        if (moved <= 0) system_call(EXIT, 100, 0, 0);
        at += moved;
    }
    return data;
}

void *memmove(void *to, const void *from, size_t bytes) {
    volatile char *target = to;
    for (size_t k = 0; k < bytes; k++) {
        size_t at = to < from ? k : bytes - 1 - k;
        target[at] = ((const char *)from)[at];
    }
    return to;
}

void *memcpy(void *to, const void *from, size_t bytes) { return memmove(to, from, bytes); }

void *memset(void *to, int value, size_t bytes) {
    while (bytes) ((volatile char *)to)[--bytes] = value;
    return to;
}

static void *allocate(gk_call *call, int64_t bytes) {
    static _Alignas(GK_ALIGNMENT) char heap[1 << 26];
    static int64_t used;
    void *block = heap + used;
    used += (bytes + GK_ALIGNMENT) & -GK_ALIGNMENT;
    return used <= sizeof heap ? block : NULL;
}

static void release(gk_call *call, void *block) {}

static gk_status run_stage(gk_call *call, const gk_stage *stage, int64_t scratch_bytes) {
    void *scratch = allocate(call, scratch_bytes);
    for (const gk_task *task = stage->tasks; task < stage->tasks + stage->task_count; task++)
        for (int64_t tile = 0; tile < call->frame[task->tiles].size; tile++)
            task->kernel(&(gk_work){call->frame, task->slots, scratch, tile - 1}, tile);
    return GK_OK;
}

void _start(void) {
    static const gk_services services = {allocate, release, run_stage};
    int64_t bytes[3], shape[64];
    move_all(READ, bytes, sizeof bytes);
    void *weights = move_all(READ, allocate(NULL, bytes[0]), bytes[0]);
    void *input = move_all(READ, allocate(NULL, bytes[1]), bytes[1]);
    void *output = allocate(NULL, bytes[2]);
    gk_word *frame = allocate(NULL, gk_model_entry.frame_words * sizeof(gk_word));
    gk_call call = {&services, weights, NULL, &input, &output, shape, frame};
    gk_status status = gk_model_entry.run(&call);
    move_all(WRITE, output, bytes[2]);
    system_call(EXIT, status, 0, 0);
}
