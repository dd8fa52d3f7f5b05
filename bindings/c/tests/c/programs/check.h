// What the test programs share. They leave handles for the end of the process to free.
#pragma once
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <chipfork.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MILLISECOND UINT64_C(1000000)
#define PATIENCE (30000 * MILLISECOND)

static inline void require(bool holds, const char *what, const char *file, int line) {
    if (holds) return;
    fprintf(stderr, "%s:%d: not so: %s\nthe last error: %s\n", file, line, what,
            chipfork_error_message(chipfork_last_error()));
    exit(1);
}

static inline bool says(const char *text, const char *words) { return text && strstr(text, words); }

#define REQUIRE(holds) require(holds, #holds, __FILE__, __LINE__)
#define OK(call) REQUIRE((call) == CHIPFORK_OK)
#define FAILS(call, status, words) \
    REQUIRE((call) == CHIPFORK_##status && says(chipfork_error_message(chipfork_last_error()), words))
#define FACT(name, value) REQUIRE(says(chipfork_error_fact(chipfork_last_error(), name), value))
#define TRY(call) \
    do { chipfork_status tried = (call); if (tried != CHIPFORK_OK) return tried; } while (0)
#define KERNEL(name) \
    chipfork_status name(__attribute__((unused)) const chipfork_context *context, \
                         __attribute__((unused)) const void *parameters, \
                         __attribute__((unused)) size_t parameter_bytes)

static inline chipfork_worker_id chip(uint32_t index) {
    chipfork_worker_id worker = {CHIPFORK_CHIP, index};
    return worker;
}

static inline chipfork_range range(const chipfork_buffer *buffer, uint64_t offset, uint64_t bytes) {
    chipfork_range made = {buffer, offset, bytes};
    return made;
}

static inline chipfork_options with_chips(uint32_t chips) {
    chipfork_options options;
    memset(&options, 0, sizeof options);
    options.size = sizeof options;
    options.chips = chips;
    return options;
}

static inline chipfork_runtime *start(chipfork_options options) {
    chipfork_runtime *runtime;
    OK(chipfork_start(&options, &runtime));
    return runtime;
}

static inline void finish(chipfork_runtime *runtime) {
    OK(chipfork_close(runtime, PATIENCE));
    OK(chipfork_runtime_release(runtime));
}

static inline chipfork_stream *stream_on(chipfork_runtime *runtime, uint32_t index, uint32_t lane) {
    chipfork_stream *stream;
    OK(chipfork_stream_create(runtime, chip(index), lane, &stream));
    return stream;
}

static inline chipfork_kernel *kernel_of(chipfork_runtime *runtime, chipfork_kernel_fn function) {
    chipfork_kernel *kernel;
    OK(chipfork_kernel_from_function(runtime, "subject", function, &kernel));
    return kernel;
}

static inline chipfork_call call_with(const chipfork_arg *args, size_t count) {
    chipfork_call call = {sizeof call, args, count, NULL, 0, NULL};
    return call;
}

static inline chipfork_task *submit(chipfork_stream *on, chipfork_kernel *kernel, chipfork_call call) {
    chipfork_task *task;
    OK(chipfork_submit(on, kernel, &call, &task));
    return task;
}

// Runs a kernel without arguments, and returns its task's status.
static inline chipfork_status run(chipfork_stream *on, chipfork_kernel *kernel) {
    return chipfork_task_wait(submit(on, kernel, call_with(NULL, 0)), PATIENCE);
}

// Holds a stream until the result is set to 1.
static inline chipfork_signal *hold(chipfork_runtime *runtime, chipfork_stream *stream) {
    chipfork_signal *gate;
    OK(chipfork_signal_create(runtime, &gate));
    OK(chipfork_wait_value(stream, gate, 1, NULL));
    return gate;
}

static inline chipfork_status reply_with(const chipfork_context *context, uint64_t number) {
    return chipfork_context_reply(context, &number, sizeof number);
}

static inline uint64_t reply_of(chipfork_task *task, uint32_t rank) {
    const void *data;
    size_t bytes;
    uint64_t number;
    OK(chipfork_task_reply(task, rank, &data, &bytes));
    REQUIRE(bytes == sizeof number);
    memcpy(&number, data, bytes);
    return number;
}

static inline bool holds(chipfork_range where, const void *expected) {
    char found[64];
    REQUIRE(where.bytes <= sizeof found);
    OK(chipfork_download(where, found));
    return memcmp(found, expected, where.bytes) == 0;
}
