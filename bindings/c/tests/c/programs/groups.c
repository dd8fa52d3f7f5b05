// Group tasks and collectives.
#include "check.h"

static chipfork_runtime *runtime;
static chipfork_group *group;
// Rank 0 is chip 1.
static const uint32_t chips[] = {1, 0};
static chipfork_buffer *windows[2];

static KERNEL(meet) {
    chipfork_context_info task = {.size = sizeof task};
    chipfork_worker_info worker = {.size = sizeof worker};
    void *state;
    if (parameter_bytes) return chipfork_fail(CHIPFORK_KERNEL_FAILED, parameters);
    TRY(chipfork_context_describe(context, &task));
    TRY(chipfork_context_worker(context, &worker));
    TRY(chipfork_context_barrier(context));
    bool has_state = chipfork_context_state(context, &state) == CHIPFORK_OK;
    return reply_with(context, has_state * 1000 + task.group_size * 100 + task.rank * 10 + worker.id.index);
}

static void ranks_meet_or_fail_together(void) {
    chipfork_kernel *kernel = kernel_of(runtime, meet);
    chipfork_task *task;
    struct { chipfork_call call; uint64_t newer; } grown[2] = {{.call.size = sizeof grown[0]},
                                                              {.call.size = sizeof grown[0]}};
    OK(chipfork_group_submit(group, kernel, &grown[0].call, 2, &task));
    REQUIRE(reply_of(task, 0) == 201 && reply_of(task, 1) == 210);

    chipfork_call calls[2] = {call_with(NULL, 0), call_with(NULL, 0)};
    for (int rank = 0; rank < 2; rank++) {
        chipfork_state *state;
        OK(chipfork_state_create(runtime, chip(chips[rank]), &state));
        calls[rank].state = state;
    }
    OK(chipfork_group_submit(group, kernel, calls, 2, &task));
    REQUIRE(reply_of(task, 1) == 1210);
    FAILS(chipfork_group_submit(group, kernel, calls, 1, &task), INVALID_ARGUMENT, "2 ranks");
    calls[1].parameters = "not today", calls[1].parameter_bytes = 10;
    OK(chipfork_group_submit(group, kernel, calls, 2, &task));
    FAILS(chipfork_task_wait(task, PATIENCE), KERNEL_FAILED, "not today");
}

// Each rank's `count` numbers from number `first` on.
#define PARTS(first, count) \
    (chipfork_range[]){{windows[0], 4 * first, 4 * count}, {windows[1], 4 * first, 4 * count}}
#define HOLDS(rank, first, ...) \
    REQUIRE(holds(range(windows[rank], 4 * first, sizeof((int32_t[]){__VA_ARGS__})), (int32_t[]){__VA_ARGS__}))

static void collectives_give_each_rank_its_part(void) {
    OK(chipfork_upload(range(windows[0], 0, 8), (int32_t[]){1, -20}));
    OK(chipfork_upload(range(windows[1], 0, 8), (int32_t[]){-3, 40}));
    OK(chipfork_all_gather(group, PARTS(0, 2), PARTS(2, 4), 2, NULL));
    HOLDS(1, 2, 1, -20, -3, 40);
    OK(chipfork_all_to_all(group, PARTS(0, 2), PARTS(2, 2), 2, NULL));
    HOLDS(1, 2, -20, 40);
    OK(chipfork_reduce_scatter(group, PARTS(0, 2), PARTS(2, 1), 2, CHIPFORK_I32, CHIPFORK_MIN, NULL));
    HOLDS(0, 2, -3);
    OK(chipfork_reduce_scatter(group, PARTS(0, 2), PARTS(2, 1), 2, CHIPFORK_I32, CHIPFORK_MAX, NULL));
    HOLDS(1, 2, 40);
    OK(chipfork_broadcast(group, PARTS(2, 1), 2, 1, NULL));
    HOLDS(0, 2, 40);
    OK(chipfork_all_reduce(group, PARTS(0, 2), 2, CHIPFORK_I32, CHIPFORK_SUM, NULL));
    HOLDS(0, 0, -2, 20);
    FAILS(chipfork_all_reduce(group, PARTS(0, 2), 2, CHIPFORK_I32, 9, NULL), INVALID_ARGUMENT,
          "chipfork_reduce_op");
}

static void a_deadline_ends_the_wait_for_a_late_rank(void) {
    chipfork_group *timed;
    chipfork_signal *gate;
    chipfork_task *task;
    OK(chipfork_signal_create(runtime, &gate));
    OK(chipfork_wait_value(stream_on(runtime, 0, 0), gate, 1, NULL));
    OK(chipfork_group_with_deadline(group, 20 * MILLISECOND, &timed));
    OK(chipfork_broadcast(timed, PARTS(0, 1), 2, 0, &task));
    FAILS(chipfork_task_wait(task, CHIPFORK_FOREVER), DEADLINE_EXCEEDED, "");
    OK(chipfork_signal_set(gate, 1));
    OK(chipfork_group_release(timed));
}

int main(void) {
    chipfork_main();
    chipfork_options options = with_chips(2);
    options.stop_grace_ns = PATIENCE;
    runtime = start(options);
    OK(chipfork_group_create(runtime, chips, 2, &group));
    for (int rank = 0; rank < 2; rank++) {
        OK(chipfork_vmm_window(runtime, chips[rank], 24, 0, &windows[rank]));
        OK(chipfork_window_set_grant(windows[rank], chips[1 - rank], CHIPFORK_READ));
    }
    ranks_meet_or_fail_together();
    collectives_give_each_rank_its_part();
    a_deadline_ends_the_wait_for_a_late_rank();
    finish(runtime);
}
