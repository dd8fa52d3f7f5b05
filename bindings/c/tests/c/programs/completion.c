// Callbacks and descriptors for a task's end.
#include "check.h"

#include <dirent.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <sys/wait.h>

static chipfork_runtime *runtime;
static chipfork_stream *stream;
static chipfork_kernel *kernel;
static pthread_t main_thread;
static sem_t called;

typedef struct {
    int calls;
    chipfork_status status;
} record;

static KERNEL(obey) {
    if (!parameter_bytes) return reply_with(context, 7);
    return chipfork_fail(CHIPFORK_KERNEL_FAILED, parameters);
}

static KERNEL(never_answer) { return chipfork_context_answer_later(context, &(chipfork_answer *){0}); }

static void note(chipfork_status status, const chipfork_error *error, void *user_data) {
    sigset_t blocked;
    REQUIRE(!pthread_equal(pthread_self(), main_thread));
    REQUIRE(!pthread_sigmask(SIG_BLOCK, NULL, &blocked) && sigismember(&blocked, SIGINT));
    REQUIRE(status == CHIPFORK_OK ? !error : chipfork_error_status(error) == status);
    record *seen = user_data;
    seen->calls++, seen->status = status;
    sem_post(&called);
}

static chipfork_task *plain(void) { return submit(stream, kernel, call_with(NULL, 0)); }

static chipfork_task *failing(void) {
    return submit(stream, kernel, (chipfork_call){sizeof(chipfork_call), NULL, 0, "no", 3, NULL});
}

static void watch_and_release(chipfork_task *task, record *seen) {
    OK(chipfork_task_on_ready(task, note, seen));
    OK(chipfork_task_release(task));
}

static void await_calls(int count) {
    while (count--) REQUIRE(!sem_wait(&called));
}

static bool was(record seen, chipfork_status status) { return seen.calls == 1 && seen.status == status; }

static bool is_readable(int fd, int milliseconds) {
    return poll(&(struct pollfd){fd, POLLIN, 0}, 1, milliseconds) == 1;
}

static int open_descriptors(void) {
    int count = 0;
    DIR *folder = opendir("/proc/self/fd");
    while (readdir(folder)) count++;
    closedir(folder);
    return count;
}

static void begin(void) {
    runtime = start(with_chips(2));
    stream = stream_on(runtime, 0, 0);
    kernel = kernel_of(runtime, obey);
}

static void every_end_is_told_once(void) {
    static record first, second, finished, failed, cancelled, killed, many[500];
    chipfork_signal *gate = hold(runtime, stream);
    chipfork_task *task = plain(), *withdrawn = plain();
    OK(chipfork_task_on_ready(task, note, &first));
    OK(chipfork_task_on_ready(task, note, &second));
    OK(chipfork_task_on_ready(withdrawn, note, &cancelled));
    OK(chipfork_task_cancel(withdrawn, &(bool){0}));
    watch_and_release(failing(), &failed);
    await_calls(1);
    REQUIRE(was(cancelled, CHIPFORK_CANCELLED) && !first.calls);
    OK(chipfork_signal_set(gate, 1));
    await_calls(3);
    REQUIRE(was(first, CHIPFORK_OK) && was(second, CHIPFORK_OK) && was(failed, CHIPFORK_KERNEL_FAILED));
    OK(chipfork_sync(runtime, PATIENCE));  // The callback has seen the failure.

    watch_and_release(task, &finished);
    for (int i = 0; i < 500; i++) {
        watch_and_release(plain(), &many[i]);
        // This thread then retires the tasks itself.
        if (i % 7 == 0) OK(chipfork_sync(runtime, PATIENCE));
    }
    await_calls(501);
    REQUIRE(was(finished, CHIPFORK_OK) && first.calls == 1);
    for (int i = 0; i < 500; i++) REQUIRE(was(many[i], CHIPFORK_OK));

    OK(chipfork_testing_kill_at(runtime, chip(0), CHIPFORK_KILL_BEFORE_DISPATCH));
    watch_and_release(plain(), &killed);
    await_calls(1);
    REQUIRE(was(killed, CHIPFORK_WORKER_DIED));
}

static void a_descriptor_becomes_readable_and_leaves_the_failure_unseen(void) {
    int before = open_descriptors(), fd, closed_early;
    chipfork_signal *gate = hold(runtime, stream);
    chipfork_task *task = failing();
    OK(chipfork_task_open_fd(task, &closed_early));
    OK(chipfork_task_open_fd(task, &fd));
    REQUIRE(!close(closed_early) && fcntl(fd, F_GETFD) == FD_CLOEXEC && !is_readable(fd, 0));
    OK(chipfork_task_release(task));
    OK(chipfork_signal_set(gate, 1));
    REQUIRE(is_readable(fd, -1) && !close(fd));
    FAILS(chipfork_sync(runtime, PATIENCE), KERNEL_FAILED, "no");

    // Callbacks run one at a time, so the library's descriptors are closed by this one's turn.
    watch_and_release(plain(), &(record){0});
    await_calls(1);
    REQUIRE(open_descriptors() == before);
}

