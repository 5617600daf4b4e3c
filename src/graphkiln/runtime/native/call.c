/* Instances, their per-call contexts, and the services that a model's driver uses. */
#include <stdlib.h>
#include <string.h>

#include "heap.h"
#include "pool.h"
#include "weights.h"

#define SHELF_PLACES 64
#define STAGES_BETWEEN_STAMPS 1024

/* Things that no call is using. It has no lock, which a fork could leave held. */
typedef _Atomic(void *) shelf[SHELF_PLACES];

struct gk_instance {
    gk_setup setup;
    bool has_file;
    gk_weights weights;
    shelf idle_contexts;
    _Atomic uint64_t unseeded_runs;
};

struct gk_context {
    gk_call call;
    gk_instance *instance;
    gk_observer *observer;
    int64_t stages_run;
    gk_watch watch;
    gk_view view;
    gk_heap *heap;
    uint64_t closes_before;
    /* The frame, which workers read, then the outputs and their shapes. */
    _Alignas(GK_APART) gk_word words[];
};

/* All models share the heaps, so that memory follows the number of callers and not of models.
 * A heap may have grown for a model that is then closed, so none outlasts a close. */
static shelf idle_heaps;
static _Atomic uint64_t closes;

static void *take_from(shelf places) {
    for (int i = 0; i < SHELF_PLACES; i++) {
        if (!atomic_load_explicit(&places[i], memory_order_relaxed)) continue;
        void *thing = atomic_exchange(&places[i], NULL);
        if (thing) return thing;
    }
    return NULL;
}

static bool put_on(shelf places, void *thing) {
    for (int i = 0; i < SHELF_PLACES; i++) {
        void *none = NULL;
        if (atomic_compare_exchange_strong(&places[i], &none, thing)) return true;
    }
    return false;
}

static void *allocate(gk_call *call, int64_t bytes) {
    return gk_heap_allocate(((gk_context *)call)->heap, bytes);
}

static void release(gk_call *call, void *block) {
    gk_heap_release(((gk_context *)call)->heap, block);
}

static bool precedes(const gk_task *task, int32_t position) {
    for (int32_t i = 0; i < task->successor_count; i++)
        if (task->successors[i] == position) return true;
    return false;
}

static bool is_chain_of_single_tiles(const gk_stage *stage, const gk_word *frame) {
    for (int32_t task = 0; task < stage->task_count; task++) {
        if (frame[stage->tasks[task].tiles].size > 1) return false;
        if (task && !precedes(&stage->tasks[task - 1], task)) return false;
    }
    return true;
}

static gk_status run_stage(gk_call *call, const gk_stage *stage, int64_t scratch_bytes) {
    gk_context *context = (gk_context *)call;
    if (gk_interrupted(&context->watch)) return GK_CANCELLED;
    /* On other weights, a loop might never end. */
    if ((context->stages_run + 1) % STAGES_BETWEEN_STAMPS == 0 &&
        !gk_weights_intact(&context->instance->weights, &context->view))
        return GK_START_AGAIN;
    int seats = context->instance->setup.threads;
    if (seats > 1 && is_chain_of_single_tiles(stage, call->frame)) seats = 1;

    bool sane = 0 <= scratch_bytes && scratch_bytes < INT64_MAX / 2 / GK_MAX_THREADS;
    int64_t stride = sane ? gk_round_up(scratch_bytes, GK_APART) : -1;
    gk_order order = {
        .stage = *stage,
        .frame = call->frame,
        .scratch = allocate(call, seats * stride),
        .scratch_stride = stride,
        .seats = seats,
        .watch = &context->watch,
        .observer = context->observer,
        .stages_before = context->stages_run++,
    };
    if (!order.scratch) return GK_OUT_OF_MEMORY;
    gk_status status = (seats > 1 ? gk_pool_run : gk_run_alone)(&order, &call->fault);
    release(call, order.scratch);
    return status;
}

static const gk_services services = {allocate, release, run_stage};

static gk_context *new_context(gk_instance *instance) {
    const gk_setup *setup = &instance->setup;
    int64_t frame_words = setup->model->frame_words;
    int64_t words = frame_words + setup->output_count + setup->output_axes;
    int64_t bytes = gk_round_up(sizeof(gk_context) + words * sizeof(gk_word), GK_APART);
    gk_context *context = aligned_alloc(GK_APART, bytes);
    if (!context) return NULL;
    memset(context, 0, bytes);
    context->instance = instance;
    context->call = (gk_call){
        .services = &services,
        .frame = context->words,
        .outputs = &context->words[frame_words].pointer,
        .output_shapes = &context->words[frame_words + setup->output_count].size,
    };
    return context;
}

static void free_heap(gk_heap *heap) {
    gk_heap_destroy(heap);
    free(heap);
}

static gk_context *take_context(gk_instance *instance) {
    gk_context *context = take_from(instance->idle_contexts);
    if (!context && !(context = new_context(instance))) return NULL;
    context->closes_before = closes;
    context->heap = take_from(idle_heaps);
    if (context->heap || (context->heap = calloc(1, sizeof(gk_heap)))) return context;
    free(context);
    return NULL;
}

