/* Mapped files that survive being cut short. Where a read would end the process with SIGBUS, the
 * whole mapping turns into zeros and is marked as lost. */
#ifndef GK_MAPPING_H
#define GK_MAPPING_H

#include "platform.h"

typedef struct gk_mapping {
    _Atomic(char *) start;
    _Atomic int64_t bytes;
    atomic_bool lost, taken;
    struct gk_mapping *next;
} gk_mapping;

/* The file's first bytes, read-only. NULL when out of memory. */
gk_mapping *gk_map(int descriptor, int64_t bytes);
void gk_unmap(gk_mapping *mapping);

/* Between these two, this thread and the workers may read any mapping. The second takes the result
 * of the first. */
bool gk_begin_reading(void);
void gk_end_reading(bool was_blocked);

#endif
