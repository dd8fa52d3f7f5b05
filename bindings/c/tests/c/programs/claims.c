// What the header says of refusals and failures, where no other program checks it.
#include "check.h"

static chipfork_runtime *runtime;
static chipfork_stream *stream;
static chipfork_group *group;
static chipfork_buffer *buffer;

static KERNEL(own_rank) {
    chipfork_context_info info = {.size = sizeof info};
    TRY(chipfork_context_describe(context, &info));
    return reply_with(context, info.rank);
}

static KERNEL(return_a_status) { return CHIPFORK_IO; }

static KERNEL(fail_in_latin1) { return chipfork_fail(CHIPFORK_IO, "caf\xe9 is shut"); }

static KERNEL(take_twice) {
    const void *in;
    void *out;
    size_t count;
    TRY(chipfork_context_read(context, 0, CHIPFORK_U8, &in, &count));
    FAILS(chipfork_context_write(context, 0, CHIPFORK_U8, &out, &count), ALIASED_WRITE, "");
    FAILS(chipfork_context_read(context, 1, CHIPFORK_U8, &in, &count), ACCESS_DENIED, "");
    TRY(chipfork_context_write(context, 2, CHIPFORK_U8, &out, &count));
    FAILS(chipfork_context_read(context, 2, CHIPFORK_U8, &in, &count), ALIASED_WRITE, "");
    return CHIPFORK_OK;
}

static KERNEL(name_the_element) {
    chipfork_span span = {.size = sizeof span};
    TRY(chipfork_context_span(context, 0, &span));
    return reply_with(context, span.element);
}

static KERNEL(emit_for_ever) {
    for (;;) TRY(chipfork_context_emit(context, "", 1));
}

static KERNEL(fail_or_meet) {
    return parameter_bytes ? chipfork_fail(CHIPFORK_IO, "no disk") : chipfork_context_barrier(context);
}

static KERNEL(meet_until_stopped) {
    TRY(chipfork_context_emit(context, "", 1));
    FAILS(chipfork_context_barrier(context), DEADLINE_EXCEEDED, "");
    return CHIPFORK_OK;
}

static void a_launch_that_the_chip_cannot_run_fails_its_task(void) {
    chipfork_kernel *kernel;
    chipfork_task *task;
    chipfork_program program = {.size = sizeof program, .entry = "entry", .source = ""};
    chipfork_launch_options options = {.size = sizeof options, .blocks = {1, 1, 1}};
    OK(chipfork_kernel_from_program(runtime, &program, &kernel));
    FAILS(chipfork_launch(stream, kernel, &options, NULL), INVALID_ARGUMENT, "threads");
    memcpy(options.threads, options.blocks, sizeof options.threads);
    OK(chipfork_launch(stream, kernel, &options, &task));
    FAILS(chipfork_task_wait(task, PATIENCE), NOT_SUPPORTED, "");
    options.args = &(chipfork_launch_arg){.value = (char[4097]){0}, .value_bytes = 4097}, options.arg_count = 1;
    FAILS(chipfork_launch(stream, kernel, &options, NULL), LIMIT_EXCEEDED, "");
}

static void a_function_fails_as_its_type_says(void) {
    chipfork_call call = call_with(NULL, 0);
    chipfork_kernel *kernel = kernel_of(runtime, return_a_status);
    chipfork_state *state;
    FAILS(run(stream, kernel), KERNEL_FAILED, "without `chipfork_fail`");
    FAILS(run(stream, kernel_of(runtime, fail_in_latin1)), IO, "caf\xef\xbf\xbd is shut");
    FAILS(chipfork_submit(stream_on(runtime, 0, 1), kernel, &call, NULL), NOT_SUPPORTED, "main stream");
    OK(chipfork_state_create(runtime, chip(1), &state));
    call.state = state;
    FAILS(chipfork_submit(stream, kernel, &call, NULL), INVALID_ARGUMENT, "");
    FAILS(chipfork_group_submit(group, kernel, (chipfork_call[]){call_with(NULL, 0), call}, 2, NULL), INVALID_ARGUMENT, "states");

    chipfork_arg args[] = {{{buffer, 0, 1}, CHIPFORK_U8, CHIPFORK_READ_WRITE},
                           {{buffer, 1, 1}, CHIPFORK_U8, CHIPFORK_WRITE},
                           {{buffer, 2, 1}, CHIPFORK_U8, CHIPFORK_READ_WRITE}};
    OK(chipfork_task_wait(submit(stream, kernel_of(runtime, take_twice), call_with(args, 3)), PATIENCE));
    for (chipfork_element element = CHIPFORK_U8; element <= CHIPFORK_F8E5M2; element++) {
        chipfork_arg arg = {{buffer, 0, 16}, element, CHIPFORK_READ};
        bool is_a_byte = element == CHIPFORK_BOOL || element >= CHIPFORK_F8E4M3;
        chipfork_task *task = submit(stream, kernel_of(runtime, name_the_element), call_with(&arg, 1));
        REQUIRE(reply_of(task, 0) == (is_a_byte ? CHIPFORK_U8 : element));
    }
}

