// Memory from a kernel's own allocator, as a buffer.
#include "check.h"

static chipfork_runtime *runtime;
static chipfork_stream *stream;
// In the worker.
static uint64_t destroyed;

static void destroy(void *memory) {
    free(memory);
    __atomic_add_fetch(&destroyed, 1, __ATOMIC_SEQ_CST);
}

// Offers a copy of its parameters, in an unaligned place of its reply.
static KERNEL(offer_a_copy) {
    chipfork_offer offer;
    char *copy = strdup(parameters);
    chipfork_status status = chipfork_context_offer(context, copy, 0, strlen(copy), destroy, copy, &offer);
    REQUIRE(status == CHIPFORK_OK || destroyed == 1);
    TRY(status);
    TRY(chipfork_context_reply(context, "9", 1));
    TRY(chipfork_context_reply(context, &offer, sizeof offer));
    return strcmp(parameters, "fail") ? CHIPFORK_OK : chipfork_fail(CHIPFORK_KERNEL_FAILED, "as told");
}

static KERNEL(count) { return reply_with(context, __atomic_load_n(&destroyed, __ATOMIC_SEQ_CST)); }

static chipfork_task *offer(chipfork_stream *on, const char *text) {
    chipfork_call call = {sizeof call, NULL, 0, text, strlen(text) + 1, NULL};
    return submit(on, kernel_of(runtime, offer_a_copy), call);
}

static uint64_t count_destroyed(void) {
    OK(chipfork_sync(runtime, PATIENCE));
    return reply_of(submit(stream, kernel_of(runtime, count), call_with(NULL, 0)), 0);
}

int main(void) {
    chipfork_main();
    chipfork_options options = with_chips(2);
    options.hosts = 1;
    runtime = start(options);
    stream = stream_on(runtime, 0, 0);

    const void *reply;
    chipfork_buffer *buffer, *none;
    chipfork_buffer_info info = {.size = sizeof info};
    OK(chipfork_task_reply(offer(stream, "mine"), 0, &reply, &(size_t){0}));
    const chipfork_offer *made = (const void *)((const char *)reply + 1);
    FAILS(chipfork_claim(runtime, 1, made, &none), STALE_HANDLE, "");
    OK(chipfork_claim(runtime, 0, made, &buffer));
    FAILS(chipfork_claim(runtime, 0, made, &none), STALE_HANDLE, "claimed already");
    FAILS(chipfork_claim(runtime, 0, &(chipfork_offer){{0}}, &none), INVALID_ARGUMENT, "is not what");
    OK(chipfork_buffer_describe(buffer, &info));
    REQUIRE(info.bytes == 4 && info.backing == CHIPFORK_DEVICE_MALLOC && info.owner == 0);
    REQUIRE(holds(range(buffer, 0, 4), "mine") && count_destroyed() == 0);
    OK(chipfork_buffer_release(buffer));
    REQUIRE(count_destroyed() == 1);

    FAILS(chipfork_task_wait(offer(stream, "fail"), PATIENCE), KERNEL_FAILED, "as told");
    REQUIRE(count_destroyed() == 2);
    OK(chipfork_task_release(offer(stream, "unread")));
    REQUIRE(count_destroyed() == 3);

    OK(chipfork_stream_create(runtime, (chipfork_worker_id){CHIPFORK_HOST, 0}, 0, &stream));
    FAILS(chipfork_task_wait(offer(stream, "host"), PATIENCE), NOT_SUPPORTED, "");
    finish(runtime);
}
