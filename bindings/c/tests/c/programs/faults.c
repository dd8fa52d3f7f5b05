// Faults and kills on request.
#include "check.h"

static chipfork_runtime *runtime;

#define ARM(...) \
    chipfork_testing_fail_next(runtime, chip(0), &(chipfork_fault){.size = sizeof(chipfork_fault), __VA_ARGS__})

// It counts its runs in its argument, and passes a barrier with a long reply.
static KERNEL(work) {
    void *runs;
    TRY(chipfork_context_write(context, 0, CHIPFORK_U8, &runs, &(size_t){0}));
    ++*(char *)runs;
    TRY(chipfork_context_barrier(context));
    return chipfork_context_reply(context, (char[100]){0}, 100);
}

// Runs that on a new named object, which the worker must import.
static chipfork_status attempt(int expected_runs) {
    chipfork_buffer *runs;
    chipfork_group *group;
    chipfork_task *task;
    chipfork_buffer_info info = {.size = sizeof info};
    OK(chipfork_posix_shm(runtime, 1, &runs));
    OK(chipfork_buffer_describe(runs, &info));
    OK(chipfork_group_create(runtime, (uint32_t[]){0}, 1, &group));
    chipfork_arg arg = {{runs, 0, 1}, CHIPFORK_U8, CHIPFORK_READ_WRITE};
    chipfork_call call = call_with(&arg, 1);
    OK(chipfork_group_submit(group, kernel_of(runtime, work), &call, 1, &task));
    chipfork_status status = chipfork_task_wait(task, PATIENCE);
    REQUIRE(*(char *)info.host == expected_runs);
    return status;
}

static void each_site_fails_once_with_its_facts(void) {
    chipfork_buffer *buffer;
    OK(ARM(.site = CHIPFORK_SITE_ALLOCATE, .status = CHIPFORK_OUT_OF_MEMORY, .requested = 77, .available = 5));
    FAILS(chipfork_device_malloc(runtime, 0, 8, &buffer), OUT_OF_MEMORY, "");
    FACT("requested", "77");
    FACT("available", "5");
    OK(chipfork_device_malloc(runtime, 0, 8, &buffer));

    OK(ARM(.site = CHIPFORK_SITE_COMPILE, .status = CHIPFORK_KERNEL_COMPILE_FAILED, .text = "line 3"));
    FAILS(attempt(0), KERNEL_COMPILE_FAILED, "");
    FACT("log", "line 3");
    OK(ARM(.site = CHIPFORK_SITE_IMPORT, .status = CHIPFORK_POISONED));
    FAILS(attempt(0), POISONED, "an injected fault");
    OK(ARM(.site = CHIPFORK_SITE_DISPATCH, .status = CHIPFORK_DISPATCH_FAILED, .driver_code = -4));
    OK(ARM(.site = CHIPFORK_SITE_DISPATCH, .status = CHIPFORK_NOT_SUPPORTED));
    OK(ARM(.site = CHIPFORK_SITE_DISPATCH, .status = CHIPFORK_INVALID_PROGRAM));
    FAILS(attempt(0), DISPATCH_FAILED, "");
    FACT("driver_code", "-4");
    FAILS(attempt(0), NOT_SUPPORTED, "");
    FAILS(attempt(0), INVALID_PROGRAM, "");

    OK(ARM(.site = CHIPFORK_SITE_DISPATCH, .status = CHIPFORK_POISONED));
    OK(chipfork_testing_kill_at(runtime, chip(0), CHIPFORK_KILL_BARRIER));
    OK(chipfork_testing_disarm(runtime, chip(0)));
    OK(attempt(1));

    FAILS(ARM(.status = CHIPFORK_POISONED), INVALID_ARGUMENT, "chipfork_site");
    FAILS(ARM(.site = CHIPFORK_SITE_IMPORT, .status = CHIPFORK_CLOSED), INVALID_ARGUMENT, "no fault");
}

static void each_point_kills(void) {
    const struct { chipfork_kill_point point; int runs; } cases[] = {
        {CHIPFORK_KILL_TASK_RECEIVED, 0}, {CHIPFORK_KILL_IMPORT, 0}, {CHIPFORK_KILL_BEFORE_DISPATCH, 0},
        {CHIPFORK_KILL_BARRIER, 1}, {CHIPFORK_KILL_AFTER_DISPATCH, 1}, {CHIPFORK_KILL_MID_REPLY, 1}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        OK(chipfork_testing_kill_at(runtime, chip(0), cases[i].point));
        FAILS(attempt(cases[i].runs), WORKER_DIED, "SIGKILL");
    }
    OK(chipfork_testing_kill_at(runtime, chip(0), CHIPFORK_KILL_ALLOCATE));
    FAILS(chipfork_device_malloc(runtime, 0, 8, &(chipfork_buffer *){0}), WORKER_DIED, "");
    FAILS(chipfork_testing_kill_at(runtime, chip(0), 0), INVALID_ARGUMENT, "chipfork_kill_point");
}

int main(void) {
    chipfork_main();
    chipfork_options options = with_chips(1);
    options.first_backoff_ns = options.longest_backoff_ns = 1;
    runtime = start(options);
    each_site_fails_once_with_its_facts();
    each_point_kills();
    finish(runtime);
}
