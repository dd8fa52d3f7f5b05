// Scales a vector on a chip, with one of the program's own functions as the kernel.
#include <chipfork.h>
#include <stdio.h>
#include <stdlib.h>

#define TRY(call) \
    do { chipfork_status status = (call); if (status != CHIPFORK_OK) return status; } while (0)

static chipfork_status scale(const chipfork_context *context, const void *parameters, size_t bytes) {
    const void *x;
    void *y;
    size_t count, room;
    TRY(chipfork_context_read(context, 0, CHIPFORK_F32, &x, &count));
    TRY(chipfork_context_write(context, 1, CHIPFORK_F32, &y, &room));
    if (count != room || bytes != sizeof(float))
        return chipfork_fail(CHIPFORK_INVALID_ARGUMENT, "scale takes two equal vectors and a float");
    for (size_t i = 0; i < count; i++)
        ((float *)y)[i] = *(const float *)parameters * ((const float *)x)[i];
    return CHIPFORK_OK;
}

static void check(chipfork_status status) {
    if (status == CHIPFORK_OK) return;
    fprintf(stderr, "%s\n", chipfork_error_message(chipfork_last_error()));
    exit(1);
}

int main(void) {
    chipfork_main();

    chipfork_runtime *runtime;
    chipfork_stream *chip;
    chipfork_kernel *kernel;
    chipfork_buffer *x, *y;
    float values[] = {1, 2, 3}, factor = 2;
    chipfork_options options = {.size = sizeof options, .chips = 1};
    check(chipfork_start(&options, &runtime));
    check(chipfork_stream_create(runtime, (chipfork_worker_id){CHIPFORK_CHIP, 0}, 0, &chip));
    check(chipfork_kernel_from_function(runtime, "scale", scale, &kernel));
    check(chipfork_fork_shm(runtime, sizeof values, &x));
    check(chipfork_device_malloc(runtime, 0, sizeof values, &y));

    chipfork_arg args[] = {{{x, 0, sizeof values}, CHIPFORK_F32, CHIPFORK_READ},
                           {{y, 0, sizeof values}, CHIPFORK_F32, CHIPFORK_WRITE}};
    chipfork_call call = {.size = sizeof call, .args = args, .arg_count = 2,
                          .parameters = &factor, .parameter_bytes = sizeof factor};
    check(chipfork_upload(args[0].range, values));
    check(chipfork_submit(chip, kernel, &call, NULL));
    check(chipfork_download(args[1].range, values));  // Waits for the task that writes y.
    printf("%g %g %g\n", values[0], values[1], values[2]);

    check(chipfork_close(runtime, CHIPFORK_FOREVER));
    chipfork_buffer_release(x);
    chipfork_buffer_release(y);
    chipfork_kernel_release(kernel);
    chipfork_stream_release(chip);
    chipfork_runtime_release(runtime);
}