static void a_released_task_stops_emitting(void) {
    OK(chipfork_task_release(submit(stream, kernel_of(runtime, emit_for_ever), call_with(NULL, 0))));
    OK(chipfork_sync(runtime, PATIENCE));
}

static void a_group_cancels_some_ranks_and_drops_those_not_selected(void) {
    chipfork_call calls[] = {call_with(NULL, 0), call_with(NULL, 0)};
    chipfork_task *task;
    bool all;
    chipfork_signal *gate = hold(runtime, stream);
    OK(chipfork_group_submit(group, kernel_of(runtime, own_rank), calls, 2, &task));
    OK(chipfork_task_wait_rank(task, 1, PATIENCE));
    REQUIRE(chipfork_task_cancel(task, &all) == CHIPFORK_OK && !all);
    FAILS(chipfork_task_wait_rank(task, 0, PATIENCE), CANCELLED, "");
    FAILS(chipfork_task_reply(task, 1, &(const void *){0}, &(size_t){0}), CANCELLED, "");
    OK(chipfork_signal_set(gate, 1));

    OK(chipfork_group_submit(group, kernel_of(runtime, own_rank), calls, 2, &task));
    OK(chipfork_task_wait(task, PATIENCE));
    OK(chipfork_task_result_of(task, 1));
    REQUIRE(reply_of(task, 0) == 1);
    FAILS(chipfork_task_reply(task, 1, &(const void *){0}, &(size_t){0}), INVALID_ARGUMENT, "no rank 1");
}

static void a_barrier_ends_with_a_peers_failure_or_a_stop(void) {
    chipfork_call calls[] = {call_with(NULL, 0), {sizeof *calls, NULL, 0, "", 1, NULL}};
    chipfork_task *task;
    chipfork_items *items;
    uint32_t before, after;
    OK(chipfork_worker_pid(runtime, chip(0), &before));
    OK(chipfork_group_submit(group, kernel_of(runtime, fail_or_meet), calls, 2, &task));
    FAILS(chipfork_task_wait_rank(task, 0, PATIENCE), UPSTREAM_FAILED, "");
    REQUIRE(chipfork_error_status(chipfork_error_cause(chipfork_last_error())) == CHIPFORK_IO);
    FAILS(chipfork_task_wait_rank(task, 1, PATIENCE), IO, "no disk");

    chipfork_signal *gate = hold(runtime, stream_on(runtime, 1, 0));
    OK(chipfork_group_submit(group, kernel_of(runtime, meet_until_stopped), calls, 2, &task));
    OK(chipfork_task_items(task, 0, &items));
    OK(chipfork_items_next(items, PATIENCE, &(const void *){0}, &(size_t){0}));
    OK(chipfork_task_stop(task));
    FAILS(chipfork_task_wait(task, PATIENCE), CANCELLED, "");
    OK(chipfork_signal_set(gate, 1));
    // A kernel that had found another status would have ended its worker.
    REQUIRE(chipfork_worker_pid(runtime, chip(0), &after) == CHIPFORK_OK && after == before);
}

static void windows_and_copies_are_refused(void) {
    chipfork_buffer *window;
    chipfork_state *state;
    FAILS(chipfork_vmm_window(runtime, 0, 16, 8, &window), OUT_OF_BOUNDS, "");
    FAILS(chipfork_vmm_window(runtime, 0, 8, UINT64_C(1) << 45, &window), LIMIT_EXCEEDED, "");
    OK(chipfork_vmm_window(runtime, 0, 8, 16, &window));
    FAILS(chipfork_window_grow(window, 4), INVALID_ARGUMENT, "shrink");
    OK(chipfork_state_create(runtime, chip(1), &state));
    chipfork_range all = range(window, 0, 8);
    FAILS(chipfork_state_bind(state, "w", all, CHIPFORK_U8, CHIPFORK_READ), UNSUPPORTED_ENDPOINT_RELATION, "");
    OK(chipfork_window_set_grant(window, 1, CHIPFORK_READ));
    OK(chipfork_state_bind(state, "w", all, CHIPFORK_U8, CHIPFORK_READ));
    FAILS(chipfork_window_set_grant(window, 1, CHIPFORK_NO_ACCESS), BUFFER_BUSY, "");
    FAILS(chipfork_copy(stream, all, range(buffer, 0, 4), NULL), INVALID_ARGUMENT, "");
    FAILS(chipfork_copy_staged(runtime, all, all), ALIASED_WRITE, "");
}

