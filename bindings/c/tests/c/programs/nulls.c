// Calls every function with each of its pointers null in turn. The test writes those calls from the
// header, and they take their other arguments from here.
#include "check.h"

#define REFUSED(call) FAILS(call, INVALID_ARGUMENT, "is null")
#define SIZED(type) (&(type){.size = sizeof(type)})

static chipfork_runtime *runtime;
static chipfork_stream *stream;
static chipfork_kernel *kernel;
static chipfork_buffer *buffer;
static chipfork_signal *a_signal;
static chipfork_group *group;
static chipfork_events *events;
static chipfork_task *task;
static chipfork_items *items;
static chipfork_state *state;
static chipfork_recording *recording;
static chipfork_graph *graph;
static chipfork_persistent_list *list;
// Only a worker can make one.
static chipfork_persistent *persistent;
static chipfork_comm *comm;
static chipfork_request *request;

static void callback(chipfork_status status, const chipfork_error *error, void *user_data) {
    (void)status, (void)error, (void)user_data;
    abort();
}

static KERNEL(function) {
    chipfork_answer *answer;
    OK(chipfork_context_answer_later(context, &answer));
    OK(chipfork_comm_create(&comm));
#include "in_kernel.h"
    OK(chipfork_answer_reply(answer, NULL, 0));
    return chipfork_answer_release(answer);
}

int main(void) {
    chipfork_main();
    REQUIRE(!chipfork_last_error());
    runtime = start(with_chips(1));
    stream = stream_on(runtime, 0, 0);
    kernel = kernel_of(runtime, function);
    OK(chipfork_fork_shm(runtime, 8, &buffer));
    OK(chipfork_signal_create(runtime, &a_signal));
    OK(chipfork_group_create(runtime, (uint32_t[]){0}, 1, &group));
    OK(chipfork_events_create(runtime, &events));
    OK(chipfork_persistent_list_create(runtime, &list, &(size_t){0}));
    task = submit(stream, kernel, call_with(NULL, 0));
    OK(chipfork_task_wait(task, PATIENCE));
    OK(chipfork_task_items(task, 0, &items));
    OK(chipfork_state_create(runtime, chip(0), &state));
    OK(chipfork_record(runtime, &recording));
    submit(stream, kernel, call_with(NULL, 0));
    OK(chipfork_recording_finish(recording, &graph));
#include "in_main.h"
    chipfork_program program = {.size = sizeof program, .entry = "entry", .source = ""};
    OK(chipfork_kernel_from_program(runtime, &program, &kernel));
#include "on_device.h"
    REQUIRE(chipfork_error_status(NULL) == CHIPFORK_INVALID_ARGUMENT);
    REQUIRE(says(chipfork_error_message(NULL), "is null"));
    REQUIRE(!chipfork_error_cause(NULL) && !chipfork_error_fact(NULL, "task"));
    REQUIRE(!chipfork_error_fact(chipfork_last_error(), NULL));
    finish(runtime);
}
