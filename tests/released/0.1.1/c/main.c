// A program written against what chipfork 0.1.1 added, with that release's header.
// It is frozen: never edit it. It asserts only what that release documents.
// It runs in an installation's prefix, which also holds plugin.so.
#define _GNU_SOURCE
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "chipfork.h"

#define PATIENCE 60000000000ull

#define REQUIRE(condition) require(condition, __LINE__, #condition)
// CHIPFORK_OK is 0, so `OK(a || b)` makes both calls in order, and both must succeed.
#define OK(call) REQUIRE((call) == CHIPFORK_OK)
#define FAILS(call, status) \
    REQUIRE((call) == CHIPFORK_##status && chipfork_error_status(chipfork_last_error()) == CHIPFORK_##status)
#define KERNEL(name) \
    static chipfork_status name(const chipfork_context *context, const void *parameters, size_t bytes)
#define CHIP(index) ((chipfork_worker_id){CHIPFORK_CHIP, index})
#define RANGE(buffer, offset, bytes) ((chipfork_range){buffer, offset, bytes})

// A struct with `size`, followed by bytes that a later library must neither read nor write.
#define GUARD 0x5a5a5a5a5a5a5a5aull
#define SIZED(type, name, ...) \
    struct { type it; uint64_t guard[2]; } name = {{.size = sizeof(type), __VA_ARGS__}, {GUARD, GUARD}}
#define INTACT(name) REQUIRE(name.guard[0] == GUARD && name.guard[1] == GUARD && name.it.size == sizeof name.it)

static chipfork_runtime *runtime;

static void require(bool holds, int line, const char *text) {
    if (holds) return;
    const chipfork_error *error = chipfork_last_error();
    fprintf(stderr, "line %d: %s\nlast error: %s\n", line, text, error ? chipfork_error_message(error) : "none");
    exit(1);
}

static void start(chipfork_options given) {
    SIZED(chipfork_options, options);
    options.it = given;
    options.it.size = sizeof given;
    options.it.start_timeout_ns = options.it.stop_grace_ns = PATIENCE;
    OK(chipfork_start(&options.it, &runtime));
}

static void finish(void) {
    OK(chipfork_close(runtime, PATIENCE));
    OK(chipfork_runtime_release(runtime));
}

static chipfork_stream *stream_of(chipfork_worker_id worker, uint32_t index) {
    chipfork_stream *stream;
    OK(chipfork_stream_create(runtime, worker, index, &stream));
    return stream;
}

static chipfork_kernel *kernel_of(chipfork_kernel_fn function) {
    chipfork_kernel *kernel;
    OK(chipfork_kernel_from_function(runtime, "kernel", function, &kernel));
    return kernel;
}

static chipfork_task *submit(chipfork_stream *stream, chipfork_kernel_fn function, chipfork_state *state) {
    SIZED(chipfork_call, call, .state = state);
    chipfork_task *task;
    OK(chipfork_submit(stream, kernel_of(function), &call.it, &task));
    return task;
}

static chipfork_task *on_ranks(chipfork_group *group, chipfork_kernel_fn function) {
    chipfork_call calls[2] = {{.size = sizeof *calls}, {.size = sizeof *calls}};
    chipfork_task *task;
    OK(chipfork_group_submit(group, kernel_of(function), calls, 2, &task));
    return task;
}

static chipfork_group *both_chips(void) {
    chipfork_group *group;
    OK(chipfork_group_create(runtime, (uint32_t[]){0, 1}, 2, &group));
    return group;
}

static const void *reply_of(chipfork_task *task, uint32_t rank, size_t expected) {
    const void *data;
    size_t bytes;
    OK(chipfork_task_wait(task, PATIENCE));
    OK(chipfork_task_reply(task, rank, &data, &bytes));
    REQUIRE(bytes == expected);
    return data;
}

// Numbers are compared as arrays of int32_t.
#define INTS(...) ((int32_t[]){__VA_ARGS__})
#define HOLDS(data, ...) REQUIRE(!memcmp(data, INTS(__VA_ARGS__), sizeof INTS(__VA_ARGS__)))
#define REPLY(...) chipfork_context_reply(context, INTS(__VA_ARGS__), sizeof INTS(__VA_ARGS__))
#define REPLIES(task, rank, ...) HOLDS(reply_of(task, rank, sizeof INTS(__VA_ARGS__)), __VA_ARGS__)
#define LABELLED(text) REQUIRE(!strcmp(chipfork_error_fact(chipfork_last_error(), "label"), text))

static bool logged(const char *path, const char *text) {
    char all[4096] = "";
    FILE *file = fopen(path, "r");
    return file && fread(all, 1, sizeof all - 1, file) && !fclose(file) && strstr(all, text);
}

KERNEL(refuse) { return chipfork_fail(CHIPFORK_KERNEL_FAILED, "refused"); }
KERNEL(signalled) { return REPLY(raise(SIGTERM), sched_getcpu(), getpid()); }

static void options(void) {
    uint32_t cpu = sched_getcpu(), standby;
    chipfork_worker_cpus pinned = {.worker = CHIP(0), .cpus = &cpu, .cpu_count = 1};
    start((chipfork_options){.devices = (uint32_t[]){0}, .device_count = 1, .worker_cpus = &pinned, .worker_cpus_count = 1,
                             .ignore_signals = (int[]){SIGTERM}, .ignore_signal_count = 1, .standby = 1,
                             .spin_ns = 100000, .output_dir = "logs", .init_library = "./plugin.so",
                             .init_symbol = "plugin_init", .destroy_symbol = "plugin_destroy"});
    OK(chipfork_worker_wait_standby(runtime, CHIP(0), PATIENCE, &standby));
    OK(chipfork_worker_restart(runtime, CHIP(0)));
    REPLIES(submit(stream_of(CHIP(0), 0), signalled, NULL), 0, 0, cpu, standby);
    finish();
    REQUIRE(logged("logs/chip0.log", "destroyed the plugin's state\n"));
}

KERNEL(talk) {
    chipfork_comm *comm, *reversed, *second;
    uint32_t rank, other, size, sender;
    OK(chipfork_comm_create(&comm));
    OK(chipfork_comm_subset(comm, (uint32_t[]){1, 0}, 2, &reversed));
    OK(chipfork_comm_channel(comm, 1, &second));
    OK(chipfork_comm_rank(comm, &rank) || chipfork_comm_rank(reversed, &other) || chipfork_comm_size(comm, &size));
    REQUIRE(size == 2 && other == 1 - rank);
    OK(chipfork_comm_barrier(second));

    int32_t own[2] = {rank ? 3 : 6, rank ? 2 : 1}, theirs[2] = {rank ? 6 : 3, rank ? 1 : 2}, got[4];
    chipfork_array from = chipfork_host_array(own, 2), none = {0}, one = chipfork_host_array(got, 1);
    chipfork_array two = {.host = got, .count = 2, .device = 0, .offset = 0}, four = chipfork_host_array(got, 4);
#define GIVES(call, ...) (memcpy(got, own, sizeof own), OK(chipfork_comm_##call), HOLDS(got, __VA_ARGS__))
    GIVES(all_reduce(comm, two, CHIPFORK_I32, CHIPFORK_AVG), 4, 1);
    GIVES(all_reduce(comm, two, CHIPFORK_I32, CHIPFORK_PRODUCT), 18, 2);
    GIVES(all_reduce(comm, two, CHIPFORK_I32, CHIPFORK_BIT_AND), 2, 0);
    GIVES(all_reduce(comm, two, CHIPFORK_I32, CHIPFORK_BIT_OR), 7, 3);
    GIVES(all_reduce(comm, two, CHIPFORK_I32, CHIPFORK_BIT_XOR), 5, 3);
    GIVES(reduce(comm, two, CHIPFORK_I32, CHIPFORK_SUM, 1), rank ? 9 : 6, rank ? 3 : 1);
    GIVES(broadcast(comm, two, CHIPFORK_I32, 1), 3, 2);
    GIVES(gather(comm, from, rank ? four : none, CHIPFORK_I32, 1), 6, 1);
    GIVES(all_gather(comm, from, four, CHIPFORK_I32), 6, 1, 3, 2);
    GIVES(scatter(comm, rank ? from : none, one, CHIPFORK_I32, 1), rank ? 2 : 3);
    GIVES(reduce_scatter(comm, from, one, CHIPFORK_I32, CHIPFORK_SUM), rank ? 3 : 9);
    GIVES(all_to_all(comm, from, two, CHIPFORK_I32), rank ? 1 : 6, rank ? 2 : 3);
    size_t counts[2] = {2 * rank, 2 * other}, received;
    GIVES(all_to_all_uneven(comm, from, counts, two, counts, 2, CHIPFORK_I32), theirs[0], theirs[1]);

    float small[2] = {0, 2};
    double large[2] = {0, 2};
    uint8_t flag = 1;
    OK(chipfork_comm_all_reduce(comm, chipfork_host_array(small, 1), CHIPFORK_COMPLEX64, CHIPFORK_PRODUCT));
    OK(chipfork_comm_all_reduce(comm, chipfork_host_array(large, 1), CHIPFORK_COMPLEX128, CHIPFORK_PRODUCT));
    OK(chipfork_comm_all_reduce(comm, chipfork_host_array(&flag, 1), CHIPFORK_BOOL, CHIPFORK_SUM));
    OK(chipfork_comm_broadcast(comm, chipfork_host_array(&flag, 1), CHIPFORK_F8E4M3, 0));
    OK(chipfork_comm_broadcast(comm, chipfork_host_array(&flag, 1), CHIPFORK_F8E5M2, 0));
    REQUIRE(small[0] == -4 && large[0] == -4 && flag == 1);

    chipfork_request *sending, *receiving;
    bool is_over;
    OK(chipfork_comm_isend(comm, from, CHIPFORK_I32, other, 7, &sending));
    GIVES(recv(comm, four, CHIPFORK_I32, CHIPFORK_ANY_RANK, 7, &sender, &received), theirs[0], theirs[1]);
    REQUIRE(sender == other && received == 2);
    OK(chipfork_comm_irecv(comm, four, CHIPFORK_I32, other, 8, &receiving));
    OK(chipfork_comm_send(comm, chipfork_host_array(own, 1), CHIPFORK_I32, other, 8));
    OK(chipfork_request_wait(sending, NULL, NULL) || chipfork_request_wait(receiving, &sender, &received));
    OK(chipfork_request_test(receiving, &is_over));
    REQUIRE(is_over && received == 1);
    OK(chipfork_request_release(sending) || chipfork_request_release(receiving));
    OK(chipfork_comm_release(comm) || chipfork_comm_release(reversed) || chipfork_comm_release(second));
    return REPLY(rank);
}

KERNEL(answer_late) {
    chipfork_answer *answer;
    bool stop;
    OK(chipfork_context_emit(context, "a", 1) || chipfork_context_answer_later(context, &answer));
    OK(chipfork_answer_should_stop(answer, &stop) || chipfork_answer_emit(answer, "b", 1));
    OK(chipfork_answer_reply(answer, INTS(42 + stop), 4));
    chipfork_answer_fail(answer, CHIPFORK_IO, "only the first answer counts");
    return chipfork_answer_release(answer);
}

KERNEL(until_stopped) {
    OK(chipfork_context_emit(context, "a", 1));
    for (bool stop = false; !stop; sched_yield()) OK(chipfork_context_should_stop(context, &stop));
    return CHIPFORK_OK;
}

// The first byte of the next item, or 0 at the end.
static char next(chipfork_items *items) {
    const void *data;
    size_t bytes;
    OK(chipfork_items_next(items, PATIENCE, &data, &bytes));
    return data ? *(const char *)data : 0;
}

static void on_ready(chipfork_status status, const chipfork_error *error, void *seen) {
    *(chipfork_status *)seen = error && chipfork_error_status(error) == status ? status : CHIPFORK_OK;
}

static void tasks_and_ranks(void) {
    chipfork_comm *comm;
    FAILS(chipfork_comm_create(&comm), INVALID_PROGRAM);
    start((chipfork_options){.chips = 2, .prefix_output = 1});
    chipfork_task *task = on_ranks(both_chips(), talk);
    OK(chipfork_task_wait_rank(task, 0, PATIENCE) || chipfork_task_result_of(task, 1));
    REPLIES(task, 0, 1);

    chipfork_stream *stream;
    chipfork_items *items;
    OK(chipfork_stream_with_label(stream_of(CHIP(0), 0), "request 7", &stream));
    OK(chipfork_task_items(task = submit(stream, answer_late, NULL), 0, &items));
    REQUIRE(next(items) == 'a' && next(items) == 'b' && next(items) == 0);
    OK(chipfork_items_release(items));
    REPLIES(task, 0, 42);

    chipfork_status seen = CHIPFORK_OK;
    struct pollfd ended = {.events = POLLIN};
    OK(chipfork_task_items(task = submit(stream, until_stopped, NULL), 0, &items));
    OK(chipfork_task_on_ready(task, on_ready, &seen) || chipfork_task_open_fd(task, &ended.fd));
    REQUIRE(next(items) == 'a' && poll(&ended, 1, 0) == 0);
    OK(chipfork_task_stop(task));
    REQUIRE(poll(&ended, 1, PATIENCE / 1000000) == 1 && !close(ended.fd));
    FAILS(chipfork_task_wait(task, PATIENCE), CANCELLED);
    LABELLED("request 7");
    finish();
    REQUIRE(seen == CHIPFORK_CANCELLED);
}

static chipfork_status init(const chipfork_worker_info *worker, const void *config, size_t bytes, void **state) {
    chipfork_persistent *weights;
    SIZED(chipfork_span, span);
    bool filled;
    OK(chipfork_persistent_open("weights", CHIPFORK_I32, 2, &weights));
    OK(chipfork_persistent_span(weights, &span.it) || chipfork_persistent_is_filled(weights, &filled));
    if (!filled) *(int32_t *)span.it.host = 10 + worker->incarnation;
    *state = weights;
    return chipfork_persistent_mark_filled(weights);
}

static void destroy(void *weights) { chipfork_persistent_release(weights); }

KERNEL(add_to_cache) {
    SIZED(chipfork_span, cache);
    SIZED(chipfork_span, step);
    OK(chipfork_context_bound_span(context, "cache", &cache.it) || chipfork_context_bound_span(context, "step", &step.it));
    *(int32_t *)cache.it.host += *(int32_t *)step.it.host;
    const void *input;
    if (chipfork_context_input(context, 0, &input, &bytes)) return chipfork_fail(CHIPFORK_KERNEL_FAILED, "no graph");
    return bytes == 2 && !memcmp(input, "ok", 2) ? CHIPFORK_OK : chipfork_fail(CHIPFORK_IO, "a wrong input");
}

KERNEL(offer) {
    chipfork_offer offered;
    int32_t *numbers = memcpy(malloc(8), INTS(5, 6), 8);
    OK(chipfork_context_offer(context, numbers, 0, 8, free, numbers, &offered));
    return chipfork_context_reply(context, &offered, sizeof offered);
}

static void bindings_and_graphs(void) {
    start((chipfork_options){.chips = 1, .init = init, .destroy = destroy});
    chipfork_stream *stream = stream_of(CHIP(0), 0);
    chipfork_buffer *step, *cache;
    chipfork_state *state;
    const chipfork_offer *offered = reply_of(submit(stream, offer, NULL), 0, sizeof *offered);
    OK(chipfork_claim(runtime, 0, offered, &step) || chipfork_fork_shm(runtime, 4, &cache));
    FAILS(chipfork_claim(runtime, 0, offered, &(chipfork_buffer *){NULL}), STALE_HANDLE);
    OK(chipfork_state_create(runtime, CHIP(0), &state));
    OK(chipfork_state_bind(state, "step", RANGE(step, 4, 4), CHIPFORK_I32, CHIPFORK_READ));
    OK(chipfork_state_bind_durable(state, "cache", RANGE(cache, 0, 4), CHIPFORK_I32));
    FAILS(chipfork_task_wait(submit(stream, add_to_cache, state), PATIENCE), KERNEL_FAILED);

    chipfork_recording *recording;
    chipfork_graph *graph, *timed, *labelled;
    chipfork_task *task;
    uint32_t index;
    OK(chipfork_record(runtime, &recording) || chipfork_recording_input(recording, &index));
    chipfork_launch_arg for_device_kernels = chipfork_input_arg(recording, index);
    submit(stream, add_to_cache, state);
    OK(chipfork_recording_finish(recording, &graph) || chipfork_recording_release(recording));
    OK(chipfork_graph_with_deadline(graph, PATIENCE, &timed) || chipfork_graph_with_label(timed, "graph", &labelled));
    OK(chipfork_graph_launch(graph, &(chipfork_input_value){.data = "ok", .bytes = 2}, 1, &task));
    OK(chipfork_task_wait(task, PATIENCE));
    OK(chipfork_graph_launch(labelled, &(chipfork_input_value){"wrong", 5}, 1, &task));
    FAILS(chipfork_task_wait(task, PATIENCE), IO);
    LABELLED("graph");
    int32_t total;
    bool existed;
    OK(chipfork_download(RANGE(cache, 0, 4), &total) || chipfork_state_unbind(state, "cache", &existed));
    REQUIRE(index == 0 && total == 18 && existed);
    OK(chipfork_graph_release(graph) || chipfork_graph_release(timed) || chipfork_graph_release(labelled));
    finish();
}

KERNEL(weight_and_epoch) {
    chipfork_persistent *weights, *scratch;
    SIZED(chipfork_span, span);
    SIZED(chipfork_worker_info, worker);
    bool filled, existed;
    OK(chipfork_persistent_open("scratch", CHIPFORK_U8, 1, &scratch) || chipfork_persistent_mark_filled(scratch));
    OK(chipfork_persistent_mark_unfilled(scratch) || chipfork_persistent_is_filled(scratch, &filled));
    OK(chipfork_persistent_free("scratch", &existed) || chipfork_persistent_release(scratch));
    FAILS(chipfork_persistent_open("weights", CHIPFORK_U32, 2, &weights), TYPE_MISMATCH);
    OK(chipfork_persistent_open("weights", CHIPFORK_I32, 2, &weights) || chipfork_persistent_span(weights, &span.it));
    worker.it.device = -2;
    OK(chipfork_context_worker(context, &worker.it));
    INTACT(worker);
    REQUIRE(!filled && existed && worker.it.device >= -1);
    return REPLY(*(int32_t *)span.it.host, worker.it.epoch);
}

static void restarts(void) {
    start((chipfork_options){.chips = 2, .init = init, .restart = CHIPFORK_RESTART_GROUP, .restart_on_error = 1});
    chipfork_persistent_list *list;
    SIZED(chipfork_persistent_info, piece);
    size_t count;
    OK(chipfork_persistent_list_create(runtime, &list, &count) || chipfork_persistent_list_describe(list, 1, &piece.it));
    INTACT(piece);
    REQUIRE(count == 2 && !strcmp(piece.it.name, "weights") && piece.it.worker.index == 1);
    REQUIRE(piece.it.bytes == 8 && piece.it.filled == 1);
    OK(chipfork_persistent_list_release(list));

    chipfork_group *group;
    bool existed;
    OK(chipfork_group_with_label(both_chips(), "ranks", &group));
    OK(chipfork_worker_free_persistent(runtime, CHIP(1), "weights", &existed) || !existed);
    OK(chipfork_group_restart(group));
    REPLIES(on_ranks(group, weight_and_epoch), 1, 11, 1);
    FAILS(chipfork_task_wait(on_ranks(group, refuse), PATIENCE), KERNEL_FAILED);
    LABELLED("ranks");
    REPLIES(on_ranks(group, weight_and_epoch), 0, 10, 2);
    chipfork_close(runtime, PATIENCE);
    chipfork_runtime_release(runtime);
}

static void faults(void) {
    start((chipfork_options){.chips = 1});
    chipfork_stream *stream = stream_of(CHIP(0), 0);
    chipfork_buffer *buffer;
    SIZED(chipfork_fault, full, .site = CHIPFORK_SITE_ALLOCATE, .status = CHIPFORK_OUT_OF_MEMORY, .requested = 9, .available = 8);
    OK(chipfork_testing_fail_next(runtime, CHIP(0), &full.it));
    FAILS(chipfork_device_malloc(runtime, 0, 1, &buffer), OUT_OF_MEMORY);
    REQUIRE(!strcmp(chipfork_error_fact(chipfork_last_error(), "available"), "8"));
    SIZED(chipfork_fault, refused, .status = CHIPFORK_DISPATCH_FAILED, .text = "refused", .driver_code = -7);
    for (int i = 0; i < 3; i++) {
        refused.it.site = (chipfork_site[]){CHIPFORK_SITE_IMPORT, CHIPFORK_SITE_COMPILE, CHIPFORK_SITE_DISPATCH}[i];
        OK(chipfork_testing_disarm(runtime, CHIP(0)) || chipfork_testing_fail_next(runtime, CHIP(0), &refused.it));
    }
    FAILS(chipfork_task_wait(submit(stream, refuse, NULL), PATIENCE), DISPATCH_FAILED);
    REQUIRE(!strcmp(chipfork_error_fact(chipfork_last_error(), "driver_code"), "-7"));
    chipfork_kill_point points[] = {CHIPFORK_KILL_TASK_RECEIVED, CHIPFORK_KILL_AFTER_DISPATCH, CHIPFORK_KILL_MID_REPLY,
                                    CHIPFORK_KILL_IMPORT, CHIPFORK_KILL_ALLOCATE, CHIPFORK_KILL_BARRIER};
    for (int i = 0; i < 6; i++) OK(chipfork_testing_kill_at(runtime, CHIP(0), points[i]) || chipfork_testing_disarm(runtime, CHIP(0)));
    OK(chipfork_testing_kill_at(runtime, CHIP(0), CHIPFORK_KILL_BEFORE_DISPATCH));
    FAILS(chipfork_task_wait(submit(stream, refuse, NULL), PATIENCE), WORKER_DIED);
    finish();
}

static const chipfork_destroy_fn a_destructor = destroy;
static const chipfork_ready_fn a_callback = on_ready;

int main(void) {
    chipfork_main();
    REQUIRE(CHIPFORK_VERSION_MAJOR == 0 && CHIPFORK_VERSION_MINOR == 1 && CHIPFORK_VERSION_PATCH == 1);
    options();
    tasks_and_ranks();
    bindings_and_graphs();
    restarts();
    faults();
    puts("passed");
}
