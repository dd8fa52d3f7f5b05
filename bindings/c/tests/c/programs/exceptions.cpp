// C++ kernels that throw or crash.
#include <sys/resource.h>

#include <stdexcept>

#include "check.h"

static KERNEL(tell_pid) { return reply_with(context, getpid()); }
static KERNEL(throw_error) { throw std::runtime_error("no such layer"); }
static KERNEL(throw_number) { throw 7; }
static KERNEL(crash) {
    puts("last words");
    return *static_cast<volatile chipfork_status *>(nullptr);
}

static int constructed = puts("constructed");

int main() {
    chipfork_main();
    REQUIRE(constructed > 0 && fflush(stdout) == 0);
    rlimit no_cores{0, 0};
    REQUIRE(setrlimit(RLIMIT_CORE, &no_cores) == 0);
    chipfork_runtime *runtime = start(with_chips(1));
    chipfork_stream *stream = stream_on(runtime, 0, 0);
    auto attempt = [&](chipfork_kernel_fn kernel) { return run(stream, kernel_of(runtime, kernel)); };
    auto pid = [&] { return reply_of(submit(stream, kernel_of(runtime, tell_pid), call_with(nullptr, 0)), 0); };

    uint64_t first = pid();
    FAILS(attempt(chipfork_catching<throw_error>), KERNEL_FAILED, "no such layer");
    FAILS(attempt(chipfork_catching<throw_number>), KERNEL_FAILED, "no std::exception");
    REQUIRE(pid() == first);
    FAILS(attempt(throw_error), WORKER_DIED, "SIGABRT");
    FAILS(attempt(crash), WORKER_DIED, "SIGSEGV");
    FACT("task", "subject");
    FACT("started", "1");
    REQUIRE(pid() != first);
    finish(runtime);
}
