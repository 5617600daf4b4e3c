/* Shows AddressSanitizer the edges of every buffer. sanitizer.py has it included before each source.
 *
 * Buffers share the arena's bytes over time, so a fixed gap behind one would lie inside another.
 * Tasks therefore run one at a time, and all of the arena is poisoned but the buffers of the one
 * that runs, to the byte. */
#if __has_include("driver.h")
#include <sanitizer/asan_interface.h>

#include "driver.h"

/* The sanitizer does not look into masked moves. */
#define GUARD_LOAD(from, zero, chosen)                                           \
    ({                                                                           \
        __auto_type guard_v = zero;                                              \
        for (int lane = 0; lane < GK_LANES; lane++)                              \
            if (chosen) guard_v[lane] = ((const __typeof__(guard_v[0]) *)(from))[lane]; \
        guard_v;                                                                 \
    })
#define GUARD_STORE(to, v, chosen)              \
    for (int lane = 0; lane < GK_LANES; lane++) \
        if (chosen) __builtin_memcpy((char *)(to) + lane * sizeof((v)[0]), \
                                     (__typeof__((v)[0])[]){(v)[lane]}, sizeof((v)[0]))
#define __builtin_ia32_loaddquqi128_mask __builtin_ia32_loadups512_mask
#define __builtin_ia32_loaddquhi256_mask __builtin_ia32_loadups512_mask
#define __builtin_ia32_loaddqudi512_mask __builtin_ia32_loadups512_mask
#define __builtin_ia32_storedquqi128_mask __builtin_ia32_storeups512_mask
#define __builtin_ia32_storedquhi256_mask __builtin_ia32_storeups512_mask
#define __builtin_ia32_storedqudi512_mask __builtin_ia32_storeups512_mask
#define __builtin_ia32_loadups512_mask(from, zero, bits) GUARD_LOAD(from, zero, (bits) >> lane & 1)
#define __builtin_ia32_storeups512_mask(to, v, bits) GUARD_STORE(to, v, (bits) >> lane & 1)
#define __builtin_ia32_maskloadps256(from, mask) GUARD_LOAD(from, (vf32){0}, (mask)[lane])
#define __builtin_ia32_maskstoreps256(to, mask, v) GUARD_STORE(to, v, (mask)[lane])

#define GUARD_GAP 1024

int posix_memalign(void **block, size_t alignment, size_t bytes);

static const gk_services *guard_runtime;
static gk_kernel *guard_kernel;
static int64_t guard_scratch_bytes;

/* Blocks of their own, in place of the runtime's size classes. */
static inline void *guard_allocate(gk_call *call, int64_t bytes) {
    void *block = guard_runtime->allocate(call, bytes);
    if (!block) return 0;
    guard_runtime->release(call, block);
    if (posix_memalign(&block, GK_ALIGNMENT, bytes)) return 0;
    if (!bytes) ASAN_POISON_MEMORY_REGION(block, 1);
    return __builtin_memset(block, 0xff, bytes);
}

static inline void guard_release(gk_call *call, void *block) { __builtin_free(block); }

static inline void guard_call(gk_call *call) {
    static const gk_services services = {guard_allocate, guard_release};
    if (call->services != &services) guard_runtime = call->services;
    call->services = &services;
}

/* Moves weights from the mapped file to a block of their own. */
static inline void guard_weights(gk_word *word, void **copy, int64_t bytes) {
    if (!*copy && !posix_memalign(copy, GK_ALIGNMENT, bytes))
        __builtin_memcpy(*copy, word->pointer, bytes);
    word->pointer = *copy;
}

static inline void guard_tile(gk_work *work, int64_t tile) {
    char *start = work->scratch, *own = start + GUARD_GAP;
    if (work->previous < 0) __builtin_memset(own, 0xff, guard_scratch_bytes);
    ASAN_POISON_MEMORY_REGION(start, GUARD_GAP);
    ASAN_POISON_MEMORY_REGION(own + guard_scratch_bytes, GUARD_GAP);
    work->scratch = own;
    guard_kernel(work, tile);
    work->scratch = start;
    ASAN_UNPOISON_MEMORY_REGION(start, guard_scratch_bytes + 2 * GUARD_GAP);
}

/* For each task, `scratch` has its bytes, and `uses` a row that marks its slots. */
static inline gk_status guard_stage(const int64_t *scratch, const char *uses, gk_call *call,
                                    const gk_stage *stage, const gk_slot *slots, int count,
                                    int64_t most_scratch) {
    gk_word *frame = call->frame, arena;
    int64_t top = 0;
    for (const gk_slot *slot = slots; slot < slots + count; slot++) {
        int64_t offset = 0;
        for (int k = 0; k < slot->above_count; k++)
            offset = gk_max(offset, gk_slot_end(frame, &slots[slot->above[k]]));
        frame[slot->address].size = offset + GUARD_GAP;
        top = gk_max(top, gk_slot_end(frame, slot));
    }
    GK_TRY(gk_allocate(call, &arena, top += GUARD_GAP));
    for (const gk_slot *slot = slots; slot < slots + count; slot++)
        frame[slot->address].pointer = (char *)arena.pointer + frame[slot->address].size;
    gk_status status = GK_OK;
    for (int position = 0; position < stage->task_count && !status; position++) {
        ASAN_POISON_MEMORY_REGION(arena.pointer, top);
        for (int k = 0; k < count; k++)
            if (uses[position * count + k] == '1')
                ASAN_UNPOISON_MEMORY_REGION(frame[slots[k].address].pointer,
                                            frame[slots[k].bytes].size);
        gk_task task = stage->tasks[position];
        guard_kernel = task.kernel;
        guard_scratch_bytes = scratch[position];
        task.kernel = guard_tile;
        task.successor_count = task.predecessor_count = 0;
        if (guard_scratch_bytes > most_scratch) __builtin_trap();
        status = guard_runtime->run_stage(call, &(gk_stage){&task, 1},
                                          guard_scratch_bytes + 2 * GUARD_GAP);
    }
    gk_release(call, arena);
    return status;
}
#endif
