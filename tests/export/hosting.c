/* hosting ROWS LIMIT [COMMAND]: runs a model, then the shell command, then the model again. */
#include <stdio.h>
#include <stdlib.h>

#include "kiln_model.h"

static long peak_bytes(void) {
    long kibibytes = 0;
    FILE *status = fopen("/proc/self/status", "r");
    for (char line[256]; fgets(line, sizeof line, status);) sscanf(line, "VmHWM: %ld", &kibibytes);
    fclose(status);
    return kibibytes << 10;
}

static void run(const kiln_model *model, int64_t rows) {
    int64_t id = 1, shape[] = {rows, 1021};
    kiln_tensor inputs[] = {{&id, 8, KILN_INT64, 1, {1}}, {shape, 16, KILN_INT64, 1, {2}}}, y = {0};
    long before = peak_bytes();
    kiln_status status = kiln_model_run(model, inputs, 2, &y, 1, NULL);
    double sum = 0;
    for (size_t k = 0; k < y.bytes / sizeof(float); k++) sum += ((float *)y.data)[k];
    if (status) printf("%d %s\n", status, kiln_model_last_error());
    else printf("0 %.0f %ld\n", sum, peak_bytes() - before);
    free(y.data);
}

int main(int count, char **arguments) {
    kiln_model *model;
    kiln_options options = {.max_memory_bytes = atol(arguments[2])};
    kiln_status status = kiln_model_open("kiln_model.weights", &options, &model);
    if (status) return printf("%d %s\n", status, kiln_model_last_error()) < 0;
    run(model, atol(arguments[1]));
    if (count > 3 && !system(arguments[3])) run(model, atol(arguments[1]));
    kiln_model_close(model);
    return 0;
}
