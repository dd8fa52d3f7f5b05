/* A StarPU task that does nothing with three vectors, from submit to result. */
#include <starpu.h>

#include "timing.h"

#define VECTORS 3
#define LEN 256

static void nothing(void *buffers[], void *argument) {
    (void)buffers;
    (void)argument;
}

static struct starpu_codelet codelet = {
    .cpu_funcs = {nothing},
    .nbuffers = VECTORS,
    .modes = {STARPU_R, STARPU_R, STARPU_RW},
};
static starpu_data_handle_t handles[VECTORS];

static void check(int status, const char *call) {
    if (status == 0) return;
    fprintf(stderr, "starpu: %s gave %d\n", call, status);
    exit(1);
}

static struct starpu_task *submit(int is_synchronous) {
    struct starpu_task *task = starpu_task_create();
    task->cl = &codelet;
    task->synchronous = is_synchronous;
    task->detach = 0;
    for (int index = 0; index < VECTORS; index++) task->handles[index] = handles[index];
    check(starpu_task_submit(task), "starpu_task_submit");
    return task;
}

static void synchronous(void) { submit(1); }

/* Polling spares the submitter a sleep. Waiting then only frees the task. */
static void polled(void) {
    struct starpu_task *task = submit(0);
    while (!starpu_task_finished(task)) {}
    check(starpu_task_wait(task), "starpu_task_wait");
}

int main(void) {
    static float vectors[VECTORS][LEN];
    char peer[64];
    int major, minor, release;
    check(starpu_init(NULL), "starpu_init");
    check((int)starpu_worker_get_count() - 1, "counting spare workers");
    starpu_get_version(&major, &minor, &release);
    snprintf(peer, sizeof peer, "StarPU %d.%d.%d", major, minor, release);
    for (int index = 0; index < VECTORS; index++)
        starpu_vector_data_register(&handles[index], STARPU_MAIN_RAM, (uintptr_t)vectors[index],
                                    LEN, sizeof(float));
    report_round_trip(peer, "a synchronous task", synchronous);
    report_round_trip(peer, "polling starpu_task_finished", polled);
    for (int index = 0; index < VECTORS; index++) starpu_data_unregister(handles[index]);
    starpu_shutdown();
    return 0;
}
