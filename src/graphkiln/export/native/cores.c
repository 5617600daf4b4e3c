/* How many threads can run at once, as graphkiln.targets.usable_cores has it. */
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "host.h"

/* Reads up to two numbers. "max" and a missing file give 0. */
static void read_numbers(const char *folder, const char *name, long numbers[2]) {
    char path[PATH_MAX + 32], line[64] = "", *rest;
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (file && !fgets(line, sizeof line, file)) *line = 0;
    if (file) fclose(file);
    numbers[0] = strtol(line, &rest, 10);
    numbers[1] = strtol(rest, NULL, 10);
}

/* The least of `cores` and the quotas on a control group and on those above it. */
static int within_quotas(int cores, const char *mount, const char *group) {
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s%s", mount, group);
    for (; strlen(folder) >= strlen(mount); *strrchr(folder, '/') = 0) {
        long quota[2], period[2];
        read_numbers(folder, "cpu.max", quota);
        if (!quota[1]) {
            read_numbers(folder, "cpu.cfs_quota_us", quota);
            read_numbers(folder, "cpu.cfs_period_us", period);
            quota[1] = period[0];
        }
        if (quota[0] > 0 && quota[1] > 0 && (quota[0] - 1) / quota[1] < cores)
            cores = (quota[0] - 1) / quota[1] + 1;
    }
    return cores;
}

int host_usable_cores(void) {
    cpu_set_t allowed;
    int cores = sched_getaffinity(0, sizeof allowed, &allowed) ? sysconf(_SC_NPROCESSORS_ONLN)
                                                               : CPU_COUNT(&allowed);
    FILE *groups = fopen("/proc/self/cgroup", "re");
    for (char line[PATH_MAX]; groups && fgets(line, sizeof line, groups);) {
        char *rest = line;
        strsep(&rest, ":");
        char *controllers = strsep(&rest, ":"), *group = strsep(&rest, "\n");
        if (!group) continue;
        if (!*controllers) cores = within_quotas(cores, "/sys/fs/cgroup", group);
        for (char *each; (each = strsep(&controllers, ","));)
            if (!strcmp(each, "cpu")) cores = within_quotas(cores, "/sys/fs/cgroup/cpu", group);
    }
    if (groups) fclose(groups);
    return cores;
}
