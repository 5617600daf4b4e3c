/* Runs random task graphs from several callers at once and checks every promise of abi.h. Tiles
 * talk through plain memory, so ThreadSanitizer also sees any ordering that the executor misses.
 *
 * Arguments: callers, calls for each. */
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "runtime.h"

#define REQUIRE(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), _exit(1)))

enum { MAX_TASKS = 70, MAX_TILES = 40, SCRATCH = 200, GRAPH = MAX_TASKS };

typedef struct graph {
    int32_t count, failing, slow;
    int64_t serial;
    gk_task tasks[MAX_TASKS];
    int32_t positions[MAX_TASKS], successors[MAX_TASKS][MAX_TASKS];
    char edge[MAX_TASKS][MAX_TASKS], runs[MAX_TASKS][MAX_TILES];
} graph;

typedef struct mark {
    int64_t serial, task, tile;
} mark;

static void require_done(const graph *graph, const gk_word *frame, int task) {
    for (int tile = 0; tile < frame[task].size; tile++) REQUIRE(graph->runs[task][tile] == 1);
}

static void require_predecessors_done(const graph *graph, const gk_word *frame, int task) {
    char reached[MAX_TASKS] = {0};
    reached[task] = 1;
    for (int later = task; later > 0; later--) {
        if (!reached[later] || (later != task && frame[later].size)) continue;
        for (int earlier = 0; earlier < later; earlier++) {
            if (!graph->edge[earlier][later] || reached[earlier]) continue;
            reached[earlier] = 1;
            require_done(graph, frame, earlier);
        }
    }
}

static void kernel(gk_work *work, int64_t tile) {
    static _Thread_local mark last;
    graph *graph = work->frame[GRAPH].pointer;
    int task = work->slots[0];
    REQUIRE(0 <= tile && tile < work->frame[task].size && !work->fault.check);
    REQUIRE((uintptr_t)work->scratch % GK_ALIGNMENT == 0);
    require_predecessors_done(graph, work->frame, task);

    mark *staged = (mark *)((char *)work->scratch + SCRATCH) - 1;
    mark expected = {graph->serial, task, work->previous};
    if (work->previous >= 0) REQUIRE(!memcmp(staged, &expected, sizeof expected));
    if (last.serial == graph->serial && last.task == task) REQUIRE(work->previous == last.tile);
    last = *staged = (mark){graph->serial, task, tile};

    /* Long enough for the other threads to fall asleep. */
    if (task == graph->slow && tile == work->frame[task].size - 1) usleep(3000);
    if ((graph->serial + 7 * task + tile) % 61 == 0) sched_yield();
    graph->runs[task][tile]++;
    if (task == graph->failing) work->fault = (gk_fault){1 + task, {tile}};
}

static graph *random_graph(unsigned *seed, gk_word *frame) {
    static _Atomic int64_t serial;
    graph *graph = calloc(1, sizeof *graph);
    graph->serial = ++serial;
    graph->count = rand_r(seed) % (MAX_TASKS + 1);
    graph->failing = rand_r(seed) % (8 * MAX_TASKS);
    graph->slow = rand_r(seed) % (16 * MAX_TASKS);
    int reach = 1 + rand_r(seed) % 8;
    for (int task = 0; task < graph->count; task++) {
        int kind = rand_r(seed) % 4;
        frame[task].size = kind < 2 ? kind : rand_r(seed) % (MAX_TILES + 1);
        graph->positions[task] = task;
        graph->tasks[task] = (gk_task){
            kernel, &graph->positions[task], graph->successors[task], .tiles = task, .id = task};
        for (int earlier = task < reach ? 0 : task - reach; earlier < task; earlier++) {
            if (rand_r(seed) % reach) continue;
            graph->edge[earlier][task] = 1;
            graph->successors[earlier][graph->tasks[earlier].successor_count++] = task;
            graph->tasks[task].predecessor_count++;
        }
    }
    frame[GRAPH].pointer = graph;
    return graph;
}

static gk_status run(gk_call *call) {
    unsigned seed = call->seed;
    gk_status status = GK_OK;
    for (int stage = 0; stage < 3 && !status; stage++) {
        graph *graph = random_graph(&seed, call->frame);
        status = call->services->run_stage(call, &(gk_stage){graph->tasks, graph->count}, SCRATCH);
        if (graph->failing < graph->count && call->frame[graph->failing].size) {
            REQUIRE(status == GK_CHECK_FAILED && call->fault.check == 1 + graph->failing);
            REQUIRE(graph->runs[graph->failing][call->fault.values[0]] == 1);
            for (int task = 0; task < graph->count; task++)
                for (int tile = 0; graph->edge[graph->failing][task] && tile < MAX_TILES; tile++)
                    REQUIRE(!graph->runs[task][tile]);
        } else {
            REQUIRE(status == GK_OK);
            for (int task = 0; task < graph->count; task++) require_done(graph, call->frame, task);
        }
        /* A worker that still touched the stage would now be caught. */
        memset(graph, 0xff, sizeof *graph);
        free(graph);
    }
    return status;
}

static const gk_model model = {GK_ABI_VERSION, MAX_TASKS + 1, NULL, run};
static const int thread_counts[] = {1, 2, 3, 7};
static gk_instance *instances[4];
static int calls;

static void *call_often(void *argument) {
    unsigned seed = (uintptr_t)argument;
    for (int i = 0; i < calls; i++) {
        gk_request request = {instances[rand_r(&seed) % 4], .memory_limit = 1 << 20,
                              .flags = GK_SEEDED, .seed = rand_r(&seed)};
        gk_reply reply;
        gk_status status = gk_run(&request, &reply);
        REQUIRE(status == (reply.fault.check ? GK_CHECK_FAILED : GK_OK));
    }
    return NULL;
}

int main(int count, char **arguments) {
    REQUIRE(count == 3);
    int callers = atoi(arguments[1]);
    calls = atoi(arguments[2]);
    for (int i = 0; i < 4; i++)
        instances[i] = gk_open(&(gk_setup){.model = &model, .threads = thread_counts[i]});
    pthread_t threads[callers];
    for (intptr_t i = 0; i < callers; i++) pthread_create(&threads[i], NULL, call_often, (void *)i);
    for (int i = 0; i < callers; i++) pthread_join(threads[i], NULL);
    for (int i = 0; i < 4; i++) gk_close(instances[i]);
    puts("ok");
}
