// A program that never calls chipfork_main. It runs in the prefix that it was built against.
#include "check.h"

#include <dlfcn.h>

static KERNEL(own) { return CHIPFORK_OK; }

static chipfork_kernel *named(chipfork_runtime *runtime, const char *library, const char *symbol) {
    chipfork_kernel *kernel;
    OK(chipfork_kernel_from_symbol(runtime, library, symbol, &kernel));
    return kernel;
}

static void kernels_come_from_shared_objects(void) {
    chipfork_options options = with_chips(1);
    options.init_library = "./library.so", options.init_symbol = "setup";
    options.init_config = "42", options.init_config_bytes = 3;
    chipfork_runtime *runtime;
    options.destroy_symbol = "absent";
    FAILS(chipfork_start(&options, &runtime), START_FAILED, "absent");
    options.destroy_symbol = "teardown";
    runtime = start(options);
    chipfork_stream *stream = stream_on(runtime, 0, 0);
    chipfork_kernel *kernel = named(runtime, "./library.so", "answer");
    REQUIRE(reply_of(submit(stream, kernel, call_with(NULL, 0)), 0) == 42);
    OK(chipfork_kernel_release(kernel));
    FAILS(run(stream, named(runtime, "./library.so", "question")), KERNEL_COMPILE_FAILED, "question");
    FAILS(run(stream, named(runtime, "./missing.so", "answer")), KERNEL_COMPILE_FAILED, "missing.so");
    FAILS(chipfork_kernel_from_function(runtime, "own", own, &kernel), NOT_SUPPORTED, "chipfork_main");
    finish(runtime);
}

static void a_replaced_library_is_not_run(void) {
    chipfork_runtime *runtime = start(with_chips(1));
    void *library = dlopen("./library.so", RTLD_NOW);
    chipfork_kernel_fn function = ((chipfork_kernel_fn(*)(void))dlsym(library, "unexported_kernel"))();
    REQUIRE(system("cp library.so newer && mv newer library.so") == 0);
    FAILS(run(stream_on(runtime, 0, 0), kernel_of(runtime, function)), KERNEL_COMPILE_FAILED,
          "not the file that the application loaded");
    finish(runtime);
}

static void the_helper_must_exist_and_get_the_same_library(void) {
    chipfork_options options = with_chips(1);
    chipfork_runtime *runtime;
    uint32_t chips = 0;
    REQUIRE(rename("lib/chipfork/supervisor", "moved") == 0);
    FAILS(chipfork_start(&options, &runtime), NOT_SUPPORTED, "call `chipfork_main` first");
    options.supervisor = "./moved";
    OK(chipfork_count_chips(&options, &chips));
    REQUIRE(chips > 0);
    REQUIRE(system("cp lib/libchipfork.so.0 newer && mv newer lib/libchipfork.so.0") == 0);
    FAILS(chipfork_start(&options, &runtime), START_FAILED, "same build");
}

int main(void) {
    puts("main");
    fflush(stdout);
    kernels_come_from_shared_objects();
    a_replaced_library_is_not_run();
    the_helper_must_exist_and_get_the_same_library();
}
