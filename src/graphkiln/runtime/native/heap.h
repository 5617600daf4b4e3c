/* One call's allocator. Released blocks stay on free lists, so that a steady run takes no page
 * faults, but never more than twice what has been in use at once. Not thread-safe. */
#ifndef GK_HEAP_H
#define GK_HEAP_H

#include <stdint.h>

#define GK_SIZE_CLASSES 256

typedef struct gk_block gk_block;

/* All zeros is an empty heap. */
typedef struct gk_heap {
    int64_t limit;  /* on `asked` */
    int64_t asked;  /* the bytes asked for and not released */
    int64_t wanted; /* what `asked` would have become at the last refusal */
    int64_t live_capacity, peak_capacity, free_capacity;
    gk_block *live;
    gk_block *free_lists[GK_SIZE_CLASSES];
} gk_heap;

void *gk_heap_allocate(gk_heap *heap, int64_t bytes);
void gk_heap_release(gk_heap *heap, void *data);
void gk_heap_release_all(gk_heap *heap);
void gk_heap_destroy(gk_heap *heap);

#endif
