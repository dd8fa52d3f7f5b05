// A worker's state: the buffers bound to it, and its destructor.
#include "check.h"

static chipfork_runtime *runtime;
static chipfork_state *state;
static __thread bool ran_the_hook;

static chipfork_status init(const chipfork_worker_info *worker, const void *config, size_t bytes, void **made) {
    (void)config, (void)bytes;
    ran_the_hook = true;
    return asprintf((char **)made, "incarnation %u", worker->incarnation) < 0 ? CHIPFORK_IO : CHIPFORK_OK;
}

static void destroy(void *made) {
    if (ran_the_hook) printf("destroyed %s\n", (char *)made);
    free(made);
}

// Adds the step to the sum, and then fails if it has a parameter.
static KERNEL(advance) {
    chipfork_span step = {.size = sizeof step}, sum = step;
    TRY(chipfork_context_bound_span(context, "step", &step));
    TRY(chipfork_context_bound_span(context, "sum", &sum));
    REQUIRE(step.element == CHIPFORK_I32 && step.access == CHIPFORK_READ && step.bytes == 4);
    REQUIRE(sum.access == CHIPFORK_READ_WRITE);
    *(int32_t *)sum.host += *(int32_t *)step.host;
    return parameter_bytes ? chipfork_fail(CHIPFORK_KERNEL_FAILED, "as told") : CHIPFORK_OK;
}

static chipfork_status call(bool fails) {
    chipfork_call call = {sizeof call, NULL, 0, "", fails, state};
    return chipfork_task_wait(submit(stream_on(runtime, 0, 0), kernel_of(runtime, advance), call), PATIENCE);
}

int main(void) {
    chipfork_main();
    chipfork_options options = with_chips(1);
    options.destroy = destroy;
    FAILS(chipfork_start(&options, &runtime), INVALID_ARGUMENT, "needs an init hook");
    options.init = init;
    runtime = start(options);

    chipfork_buffer *steps, *total;
    bool existed;
    OK(chipfork_state_create(runtime, chip(0), &state));
    OK(chipfork_device_malloc(runtime, 0, 8, &steps));
    OK(chipfork_fork_shm(runtime, 4, &total));
    chipfork_range sum = range(total, 0, 4);
    OK(chipfork_upload(range(steps, 0, 8), (int32_t[]){1, 5}));
    FAILS(chipfork_state_bind(state, "step", range(steps, 8, 4), CHIPFORK_I32, CHIPFORK_READ), OUT_OF_BOUNDS, "");
    OK(chipfork_state_bind(state, "step", range(steps, 4, 4), CHIPFORK_I32, CHIPFORK_READ));
    OK(chipfork_buffer_release(steps));
    FAILS(call(false), INVALID_ARGUMENT, "no buffer is bound as \"sum\"");

    OK(chipfork_state_bind(state, "sum", sum, CHIPFORK_I32, CHIPFORK_READ_WRITE));
    OK(call(false));
    REQUIRE(holds(sum, &(int32_t){5}));
    FAILS(call(true), KERNEL_FAILED, "as told");
    FAILS(chipfork_download(sum, &(int32_t){0}), UPSTREAM_FAILED, "as told");
    OK(chipfork_range_mark_valid(sum));

    OK(chipfork_state_bind_durable(state, "sum", sum, CHIPFORK_I32));
    FAILS(call(true), KERNEL_FAILED, "as told");
    REQUIRE(holds(sum, &(int32_t){15}));

    REQUIRE(chipfork_state_unbind(state, "sum", &existed) == CHIPFORK_OK && existed);
    REQUIRE(chipfork_state_unbind(state, "sum", &existed) == CHIPFORK_OK && !existed);
    FAILS(call(false), INVALID_ARGUMENT, "no buffer is bound");

    OK(chipfork_worker_restart(runtime, chip(0)));
    FAILS(chipfork_state_bind_durable(state, "sum", sum, CHIPFORK_I32), STALE_HANDLE, "");
    OK(chipfork_state_create(runtime, chip(0), &state));
    FAILS(call(false), INVALID_ARGUMENT, "no buffer is bound as \"step\"");
    finish(runtime);
}