static void a_group_is_ready_at_its_first_error_and_each_rank_has_its_own(void) {
    chipfork_group *group;
    chipfork_task *task;
    record seen = {0};
    OK(chipfork_group_create(runtime, (uint32_t[]){0, 1}, 2, &group));
    chipfork_signal *first = hold(runtime, stream), *second = hold(runtime, stream_on(runtime, 1, 0));
    chipfork_call calls[] = {{.size = sizeof *calls}, {sizeof *calls, NULL, 0, "rank one", 9, NULL}};
    OK(chipfork_group_submit(group, kernel, calls, 2, &task));
    OK(chipfork_task_on_ready(task, note, &seen));
    FAILS(chipfork_task_result_of(task, 0), INVALID_ARGUMENT, "callback");
    FAILS(chipfork_task_wait_rank(task, 0, 0), DEADLINE_EXCEEDED, "");
    OK(chipfork_signal_set(first, 1));
    OK(chipfork_task_wait_rank(task, 0, PATIENCE));
    OK(chipfork_signal_set(second, 1));
    await_calls(1);
    REQUIRE(was(seen, CHIPFORK_KERNEL_FAILED));
    FAILS(chipfork_task_wait_rank(task, 1, 0), KERNEL_FAILED, "rank one");
    FAILS(chipfork_task_wait_rank(task, 2, 0), INVALID_ARGUMENT, "no rank 2");
    OK(chipfork_task_result_of(task, 0));
    REQUIRE(reply_of(task, 0) == 7);

    seen.calls = 0;
    first = hold(runtime, stream);
    OK(chipfork_group_submit(group, kernel, calls, 2, &task));
    watch_and_release(task, &seen);
    await_calls(1);
    REQUIRE(was(seen, CHIPFORK_KERNEL_FAILED));
    OK(chipfork_signal_set(first, 1));
}

static void use_and_close(chipfork_status status, const chipfork_error *error, void *own_task) {
    REQUIRE(status == CHIPFORK_OK && !error && reply_of(own_task, 0) == 7 && reply_of(plain(), 0) == 7);
    OK(chipfork_task_release(own_task));
    finish(runtime);
    sem_post(&called);
}

static void a_callback_may_wait_submit_and_close(void) {
    chipfork_task *task = plain();
    OK(chipfork_task_on_ready(task, use_and_close, task));
    await_calls(1);
}

// Slow enough that a close which did not wait for it would return first.
static void note_slowly(chipfork_status status, const chipfork_error *error, void *user_data) {
    usleep(100000);
    note(status, error, user_data);
}

static void the_close_and_the_release_wait_for_callbacks(bool closes) {
    record held = {0}, late = {0}, afterwards = {0};
    int fd, status;
    chipfork_task *task;
    begin();
    task = submit(stream, kernel_of(runtime, never_answer), call_with(NULL, 0));
    OK(chipfork_task_on_ready(task, note_slowly, &late));
    OK(chipfork_task_release(task));
    hold(runtime, stream);
    OK(chipfork_task_on_ready(task = plain(), note, &held));
    OK(chipfork_task_open_fd(task, &fd));
    pid_t child = fork();
    if (!child) _exit(chipfork_task_on_ready(task, note, &held) != CHIPFORK_CLOSED);
    REQUIRE(waitpid(child, &status, 0) == child && status == 0);

    if (closes) chipfork_close(runtime, 0);
    else OK(chipfork_runtime_release(runtime));
    REQUIRE(held.calls == 1 && was(late, CHIPFORK_CLOSED) && is_readable(fd, 0));
    watch_and_release(task, &afterwards);
    await_calls(3);
    REQUIRE(was(afterwards, held.status));
}

static void the_supervisors_death_is_told(void) {
    record seen = {0};
    char path[64];
    uint32_t worker;
    int supervisor;
    begin();
    hold(runtime, stream);
    watch_and_release(plain(), &seen);
    OK(chipfork_worker_pid(runtime, chip(0), &worker));
    snprintf(path, sizeof path, "/proc/%u/stat", worker);
    REQUIRE(fscanf(fopen(path, "r"), "%*d (%*[^)]) %*c %d", &supervisor) == 1 && supervisor > 1);
    REQUIRE(!kill(supervisor, SIGKILL));
    await_calls(1);
    REQUIRE(was(seen, CHIPFORK_WORKER_DIED));
    FAILS(chipfork_fork_shm(runtime, 8, &(chipfork_buffer *){0}), WORKER_DIED, "");
    chipfork_close(runtime, 0);
}

int main(void) {
    chipfork_main();
    main_thread = pthread_self();
    sem_init(&called, 0, 0);
    begin();
    every_end_is_told_once();
    a_descriptor_becomes_readable_and_leaves_the_failure_unseen();
    a_group_is_ready_at_its_first_error_and_each_rank_has_its_own();
    a_callback_may_wait_submit_and_close();
    the_close_and_the_release_wait_for_callbacks(true);
    the_close_and_the_release_wait_for_callbacks(false);
    the_supervisors_death_is_told();
    REQUIRE(sem_trywait(&called) == -1);
}
