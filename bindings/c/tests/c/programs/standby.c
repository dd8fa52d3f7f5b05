// A worker that is pinned to one CPU, and whose standby takes over.
#include "check.h"

#include <sched.h>

static KERNEL(only_cpu) {
    cpu_set_t set;
    REQUIRE(sched_getaffinity(0, sizeof set, &set) == 0 && CPU_COUNT(&set) == 1);
    return reply_with(context, (uint64_t)sched_getcpu());
}

static KERNEL(die) {
    raise(SIGKILL);
    return CHIPFORK_OK;
}

int main(void) {
    chipfork_main();
    uint32_t cpu = 1023, standby, successor;
    chipfork_worker_cpus pinned = {chip(0), &cpu, 1};
    chipfork_options options = with_chips(1);
    options.worker_cpus = &pinned;
    options.worker_cpus_count = 1;
    options.standby = 1;
    chipfork_runtime *runtime;
    FAILS(chipfork_start(&options, &runtime), INVALID_ARGUMENT, "CPU 1023");

    cpu = (uint32_t)sched_getcpu();
    runtime = start(options);
    chipfork_stream *stream = stream_on(runtime, 0, 0);
    OK(chipfork_worker_wait_standby(runtime, chip(0), PATIENCE, &standby));
    REQUIRE(run(stream, kernel_of(runtime, die)) == CHIPFORK_WORKER_DIED);
    OK(chipfork_worker_pid(runtime, chip(0), &successor));
    REQUIRE(successor == standby);
    chipfork_task *task = submit(stream, kernel_of(runtime, only_cpu), call_with(NULL, 0));
    OK(chipfork_task_wait(task, PATIENCE));
    REQUIRE(reply_of(task, 0) == cpu);
    finish(runtime);
    return 0;
}