static void another_runtimes_handles_are_refused(chipfork_runtime *other) {
    chipfork_stream *theirs = stream_on(other, 0, 0);
    chipfork_kernel *kernel = kernel_of(other, own_rank);
    chipfork_signal *signal;
    chipfork_state *state;
    chipfork_arg arg = {{buffer, 0, 8}, CHIPFORK_U8, CHIPFORK_READ};
    chipfork_call call = call_with(&arg, 1);
    OK(chipfork_signal_create(runtime, &signal));
    OK(chipfork_state_create(other, chip(0), &state));
    FAILS(chipfork_submit(theirs, kernel, &call, NULL), FOREIGN_RUNTIME, "");
    FAILS(chipfork_submit(stream, kernel, &call, NULL), FOREIGN_RUNTIME, "");
    FAILS(chipfork_write_value(theirs, signal, 1, NULL), FOREIGN_RUNTIME, "");
    FAILS(chipfork_copy_staged(other, arg.range, range(buffer, 8, 8)), FOREIGN_RUNTIME, "");
    FAILS(chipfork_state_bind(state, "b", arg.range, CHIPFORK_U8, CHIPFORK_READ), FOREIGN_RUNTIME, "");
    call.state = state;
    FAILS(chipfork_submit(stream, kernel_of(runtime, own_rank), &call, NULL), FOREIGN_RUNTIME, "");
}

// Its streams have two slots, and its queued tasks are handed over.
static void a_full_stream_waits_and_a_restart_hands_over(chipfork_runtime *other) {
    chipfork_stream *theirs = stream_on(other, 0, 0), *timed;
    chipfork_kernel *kernel = kernel_of(other, own_rank);
    chipfork_signal *gate = hold(other, theirs);
    chipfork_call call = call_with(NULL, 0);
    chipfork_task *queued = submit(theirs, kernel, call);
    OK(chipfork_stream_with_deadline(theirs, MILLISECOND, &timed));
    FAILS(chipfork_submit(timed, kernel, &call, NULL), DEADLINE_EXCEEDED, "");
    OK(chipfork_worker_restart(other, chip(0)));
    OK(chipfork_signal_set(gate, 1));
    OK(chipfork_task_wait(queued, PATIENCE));
    finish(other);
}

static void a_death_in_a_group_has_a_cause_and_the_close_fails_tasks(void) {
    chipfork_task *task;
    chipfork_signal *never;
    OK(chipfork_signal_create(runtime, &never));
    OK(chipfork_wait_value(stream_on(runtime, 1, 0), never, 1, &task));
    OK(chipfork_testing_kill_at(runtime, chip(0), CHIPFORK_KILL_BEFORE_DISPATCH));
    FAILS(run(stream, kernel_of(runtime, own_rank)), WORKER_DIED, "");
    FAILS(chipfork_task_wait(task, PATIENCE), WORKER_DIED, "");
    REQUIRE(says(chipfork_error_fact(chipfork_error_cause(chipfork_last_error()), "chip"), "0"));

    OK(chipfork_upload(range(buffer, 0, 4), "last"));
    OK(chipfork_wait_value(stream, never, 1, &task));
    chipfork_close(runtime, 0);
    FAILS(chipfork_task_wait(task, 0), CLOSED, "");
    OK(chipfork_runtime_release(runtime));
    REQUIRE(holds(range(buffer, 0, 4), "last"));
}

static void no_chips_are_counted_without_a_driver(void) {
    chipfork_options options = with_chips(0);
    options.backend = "opencl";
    options.env = &(chipfork_variable){.name = "OCL_ICD_VENDORS", .value = "include"}, options.env_count = 1;
    FAILS(chipfork_count_chips(&options, &(uint32_t){0}), NOT_SUPPORTED, "");
}

int main(void) {
    chipfork_main();
    no_chips_are_counted_without_a_driver();
    chipfork_options options = with_chips(1);
    options.output_dir = "/dev/null/logs";
    FAILS(chipfork_start(&options, &runtime), IO, "");
    options.output_dir = NULL, options.ring_slots = 2, options.hand_over_queued = 1;
    chipfork_runtime *other = start(options);
    options = with_chips(2);
    options.restart = CHIPFORK_RESTART_GROUP, options.stop_grace_ns = 2 * PATIENCE;
    runtime = start(options);
    stream = stream_on(runtime, 0, 0);
    OK(chipfork_group_create(runtime, (uint32_t[]){0, 1}, 2, &group));
    OK(chipfork_fork_shm(runtime, 16, &buffer));
    a_launch_that_the_chip_cannot_run_fails_its_task();
    a_function_fails_as_its_type_says();
    a_released_task_stops_emitting();
    a_group_cancels_some_ranks_and_drops_those_not_selected();
    a_barrier_ends_with_a_peers_failure_or_a_stop();
    windows_and_copies_are_refused();
    another_runtimes_handles_are_refused(other);
    a_full_stream_waits_and_a_restart_hands_over(other);
    a_death_in_a_group_has_a_cause_and_the_close_fails_tasks();
}
