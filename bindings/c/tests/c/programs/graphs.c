// Recording graphs, and launching them.
#include "check.h"

static chipfork_runtime *runtime;
static chipfork_stream *stream;
static chipfork_recording *recording;
static chipfork_buffer *x, *y;

// Adds the input that its parameter names. A negative one fails.
static KERNEL(add) {
    const void *input;
    void *sum;
    size_t bytes, count;
    int32_t amount;
    TRY(chipfork_context_input(context, *(const uint32_t *)parameters, &input, &bytes));
    TRY(chipfork_context_write(context, 0, CHIPFORK_I32, &sum, &count));
    FAILS(chipfork_context_emit(context, "", 1), NOT_SUPPORTED, "graph");
    REQUIRE(bytes == sizeof amount);
    memcpy(&amount, input, bytes);
    *(int32_t *)sum += amount;
    return amount < 0 ? chipfork_fail(CHIPFORK_KERNEL_FAILED, "negative") : CHIPFORK_OK;
}

static chipfork_task *add_to(chipfork_buffer *buffer, uint32_t index, uint32_t input) {
    chipfork_arg arg = {{buffer, 0, 4}, CHIPFORK_I32, CHIPFORK_READ_WRITE};
    chipfork_call call = {sizeof call, &arg, 1, &input, sizeof input, NULL};
    return submit(stream_on(runtime, index, 0), kernel_of(runtime, add), call);
}

static chipfork_status launch(chipfork_graph *graph, int32_t a, int32_t b) {
    chipfork_task *task;
    TRY(chipfork_graph_launch(graph, (chipfork_input_value[]){{&a, 4}, {&b, 4}}, 2, &task));
    chipfork_status status = chipfork_task_wait(task, PATIENCE);
    OK(chipfork_task_release(task));
    return status;
}

static void a_graph_runs_its_steps_with_each_launchs_inputs(void) {
    chipfork_group *group;
    chipfork_graph *graph, *other;
    uint32_t a, b;
    OK(chipfork_group_create(runtime, (uint32_t[]){0, 1}, 2, &group));
    OK(chipfork_record(runtime, &recording));
    OK(chipfork_recording_input(recording, &a));
    OK(chipfork_recording_input(recording, &b));
    REQUIRE(a == 0 && b == 1);
    add_to(x, 0, a);
    FAILS(chipfork_task_wait(add_to(y, 1, b), 0), INVALID_ARGUMENT, "recorded");
    OK(chipfork_all_reduce(group, (chipfork_range[]){{x, 0, 4}, {y, 0, 4}}, 2, CHIPFORK_I32, CHIPFORK_SUM, NULL));
    OK(chipfork_recording_finish(recording, &graph));
    FAILS(chipfork_recording_input(recording, &a), INVALID_ARGUMENT, "has ended");
    OK(chipfork_recording_release(recording));
    REQUIRE(holds(range(x, 0, 4), &(int32_t){0}));

    OK(launch(graph, 1, 2));
    OK(launch(graph, 10, 20));
    REQUIRE(holds(range(y, 0, 4), &(int32_t){36}));
    FAILS(chipfork_graph_launch(graph, NULL, 0, NULL), INVALID_ARGUMENT, "0 values were given for 2");

    OK(chipfork_graph_with_label(graph, "step 3", &other));
    FAILS(launch(other, 1, -1), KERNEL_FAILED, "negative");
    FACT("label", "step 3");
    FAILS(chipfork_download(range(x, 0, 4), &a), UPSTREAM_FAILED, "negative");
    OK(chipfork_range_mark_valid(range(x, 0, 4)));
    OK(chipfork_range_mark_valid(range(y, 0, 4)));

    chipfork_signal *gate = hold(runtime, stream);
    OK(chipfork_graph_with_deadline(graph, MILLISECOND, &other));
    FAILS(launch(other, 1, 1), DEADLINE_EXCEEDED, "");
    FACT("task", "");
    OK(chipfork_signal_set(gate, 1));

    OK(chipfork_buffer_release(y));
    OK(chipfork_sync(runtime, PATIENCE));
    FAILS(launch(graph, 1, 1), STALE_HANDLE, "");
    OK(chipfork_graph_release(graph));
}

static void a_recording_refuses_what_it_cannot_hold(void) {
    chipfork_graph *graph;
    chipfork_kernel *device;
    OK(chipfork_kernel_from_program(runtime, &(chipfork_program){.size = sizeof(chipfork_program), .entry = "e", .source = ""}, &device));
    OK(chipfork_record(runtime, &recording));
    FAILS(chipfork_record(runtime, &(chipfork_recording *){0}), INVALID_ARGUMENT, "already");
    FAILS(chipfork_write_file(stream, range(x, 0, 4), "file", 0, 0, NULL), NOT_SUPPORTED, "recorded");
    chipfork_launch_arg input = chipfork_input_arg(recording, 0);
    chipfork_launch_options options = {sizeof options, {1, 1, 1}, {1, 1, 1}, 0, &input, 1};
    FAILS(chipfork_launch(stream, device, &options, NULL), INVALID_ARGUMENT, "no input 0");
    input = chipfork_input_arg(NULL, 0);
    FAILS(chipfork_launch(stream, device, &options, NULL), INVALID_ARGUMENT, "`recording` is null");
    FAILS(chipfork_recording_finish(recording, &graph), INVALID_ARGUMENT, "");
    OK(chipfork_recording_release(recording));

    OK(chipfork_upload(range(x, 0, 4), "kept"));
    OK(chipfork_record(runtime, &recording));
    OK(chipfork_inject(stream, range(x, 0, 4), "lost", NULL));
    OK(chipfork_recording_release(recording));
    REQUIRE(holds(range(x, 0, 4), "kept"));
    FAILS(chipfork_task_wait(add_to(x, 0, 0), PATIENCE), INVALID_ARGUMENT, "no step of a graph");
}

int main(void) {
    chipfork_main();
    chipfork_options options = with_chips(2);
    options.stop_grace_ns = 2 * PATIENCE;
    runtime = start(options);
    stream = stream_on(runtime, 0, 0);
    OK(chipfork_fork_shm(runtime, 4, &x));
    OK(chipfork_fork_shm(runtime, 4, &y));
    a_graph_runs_its_steps_with_each_launchs_inputs();
    a_recording_refuses_what_it_cannot_hold();
    finish(runtime);
}
