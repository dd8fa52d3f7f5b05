// Backings, and the built-in tasks that move data.
#include "check.h"

static chipfork_runtime *runtime;
static chipfork_stream *first, *second;
static chipfork_buffer *shared, *named, *private, *window;

static chipfork_buffer_info describe(chipfork_buffer *buffer) {
    chipfork_buffer_info info = {.size = sizeof info};
    OK(chipfork_buffer_describe(buffer, &info));
    return info;
}

static void every_backing_holds_what_is_uploaded(void) {
    chipfork_buffer *buffers[] = {shared, named, private, window};
    chipfork_backing backings[] = {CHIPFORK_FORK_SHM, CHIPFORK_POSIX_SHM, CHIPFORK_DEVICE_MALLOC,
                                   CHIPFORK_VMM_WINDOW};
    for (int i = 0; i < 4; i++) {
        OK(chipfork_upload(range(buffers[i], 2, 3), "abc"));
        REQUIRE(holds(range(buffers[i], 0, 6), "\0\0abc\0"));
        chipfork_buffer_info info = describe(buffers[i]);
        REQUIRE(info.backing == backings[i] && info.bytes == 16 && info.owner == (i < 2 ? -1 : 0));
        REQUIRE(i < 2 ? !memcmp((char *)info.host + 2, "abc", 3) : !info.host);
    }
    chipfork_buffer *attached;
    OK(chipfork_attach(runtime, describe(named).name, &attached));
    REQUIRE(holds(range(attached, 2, 3), "abc"));
    OK(chipfork_buffer_release(attached));
}

static void a_chip_counts_its_memory(void) {
    chipfork_chip_info info = {.size = sizeof info};
    chipfork_buffer *taken;
    uint64_t left, total;
    OK(chipfork_chip_describe(runtime, 1, &info));
    REQUIRE(!strcmp(info.backend, "cpu") && info.memory == 1 << 24);
    REQUIRE(info.capabilities == (CHIPFORK_CAPABILITY_WINDOWS | CHIPFORK_CAPABILITY_HOST_ADDRESSABLE));
    OK(chipfork_device_malloc(runtime, 1, 100, &taken));
    OK(chipfork_chip_memory(runtime, 1, &left, &total));
    REQUIRE(left == info.memory - 100 && total == info.memory);
    OK(chipfork_copy_staged(runtime, range(private, 2, 3), range(taken, 0, 3)));
    REQUIRE(holds(range(taken, 0, 3), "abc"));
    OK(chipfork_buffer_release(taken));
    OK(chipfork_sync(runtime, PATIENCE));
    OK(chipfork_chip_memory(runtime, 1, &left, &total));
    REQUIRE(left == info.memory);
}

static void a_peer_needs_a_grant(void) {
    chipfork_range theirs = range(window, 0, 4), ours = range(shared, 0, 4);
    FAILS(chipfork_copy(second, theirs, ours, NULL), UNSUPPORTED_ENDPOINT_RELATION, "no grant");
    FACT("backing", "VMM_WINDOW");
    FACT("worker", "chip 1");
    FACT("chip", "1");
    REQUIRE(!chipfork_error_fact(chipfork_last_error(), "signal"));
    OK(chipfork_window_set_grant(window, 1, CHIPFORK_READ));
    OK(chipfork_copy(second, theirs, ours, NULL));
    FAILS(chipfork_copy(second, ours, theirs, NULL), ACCESS_DENIED, "only read");
    OK(chipfork_window_set_grant(window, 1, CHIPFORK_READ_WRITE));
    OK(chipfork_inject(second, theirs, "peer", NULL));
    OK(chipfork_window_set_grant(window, 1, CHIPFORK_NO_ACCESS));
    FAILS(chipfork_copy(second, theirs, ours, NULL), UNSUPPORTED_ENDPOINT_RELATION, "no grant");
}

static void a_window_grows_in_place(void) {
    uint16_t value = 0x6261;
    FAILS(chipfork_upload(range(window, 99996, 4), "late"), OUT_OF_BOUNDS, "16");
    OK(chipfork_window_grow(window, 100000));
    OK(chipfork_fill(first, range(window, 99996, 4), CHIPFORK_U16, &value, NULL));
    REQUIRE(holds(range(window, 0, 4), "peer") && holds(range(window, 99994, 6), "\0\0abab"));
    REQUIRE(describe(window).bytes == 100000 && describe(window).capacity == 1 << 20);
}

static void a_signal_holds_one_stream_for_another(void) {
    chipfork_stream *side = stream_on(runtime, 0, 1);
    chipfork_signal *signal;
    uint64_t value;
    OK(chipfork_signal_create(runtime, &signal));
    OK(chipfork_wait_value(side, signal, 7, NULL));
    OK(chipfork_inject(side, range(shared, 0, 4), "held", NULL));
    FAILS(chipfork_range_wait(range(shared, 0, 4), CHIPFORK_READ, MILLISECOND), DEADLINE_EXCEEDED, "");
    OK(chipfork_write_value(first, signal, 7, NULL));
    OK(chipfork_range_wait(range(shared, 0, 4), CHIPFORK_READ, PATIENCE));
    OK(chipfork_signal_get(signal, &value));
    REQUIRE(value == 7 && !memcmp(describe(shared).host, "held", 4));
    OK(chipfork_signal_release(signal));
    OK(chipfork_inject_limit(side, &value));
    FAILS(chipfork_inject(side, range(window, 0, value + 1), calloc(value + 1, 1), NULL),
          NOT_SUPPORTED, "inject limit");
}

static void a_file_goes_out_and_comes_back(void) {
    chipfork_task *task;
    OK(chipfork_write_file(first, range(window, 0, 4), "not-utf8-\xff", 2, 0, &task));
    REQUIRE(reply_of(task, 0) == 4);
    OK(chipfork_read_file(first, range(private, 0, 16), "not-utf8-\xff", 3, CHIPFORK_FILE_BUFFERED, &task));
    REQUIRE(reply_of(task, 0) == 3 && holds(range(private, 0, 3), "eer"));
    OK(chipfork_read_file(first, range(private, 0, 16), "missing", 0, 0, &task));
    FAILS(chipfork_task_wait(task, PATIENCE), IO, "missing");
    FACT("errno", "2");
}

int main(void) {
    chipfork_options options = with_chips(2);
    options.chip_memory = 1 << 24;
    runtime = start(options);
    first = stream_on(runtime, 0, 0), second = stream_on(runtime, 1, 0);
    OK(chipfork_fork_shm(runtime, 16, &shared));
    OK(chipfork_posix_shm(runtime, 16, &named));
    OK(chipfork_device_malloc(runtime, 0, 16, &private));
    OK(chipfork_vmm_window(runtime, 0, 16, 1 << 20, &window));
    every_backing_holds_what_is_uploaded();
    a_chip_counts_its_memory();
    a_peer_needs_a_grant();
    a_window_grows_in_place();
    a_signal_holds_one_stream_for_another();
    a_file_goes_out_and_comes_back();
    finish(runtime);

    // Other handles outlive the runtime's.
    REQUIRE(holds(range(shared, 0, 4), "held"));
    FAILS(chipfork_inject(first, range(shared, 0, 1), "x", NULL), CLOSED, "");
    OK(chipfork_buffer_release(window));
    OK(chipfork_stream_release(first));
}
