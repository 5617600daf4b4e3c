/* What the generated probes share. */
#include <stdbool.h> /* its macro `bool` must not disturb the headers */
#include <sys/mman.h>

#include "vector.h"

#define PROBE(name) static void name(int64_t n, const void *const *in, void *result)

typedef void probe(int64_t n, const void *const *in, void *result);
extern probe *const probes[];

/* An address with writable memory below it, and none from there on. */
__attribute__((noinline)) static char *fence(void) {
    enum { SIZE = 1 << 16 };
    static char *below;
    if (!below) {
        below = mmap(0, 2 * SIZE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        mmap(below, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    }
    return below + SIZE;
}

static void flip(const float *from, float *to) {
    vf32 rows[GK_LANES];
    for (int row = 0; row < GK_LANES; row++) rows[row] = load_f32(from + row * GK_LANES);
    transpose_f32(rows);
    for (int row = 0; row < GK_LANES; row++) store_f32(to + row * GK_LANES, rows[row]);
}

__attribute__((visibility("default"))) void run_probe(int number, int64_t n, const void *const *in,
                                                      void *result) {
    probes[number](n, in, result);
}
