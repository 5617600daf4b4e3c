/* Uses two exported models from several threads, and makes every mistake. It is both C and C++.
 * Each refusal is printed as "NAME STATUS MESSAGE". */
#include <assert.h>
#include <dirent.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kiln_lookup.h"
#include "kiln_sums.h"

enum { ROWS = 300, WIDTH = 256, CALLERS = 4 };

static kiln_lookup *lookup;
static kiln_sums *sums;

static kiln_tensor tensor(void *data, size_t bytes, kiln_dtype dtype, int rank, int64_t a, int64_t b) {
    kiln_tensor result = {data, bytes, dtype, rank, {a, b}};
    return result;
}

static void *keep_calling(void *argument) {
    int64_t caller = (intptr_t)argument;
    float *x = (float *)malloc(sizeof(float) * ROWS * WIDTH);
    for (int k = 0; k < ROWS * WIDTH; k++) x[k] = caller;
    for (int rows = 0; rows < ROWS; rows += 23) {
        kiln_tensor input = tensor(x, sizeof(float) * ROWS * WIDTH, KILN_FLOAT32, 2, rows, WIDTH);
        kiln_tensor output = tensor(NULL, 0, 0, 0, 0, 0);
        assert(kiln_sums_run(sums, &input, 1, &output, 1, NULL) == KILN_OK);
        assert(output.rank == 2 && output.shape[0] == rows && output.bytes == 4u * rows * WIDTH);
        for (int k = 0; k < rows * WIDTH; k++)
            assert(((float *)output.data)[k] == caller * WIDTH * (k % WIDTH));
        free(output.data);

        /* A thread's message is its own. */
        input.shape[1] = caller;
        assert(kiln_sums_run(sums, &input, 1, &output, 1, NULL) == KILN_INPUT_ERROR);
        char shape[32];
        snprintf(shape, sizeof shape, "(%d, %d)", rows, (int)caller);
        assert(strstr(kiln_sums_last_error(), shape));
    }
    free(x);
    return NULL;
}

static int count_threads(void) {
    int count = 0;
    DIR *folder = opendir("/proc/self/task");
    for (struct dirent *entry; (entry = readdir(folder));) count += entry->d_name[0] != '.';
    closedir(folder);
    return count;
}

static void report(const char *name, kiln_status status) {
    printf("%s %d %s\n", name, (int)status, kiln_lookup_last_error());
}

static int64_t ids[8];
static float offsets[8], found[8];
static kiln_tensor in[2], out[2];

static void start_again(void) {
    for (int k = 0; k < 8; k++) ids[k] = k % 4, offsets[k] = 0;
    in[0] = tensor(ids, sizeof ids, KILN_INT64, 1, 3, 0);
    in[1] = tensor(offsets, sizeof offsets, KILN_FLOAT32, 1, 3, 0);
    out[0] = tensor(found, sizeof found, 0, 0, 0, 0);
    out[1] = tensor(NULL, 0, 0, 0, 0, 0);
}

/* After each mistake, the model must still work. */
static void run_lookup(void) {
    start_again();
    assert(kiln_lookup_run(lookup, in, 2, out, 2, NULL) == KILN_OK);
    assert(found[1] == 11 && found[2] == 22 && out[0].bytes == sizeof found);
    assert(out[1].dtype == KILN_INT64 && out[1].shape[1] == 2 && ((int64_t *)out[1].data)[1] == 2);
    free(out[1].data);
    start_again();
}

#define MISTAKE(name, change) \
    (change, report(name, kiln_lookup_run(lookup, in, 2, out, 2, NULL)), run_lookup())

int main(void) {
    kiln_options options = {3, 0};
    report("no-weights", kiln_lookup_open("absent", NULL, &lookup));
    report("other-weights", kiln_lookup_open("kiln_sums.weights", NULL, &lookup));
    report("cut-weights", kiln_lookup_open("cut.weights", NULL, &lookup));
    report("folder", kiln_lookup_open(".", NULL, &lookup));
    report("no-path", kiln_lookup_open(NULL, NULL, &lookup));
    options.threads = -1;
    report("threads", kiln_lookup_open("kiln_lookup.weights", &options, &lookup));
    report("not-open", kiln_lookup_run(lookup, in, 2, out, 2, NULL));
    options.threads = 3, options.max_memory_bytes = 8;
    assert(kiln_lookup_open("kiln_lookup.weights", &options, &lookup) == KILN_OK);
    start_again();
    report("memory", kiln_lookup_run(lookup, in, 2, out, 2, NULL));
    kiln_lookup_close(lookup);

    options.max_memory_bytes = 0;
    assert(kiln_lookup_open("kiln_lookup.weights", &options, &lookup) == KILN_OK);
    assert(kiln_sums_open("kiln_sums.weights", &options, &sums) == KILN_OK);
    size_t count;
    const kiln_spec *takes = kiln_lookup_inputs(&count);
    assert(count == 2 && takes[0].shape[0] == -1 && !strcmp(takes[1].size_names[0], "count"));
    printf("name 0 %s\n", takes[0].name);

    run_lookup();
    int64_t small[1];
    report("count", kiln_lookup_run(lookup, in, 1, out, 2, NULL));
    MISTAKE("dtype", in[0].dtype = KILN_INT32);
    MISTAKE("rank", in[0].rank = 99);
    MISTAKE("negative", in[0].shape[0] = -3);
    MISTAKE("disagree", in[1].shape[0] = 4);
    MISTAKE("check", in[0].shape[0] = in[1].shape[0] = 7);
    MISTAKE("null", in[1].data = NULL);
    MISTAKE("short", in[0].bytes = 16);
    MISTAKE("misaligned", in[1].data = (char *)offsets + 1);
    MISTAKE("index", ids[2] = 4);
    MISTAKE("small", out[0].bytes = 8);
    MISTAKE("small-for-data", (out[1].data = small, out[1].bytes = sizeof small));
    MISTAKE("overlap", out[0].data = offsets + 2);

    keep_calling((void *)1);
    printf("workers 0 %d\n", count_threads() - 1);
    pthread_t callers[CALLERS];
    for (intptr_t k = 0; k < CALLERS; k++) pthread_create(&callers[k], NULL, keep_calling, (void *)k);
    for (int k = 0; k < CALLERS; k++) pthread_join(callers[k], NULL);
    kiln_lookup_close(lookup);
    kiln_sums_close(sums);
    kiln_sums_close(NULL);
    return 0;
}
