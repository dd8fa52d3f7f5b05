// Device kernels from source, on the OpenCL driver that the first argument names.
#include "check.h"

static KERNEL(look_at_the_device) {
    chipfork_span span = {.size = sizeof span};
    void *queue = NULL;
    TRY(chipfork_context_span(context, 0, &span));
    TRY(chipfork_context_native_stream(context, &queue));
    return reply_with(context, queue && span.device ? span.offset : 0);
}

static KERNEL(name_the_device) {
    chipfork_worker_info worker = {.size = sizeof worker};
    TRY(chipfork_context_worker(context, &worker));
    return reply_with(context, worker.device);
}

int main(int argc, char **argv) {
    chipfork_main();
    REQUIRE(argc == 2);
    chipfork_variable environment[] = {{.name = "OCL_ICD_VENDORS", .value = argv[1]},
                                       {.name = "POCL_DEVICES", .value = "pthread pthread"},
                                       {.name = "POCL_CACHE_DIR", .value = "cache"}};
    chipfork_options options = with_chips(1);
    options.backend = "opencl";
    options.env = environment, options.env_count = 3;
    options.devices = (uint32_t[]){1, 1}, options.device_count = 2;
    chipfork_runtime *runtime;
    FAILS(chipfork_start(&options, &runtime), INVALID_ARGUMENT, "2 numbers for 1 chips");
    options.chips = 0;
    runtime = start(options);
    chipfork_kernel *namer = kernel_of(runtime, name_the_device);
    REQUIRE(reply_of(submit(stream_on(runtime, 1, 0), namer, call_with(NULL, 0)), 0) == 1);
    chipfork_stream *stream = stream_on(runtime, 0, 0);
    chipfork_chip_info info = {.size = sizeof info};
    OK(chipfork_chip_describe(runtime, 0, &info));
    REQUIRE(!strcmp(info.source_language, "opencl-c"));

    chipfork_buffer *buffer;
    chipfork_kernel *kernel;
    chipfork_task *task;
    int32_t step = 10;
    chipfork_program program = {
        .size = sizeof program, .entry = "ramp", .options = (const char *[]){"-DBASE=5"}, .option_count = 1,
        .source = "kernel void ramp(int step, global int *y) { y[get_global_id(0)] = BASE + step * get_global_id(0); }"};
    OK(chipfork_kernel_from_program(runtime, &program, &kernel));
    OK(chipfork_device_malloc(runtime, 0, 16, &buffer));
    chipfork_launch_arg args[] = {{.value = &step, .value_bytes = sizeof step},
                                  {.arg = {{buffer, 0, 16}, CHIPFORK_I32, CHIPFORK_WRITE}}};
    chipfork_launch_options launch = {
        .size = sizeof launch, .blocks = {2, 1, 1}, .threads = {2, 1, 1}, .args = args, .arg_count = 2};
    OK(chipfork_launch(stream, kernel, &launch, NULL));
    REQUIRE(holds(range(buffer, 0, 16), (int32_t[]){5, 15, 25, 35}));

    chipfork_recording *recording;
    chipfork_graph *graph;
    uint32_t input;
    OK(chipfork_record(runtime, &recording));
    OK(chipfork_recording_input(recording, &input));
    chipfork_launch_options recorded = launch;
    recorded.args = (chipfork_launch_arg[]){chipfork_input_arg(recording, input), args[1]};
    OK(chipfork_launch(stream, kernel, &recorded, NULL));
    OK(chipfork_recording_finish(recording, &graph));
    OK(chipfork_graph_launch(graph, &(chipfork_input_value){&(int32_t){100}, 4}, 1, NULL));
    REQUIRE(holds(range(buffer, 0, 16), (int32_t[]){5, 105, 205, 305}));

    chipfork_arg tail = {{buffer, 8, 8}, CHIPFORK_I32, CHIPFORK_READ};
    REQUIRE(reply_of(submit(stream, kernel_of(runtime, look_at_the_device), call_with(&tail, 1)), 0) == 8);

    program.option_count = 0;
    OK(chipfork_kernel_from_program(runtime, &program, &kernel));
    OK(chipfork_launch(stream, kernel, &launch, &task));
    FAILS(chipfork_task_wait(task, CHIPFORK_FOREVER), KERNEL_COMPILE_FAILED, "");
    FACT("log", "BASE");
    finish(runtime);
}
