// Streamed items, late answers, and one rank's answer.
#include "check.h"

#include <pthread.h>

static chipfork_runtime *runtime;
static chipfork_stream *stream;
// In a worker: the answer that `promise` has left for a later kernel.
static chipfork_answer *owed;

static KERNEL(count_then_fail) {
    for (uint64_t number = 0; number < 3000; number++)
        TRY(chipfork_context_emit(context, &number, sizeof number));
    TRY(chipfork_context_emit(context, NULL, 0));
    return chipfork_fail(CHIPFORK_KERNEL_FAILED, "out of numbers");
}

static KERNEL(endless) {
    for (;;) TRY(chipfork_context_emit(context, "x", 1));
}

static KERNEL(promise) { return chipfork_context_answer_later(context, &owed); }

static void *answer_seven(void *answer) {
    uint64_t number = 7;
    OK(chipfork_answer_emit(answer, "item", 4));
    OK(chipfork_answer_reply(answer, &number, sizeof number));
    OK(chipfork_answer_release(answer));
    return NULL;
}

static KERNEL(keep) {
    pthread_t thread;
    REQUIRE(pthread_create(&thread, NULL, answer_seven, owed) == 0 && pthread_detach(thread) == 0);
    return CHIPFORK_OK;
}

static KERNEL(refuse) {
    bool should_stop = true;
    TRY(chipfork_answer_should_stop(owed, &should_stop));
    REQUIRE(!should_stop);
    TRY(chipfork_answer_fail(owed, CHIPFORK_IO, "no such key"));
    return chipfork_answer_release(owed);
}

static KERNEL(forget) { return chipfork_answer_release(owed); }

// Rank 1 answers at once, and the others late.
static KERNEL(only_rank_1_is_quick) {
    chipfork_context_info info = {.size = sizeof info};
    TRY(chipfork_context_describe(context, &info));
    return info.rank == 1 ? reply_with(context, 11) : chipfork_context_answer_later(context, &owed);
}

static chipfork_task *begin(chipfork_kernel_fn function) {
    return submit(stream, kernel_of(runtime, function), call_with(NULL, 0));
}

static chipfork_items *items_of(chipfork_task *task) {
    chipfork_items *items;
    OK(chipfork_task_items(task, 0, &items));
    return items;
}

static void items_come_in_order_and_then_the_error(void) {
    chipfork_task *task = begin(count_then_fail);
    chipfork_items *items;
    FAILS(chipfork_task_items(task, 1, &items), INVALID_ARGUMENT, "no rank 1");
    items = items_of(task);
    OK(chipfork_task_release(task));
    const void *data;
    size_t bytes;
    for (uint64_t number = 0; number < 3000; number++) {
        OK(chipfork_items_next(items, PATIENCE, &data, &bytes));
        REQUIRE(bytes == sizeof number && memcmp(data, &number, bytes) == 0);
    }
    OK(chipfork_items_next(items, PATIENCE, &data, &bytes));
    REQUIRE(data && bytes == 0);
    FAILS(chipfork_items_next(items, PATIENCE, &data, &bytes), KERNEL_FAILED, "out of numbers");
    OK(chipfork_items_next(items, PATIENCE, &data, &bytes));
    REQUIRE(!data);
    OK(chipfork_items_release(items));
}

static void releasing_the_reader_stops_the_kernel(void) {
    chipfork_task *task = begin(endless);
    chipfork_items *items = items_of(task);
    const void *data;
    size_t bytes;
    OK(chipfork_items_next(items, PATIENCE, &data, &bytes));
    OK(chipfork_items_release(items));
    REQUIRE(chipfork_task_wait(task, PATIENCE) == CHIPFORK_CANCELLED);
}

static void later_tasks_run_before_a_late_answer(void) {
    chipfork_task *task = begin(promise);
    chipfork_items *items = items_of(task);
    const void *data;
    size_t bytes;
    FAILS(chipfork_items_next(items, MILLISECOND, &data, &bytes), DEADLINE_EXCEEDED, "timeout");
    OK(run(stream, kernel_of(runtime, keep)));
    OK(chipfork_items_next(items, PATIENCE, &data, &bytes));
    REQUIRE(bytes == 4 && memcmp(data, "item", 4) == 0 && reply_of(task, 0) == 7);

    task = begin(promise);
    OK(run(stream, kernel_of(runtime, refuse)));
    FAILS(chipfork_task_wait(task, PATIENCE), IO, "no such key");
    task = begin(promise);
    OK(run(stream, kernel_of(runtime, forget)));
    FAILS(chipfork_task_wait(task, PATIENCE), KERNEL_FAILED, "dropped");
}

static void one_rank_answers_and_another_fails_later(void) {
    chipfork_group *group;
    chipfork_task *task;
    chipfork_call calls[] = {call_with(NULL, 0), call_with(NULL, 0)};
    OK(chipfork_group_create(runtime, (uint32_t[]){0, 1}, 2, &group));
    OK(chipfork_group_submit(group, kernel_of(runtime, only_rank_1_is_quick), calls, 2, &task));
    FAILS(chipfork_task_result_of(task, 2), INVALID_ARGUMENT, "no rank 2");
    OK(chipfork_task_result_of(task, 1));
    REQUIRE(reply_of(task, 0) == 11);
    OK(run(stream, kernel_of(runtime, refuse)));
    FAILS(chipfork_sync(runtime, PATIENCE), IO, "no such key");
}

int main(void) {
    chipfork_main();
    runtime = start(with_chips(2));
    stream = stream_on(runtime, 0, 0);
    items_come_in_order_and_then_the_error();
    releasing_the_reader_stops_the_kernel();
    later_tasks_run_before_a_late_answer();
    one_rank_answers_and_another_fails_later();
    finish(runtime);
}
