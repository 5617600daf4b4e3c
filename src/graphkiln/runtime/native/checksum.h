/* Reading weights from their file through small buffers, and checking them on the way. */
#ifndef GK_CHECKSUM_H
#define GK_CHECKSUM_H

#include "caller.h"

/* GK_BAD_WEIGHTS if they cannot be read or have another CRC. Fills `copy`, unless that is NULL. */
gk_status gk_verify(const gk_section *weights, char *copy, int threads, gk_caller *caller);

#endif