void gk_finish(gk_context *context) {
    gk_heap *heap = context->heap;
    gk_heap_release_all(heap);
    if (context->closes_before != closes || !put_on(idle_heaps, heap)) free_heap(heap);
    if (!put_on(context->instance->idle_contexts, context)) free(context);
}

/* The clock tells apart the children of a fork, which share the rest. */
static uint64_t fresh_seed(const gk_context *context, uint64_t last_seed) {
    uint64_t seed = last_seed ^ (uintptr_t)context << 17 ^ gk_nanoseconds(CLOCK_REALTIME);
    for (int round = 0; round < 2; round++) seed = (seed ^ seed >> 31) * 0x9e3779b97f4a7c15;
    return seed ^ seed >> 31;
}

static void begin_call(gk_context *context, const gk_request *request) {
    const gk_setup *setup = &context->instance->setup;
    gk_call *call = &context->call;
    call->sizes = request->sizes;
    call->inputs = request->buffers;
    bool seeded = request->flags & GK_SEEDED;
    call->seed = seeded ? request->seed : fresh_seed(context, call->seed);
    call->run_number = seeded ? request->seed : context->instance->unseeded_runs++;
    context->observer = request->observer;
    context->heap->limit = request->memory_limit;
    context->heap->wanted = 0;
    context->watch = (gk_watch){
        .host = setup->host,
        .interruptible = setup->host && request->flags & GK_INTERRUPTIBLE,
    };
}

static gk_status attempt_run(gk_context *context, const gk_request *request, int attempt) {
    gk_instance *instance = context->instance;
    const gk_setup *setup = &instance->setup;
    gk_call *call = &context->call;
    gk_view *view = &context->view;
    *view = (gk_view){setup->weights, 0};
    if (instance->has_file) {
        gk_status status = gk_weights_view(&instance->weights, attempt, &context->watch, view);
        if (status) return status;
    }
    call->weights = view->data;
    memcpy(call->outputs, request->buffers + setup->input_count,
           setup->output_count * sizeof(void *));
    call->fault = (gk_fault){0};
    context->stages_run = 0;
    bool was_blocked = view->stamp && gk_begin_reading();
    gk_status status = setup->model->run(call);
    gk_end_reading(was_blocked);
    bool counts = status == GK_CANCELLED || gk_weights_intact(&instance->weights, view);
    return counts ? status : GK_START_AGAIN;
}

gk_status gk_run(const gk_request *request, gk_reply *reply) {
    gk_instance *instance = request->instance;
    *reply = (gk_reply){0};
    gk_context *context = take_context(instance);
    if (!context) return GK_OUT_OF_MEMORY;

    begin_call(context, request);
    gk_leave_host(&context->watch);
    /* A run writes nothing but its outputs and its own memory, so it can always start again. */
    gk_status status;
    for (int attempt = 0; (status = attempt_run(context, request, attempt)) == GK_START_AGAIN;) {
        gk_heap_release_all(context->heap);
        context->heap->wanted = 0;
        attempt++;
    }
    gk_enter_host(&context->watch);

    reply->fault = context->call.fault;
    reply->bytes_wanted = context->heap->wanted;
    if (status == GK_OK && request->flags & GK_KEEP_OUTPUTS) {
        reply->kept = context;
        reply->outputs = context->call.outputs;
        reply->output_shapes = context->call.output_shapes;
    } else {
        gk_finish(context);
    }
    return status;
}

gk_status gk_prepare(const gk_instance *instance, const int64_t *sizes, int64_t *output_shapes,
                     gk_fault *fault) {
    *fault = (gk_fault){0};
    uint64_t host_float_mode = gk_swap_float_mode(GK_FLOAT_MODE);
    gk_status status = instance->setup.model->prepare(sizes, output_shapes, fault);
    gk_swap_float_mode(host_float_mode);
    return status;
}

gk_instance *gk_open(const gk_setup *setup) {
    gk_instance *instance = calloc(1, sizeof *instance);
    if (!instance) return NULL;
    instance->setup = *setup;
    if (setup->threads < 1) instance->setup.threads = 1;
    if (setup->threads > GK_MAX_THREADS) instance->setup.threads = GK_MAX_THREADS;
    return instance;
}

gk_status gk_load_weights(gk_instance *instance, const gk_section *section) {
    instance->has_file = true;
    instance->weights.section = *section;
    instance->weights.threads = instance->setup.threads;
    gk_watch watch = {.host = instance->setup.host};
    gk_leave_host(&watch);
    gk_status status = gk_weights_open(&instance->weights, &watch);
    gk_enter_host(&watch);
    return status;
}

void gk_close(gk_instance *instance) {
    gk_weights_close(&instance->weights);
    closes++;
    for (gk_heap *heap; (heap = take_from(idle_heaps));) free_heap(heap);
    for (gk_context *context; (context = take_from(instance->idle_contexts));) free(context);
    free(instance);
}
