// Workers' state and environment, through deaths and replacements.
#include "check.h"

// The state is a counter whose digits tell where it came from.
static chipfork_status init(const chipfork_worker_info *worker, const void *config, size_t bytes,
                            void **state) {
    if (bytes != sizeof(uint64_t)) return chipfork_fail(CHIPFORK_INVALID_ARGUMENT, "no base");
    REQUIRE(worker->world_size == 2 && worker->pid == (uint32_t)getpid());
    REQUIRE(!getenv("CHIPFORK_C_SUPERVISOR"));
    uint64_t *counter = *state = malloc(sizeof *counter);
    *counter = *(const uint64_t *)config + atoi(getenv("HUNDREDS")) * 100 + worker->incarnation * 10;
    return CHIPFORK_OK;
}

static KERNEL(count) {
    void *state;
    TRY(chipfork_context_state(context, &state));
    TRY(chipfork_context_state(context, &state));
    return reply_with(context, ++*(uint64_t *)state);
}

static chipfork_options configured(void) {
    static const uint64_t base = 5000;
    static const chipfork_variable environment[] = {{.name = "HUNDREDS", .value = "3"},
                                                    {"HUNDREDS", "7", {CHIPFORK_CHIP, 1}}};
    chipfork_options options = with_chips(2);
    options.env = environment, options.env_count = 2;
    options.init = init, options.init_config = &base, options.init_config_bytes = sizeof base;
    return options;
}

static uint64_t count_on(chipfork_runtime *runtime, uint32_t index) {
    chipfork_state *state;
    OK(chipfork_state_create(runtime, chip(index), &state));
    chipfork_call call = {.size = sizeof call, .state = state};
    chipfork_task *task = submit(stream_on(runtime, index, 0), kernel_of(runtime, count), call);
    OK(chipfork_state_release(state));
    return reply_of(task, 0);
}

// Kills chip 0, and returns the subscription after the news of that.
static chipfork_events *kill_first(chipfork_runtime *runtime, bool will_be_replaced) {
    chipfork_events *events;
    chipfork_event event = {.size = sizeof event};
    uint32_t pid;
    OK(chipfork_events_create(runtime, &events));
    OK(chipfork_worker_pid(runtime, chip(0), &pid));
    REQUIRE(kill((pid_t)pid, SIGKILL) == 0);
    do OK(chipfork_events_next(events, PATIENCE, &event)); while (event.pid != pid || !event.error);
    REQUIRE(event.kind == CHIPFORK_EVENT_DIED && event.will_be_replaced == will_be_replaced);
    REQUIRE(event.worker.kind == CHIPFORK_CHIP && event.worker.index == 0);
    REQUIRE(chipfork_error_status(event.error) == CHIPFORK_WORKER_DIED);
    REQUIRE(says(chipfork_error_fact(event.error, "signal"), "9"));
    return events;
}

static void a_killed_worker_is_replaced(void) {
    chipfork_runtime *runtime = start(configured());
    chipfork_stream *stream = stream_on(runtime, 0, 0);
    chipfork_buffer *lost, *kept;
    chipfork_state *old;
    chipfork_signal *never;
    chipfork_task *pending;
    REQUIRE(count_on(runtime, 0) == 5301 && count_on(runtime, 0) == 5302 && count_on(runtime, 1) == 5701);
    FAILS(run(stream, kernel_of(runtime, count)), INVALID_ARGUMENT, "state was not passed");
    OK(chipfork_device_malloc(runtime, 0, 4, &lost));
    OK(chipfork_vmm_window(runtime, 0, 4, 0, &kept));
    OK(chipfork_upload(range(kept, 0, 4), "kept"));
    OK(chipfork_state_create(runtime, chip(0), &old));
    OK(chipfork_signal_create(runtime, &never));
    OK(chipfork_wait_value(stream, never, 1, &pending));

    chipfork_events *events = kill_first(runtime, true);
    chipfork_event event = {.size = sizeof event};
    chipfork_call stale = {.size = sizeof stale, .state = old};
    FAILS(chipfork_task_wait(pending, PATIENCE), WORKER_DIED, "SIGKILL");
    OK(chipfork_events_next(events, PATIENCE, &event));
    REQUIRE(event.kind == CHIPFORK_EVENT_REPLACED && event.incarnation == 1 && !event.error);
    FAILS(chipfork_submit(stream, kernel_of(runtime, count), &stale, NULL), STALE_HANDLE, "");
    FAILS(chipfork_upload(range(lost, 0, 4), "lost"), BACKING_LOST, "");
    REQUIRE(holds(range(kept, 0, 4), "kept"));
    REQUIRE(count_on(runtime, 0) == 5311 && count_on(runtime, 1) == 5702);
    FAILS(chipfork_events_next(events, 0, &event), DEADLINE_EXCEEDED, "");
    finish(runtime);
    FAILS(chipfork_events_next(events, PATIENCE, &event), CLOSED, "");
    OK(chipfork_events_release(events));
}

static void the_policy_says_who_is_replaced(void) {
    chipfork_options options = configured();
    options.restart = CHIPFORK_RESTART_NEVER;
    chipfork_runtime *runtime = start(options);
    kill_first(runtime, false);
    FAILS(chipfork_sync(runtime, PATIENCE), WORKER_DIED, "`never`");
    finish(runtime);

    options.restart = CHIPFORK_RESTART_GROUP;
    options.restart_budget = 1, options.restart_period_ns = 100 * PATIENCE;
    runtime = start(options);
    chipfork_events *events = kill_first(runtime, true);
    chipfork_event event = {.size = sizeof event};
    for (int replaced = 0; replaced < 2; replaced += event.kind == CHIPFORK_EVENT_REPLACED)
        OK(chipfork_events_next(events, PATIENCE, &event));
    REQUIRE(count_on(runtime, 1) == 5711);
    kill_first(runtime, false);
    FAILS(chipfork_close(runtime, PATIENCE), WORKER_DIED, "budget of 1 restarts");
}

static void a_failed_hook_fails_the_start(void) {
    chipfork_options options = configured();
    chipfork_runtime *runtime = (chipfork_runtime *)&options;
    options.init_config_bytes = 0;
    FAILS(chipfork_start(&options, &runtime), START_FAILED, "no base");
    REQUIRE(!runtime);
}

int main(void) {
    chipfork_main();
    a_killed_worker_is_replaced();
    the_policy_says_who_is_replaced();
    a_failed_hook_fails_the_start();
}
