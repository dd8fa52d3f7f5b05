// Kernels, their failures, and ending tasks early.
#include "check.h"

static chipfork_runtime *runtime;
static chipfork_stream *stream;
static chipfork_buffer *buffer;

static KERNEL(echo) {
    REQUIRE((uintptr_t)parameters % 16 == 0);
    return chipfork_context_reply(context, parameters, parameter_bytes);
}

static KERNEL(refuse) { return chipfork_fail(CHIPFORK_KERNEL_FAILED, "out of cheese"); }

static KERNEL(return_a_number) { return 1234; }

static KERNEL(locate) {
    chipfork_span span = {.size = sizeof span};
    const void *data;
    void *native;
    size_t count;
    TRY(chipfork_context_read(context, 0, CHIPFORK_I16, &data, &count));
    TRY(chipfork_context_span(context, 0, &span));
    REQUIRE(count == 2 && span.bytes == 4 && span.host == data);
    REQUIRE(span.element == CHIPFORK_I16 && span.access == CHIPFORK_READ_WRITE);
    FAILS(chipfork_context_native_stream(context, &native), NOT_SUPPORTED, "");
    return reply_with(context, (uintptr_t)data);
}

static KERNEL(run_until_told) {
    for (bool stop = false; !stop;) TRY(chipfork_context_should_stop(context, &stop));
    return CHIPFORK_OK;
}

static void parameters_of_any_size_come_back(void) {
    static char sent[100000];
    for (size_t i = 0; i < sizeof sent; i++) sent[i] = (char)(i % 251);
    chipfork_stream *host;
    OK(chipfork_stream_create(runtime, (chipfork_worker_id){CHIPFORK_HOST, 0}, 0, &host));
    for (size_t size = 0; size < sizeof sent; size = size * 7 + 1) {
        chipfork_call call = {.size = sizeof call, .parameters = sent, .parameter_bytes = size};
        chipfork_task *task = submit(host, kernel_of(runtime, echo), call);
        const void *data;
        size_t bytes;
        OK(chipfork_task_reply(task, 0, &data, &bytes));
        REQUIRE(bytes == size && !memcmp(data, sent, size));
        FAILS(chipfork_task_reply(task, 1, &data, &bytes), INVALID_ARGUMENT, "no rank 1");
        OK(chipfork_task_release(task));
    }
}

static void a_kernel_gets_its_range_with_the_type_checked(void) {
    chipfork_buffer_info info = {.size = sizeof info};
    chipfork_kernel *kernel = kernel_of(runtime, locate);
    chipfork_arg arg = {{buffer, 2, 4}, CHIPFORK_I16, CHIPFORK_READ_WRITE};
    OK(chipfork_buffer_describe(buffer, &info));
    REQUIRE(reply_of(submit(stream, kernel, call_with(&arg, 1)), 0) == (uintptr_t)info.host + 2);
    arg.element = CHIPFORK_F16;
    FAILS(chipfork_task_wait(submit(stream, kernel, call_with(&arg, 1)), PATIENCE), TYPE_MISMATCH, "f16");
}

static void a_failure_reaches_readers_with_its_cause(void) {
    chipfork_arg arg = {{buffer, 0, 8}, CHIPFORK_U8, CHIPFORK_WRITE};
    chipfork_task *task = submit(stream, kernel_of(runtime, refuse), call_with(&arg, 1));
    char found[8];
    FAILS(chipfork_task_wait(task, PATIENCE), KERNEL_FAILED, "out of cheese");
    FACT("task", "subject");
    FAILS(chipfork_download(arg.range, found), UPSTREAM_FAILED, "out of cheese");
    const chipfork_error *cause = chipfork_error_cause(chipfork_last_error());
    REQUIRE(chipfork_error_status(cause) == CHIPFORK_KERNEL_FAILED && !chipfork_error_cause(cause));
    OK(chipfork_range_mark_valid(arg.range));
    OK(chipfork_download(arg.range, found));

    chipfork_call call = call_with(NULL, 0);
    OK(chipfork_submit(stream, kernel_of(runtime, return_a_number), &call, NULL));
    FAILS(chipfork_sync(runtime, PATIENCE), KERNEL_FAILED, "returned 1234");
}

static void a_waiting_task_times_out_and_is_cancelled(void) {
    chipfork_signal *gate = hold(runtime, stream);
    bool yes;
    chipfork_task *kept = submit(stream, kernel_of(runtime, echo), call_with(NULL, 0));
    chipfork_task *dropped = submit(stream, kernel_of(runtime, echo), call_with(NULL, 0));
    FAILS(chipfork_task_wait(kept, MILLISECOND), DEADLINE_EXCEEDED, "");
    REQUIRE(!chipfork_error_fact(chipfork_last_error(), "task"));
    REQUIRE(chipfork_task_is_finished(kept, &yes) == CHIPFORK_OK && !yes);
    REQUIRE(chipfork_task_cancel(dropped, &yes) == CHIPFORK_OK && yes);
    OK(chipfork_signal_set(gate, 1));
    OK(chipfork_task_wait(kept, CHIPFORK_FOREVER));
    REQUIRE(chipfork_task_cancel(kept, &yes) == CHIPFORK_OK && !yes);
    FAILS(chipfork_task_wait(dropped, PATIENCE), CANCELLED, "");
}

static void a_deadline_stops_a_call_on_the_state(void) {
    chipfork_stream *timed;
    chipfork_state *state;
    bool finished;
    OK(chipfork_stream_with_deadline(stream, 50 * MILLISECOND, &timed));
    OK(chipfork_state_create(runtime, chip(0), &state));
    chipfork_call call = {.size = sizeof call, .state = state};
    chipfork_task *task = submit(timed, kernel_of(runtime, run_until_told), call);
    FAILS(chipfork_task_wait(task, PATIENCE), DEADLINE_EXCEEDED, "");
    FACT("task", "subject");
    REQUIRE(chipfork_task_is_finished(task, &finished) == CHIPFORK_OK && finished);
    call.state = NULL;
    OK(chipfork_task_wait(submit(stream, kernel_of(runtime, echo), call), PATIENCE));
}

static void the_trace_names_the_kernels(const char *path) {
    char *text = NULL;
    size_t room;
    FILE *file = fopen(path, "r");
    REQUIRE(file && getdelim(&text, &room, 0, file) > 0 && says(text, "\"subject\""));
}

int main(void) {
    chipfork_main();
    chipfork_options options = with_chips(1);
    options.hosts = 1;
    options.stop_grace_ns = 2 * PATIENCE;
    options.trace = "trace.json";
    runtime = start(options);
    stream = stream_on(runtime, 0, 0);
    OK(chipfork_fork_shm(runtime, 8, &buffer));
    parameters_of_any_size_come_back();
    a_kernel_gets_its_range_with_the_type_checked();
    a_failure_reaches_readers_with_its_cause();
    a_waiting_task_times_out_and_is_cancelled();
    a_deadline_stops_a_call_on_the_state();
    finish(runtime);
    the_trace_names_the_kernels(options.trace);
}
