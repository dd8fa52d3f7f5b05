// A shared object with a hook and kernels, which can also start a runtime of its own.
#include "check.h"

chipfork_status setup(const chipfork_worker_info *worker, const void *config, size_t bytes, void **state) {
    (void)worker, (void)state;
    return bytes && setenv("ANSWER", config, 1) == 0 ? CHIPFORK_OK : CHIPFORK_IO;
}

void teardown(void *state) { puts(state ? "a state" : "teardown"); }

KERNEL(answer) { return reply_with(context, atoi(getenv("ANSWER"))); }

static KERNEL(unexported) { return reply_with(context, 6); }

chipfork_kernel_fn unexported_kernel(void) { return unexported; }

void plugin_run(bool unused) {
    (void)unused;
    chipfork_runtime *runtime = start(with_chips(1));
    chipfork_task *task = submit(stream_on(runtime, 0, 0), kernel_of(runtime, unexported), call_with(NULL, 0));
    printf("%d\n", (int)reply_of(task, 0));
    finish(runtime);
}
