"""Deaths, closing, forks of the application, and exits without a close."""

import ctypes
import os
import resource
import signal
import socket
import sys
import time
from concurrent import futures
from pathlib import Path

import pytest

import chipfork
from rig import (
    DEADLINE,
    eventually,
    failure,
    finish,
    is_gone,
    kill,
    refused,
    run_script,
    start_script,
)


def crash():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def test_a_crash_fails_its_task_and_the_queue_and_a_replacement_serves():
    with chipfork.Runtime(chips=1, ring_slots=4) as rt:
        chip, events, gate = rt.chips[0], rt.events(), rt.signal()
        chip.wait_value(gate, 1)
        tasks = [chip.submit(crash), chip.submit(int), chip.submit(int)]
        with futures.ThreadPoolExecutor(1) as pool:
            blocked = pool.submit(lambda: [chip.submit(int) for _ in range(8)])
            gate.set(1)
            assert not futures.wait(tasks + blocked.result(DEADLINE), DEADLINE).not_done
        errors = list(map(failure, tasks))
        assert [error.code for error in errors] == ["WORKER_DIED"] * 3
        assert errors[0].facts["signal"] == signal.SIGSEGV
        assert [error.facts["started"] for error in errors] == [True, False, False]
        died, replaced = events.next(DEADLINE), events.next(DEADLINE)
        assert (died.kind, died.worker, died.error.code) == ("died", chip.id, "WORKER_DIED")
        assert died.will_be_replaced and str(died.worker) == "chip 0"
        assert (replaced.kind, replaced.incarnation) == ("replaced", 1)
        assert chip.submit(os.getpid).result(DEADLINE) == replaced.pid
    assert list(events) == []


def test_a_groups_error_names_the_rank_that_died_and_not_the_one_that_lost_its_peer(tmp_path):
    class Rank:
        def __init__(self):
            me = chipfork.context().worker
            os.chdir(tmp_path)
            self.socket = socket.socket(socket.AF_UNIX)
            if me.rank == 0:
                self.socket.bind(str(me.epoch))
                self.socket.listen()
            chipfork.context().barrier()
            if me.rank == 0:
                self.socket = self.socket.accept()[0]
            else:
                self.socket.connect(str(me.epoch))
                # Memory slows the exit, so that the peer fails before the death is reported.
                self.weights = b"x" * (100 << 20)

        def step(self):
            chipfork.context().barrier()
            if chipfork.context().rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            if not self.socket.recv(1):
                raise RuntimeError("the peer closed the connection")

    with chipfork.Runtime(chips=2, restart="group", restart_budget=(99, 1)) as rt:
        ranks, events = rt.group().create(Rank), rt.events()
        for _ in range(4):
            task = ranks.submit("step")
            assert (failure(task).code, failure(task).facts["worker"]) == (
                "WORKER_DIED",
                rt.chips[1].id,
            )
            task.errors(DEADLINE)
            for _ in rt.chips:
                while events.next(DEADLINE).kind != "replaced":
                    pass
            ranks.rebuild()


def test_close_raises_a_crash_that_nobody_waited_for():
    with refused("WORKER_DIED", "status 3"), chipfork.Runtime(hosts=1) as rt:
        rt.hosts[0].submit(os._exit, 3)
    rt.close()
    with refused("CLOSED"):
        rt.hosts[0].submit(int)


def test_an_exception_ends_the_block_at_once_and_is_not_hidden():
    with pytest.raises(ZeroDivisionError), chipfork.Runtime(hosts=1) as rt:
        task, pid = rt.hosts[0].submit(time.sleep, 600), rt.hosts[0].pid
        futures.wait([task], 0)
        raise ZeroDivisionError
    assert futures.wait([task], DEADLINE).done and failure(task).code == "CLOSED"
    assert is_gone(pid)


def test_a_runtime_lives_as_long_as_any_handle():
    host = chipfork.Runtime(hosts=1).hosts[0]
    pid = host.submit(os.getpid).result(DEADLINE)
    del host
    assert is_gone(pid)


def test_a_runtime_that_is_never_closed_warns_of_an_unseen_failure():
    with pytest.warns(RuntimeWarning, match="invalid literal"):
        eventually(chipfork.Runtime(hosts=1).hosts[0].submit(int, "x").done)


def test_a_workers_state_is_dropped_at_the_close():
    output = run_script("""
        class State:
            def __init__(self, worker): pass
            def __del__(self): print("dropped")
        chipfork.Runtime(hosts=1, init=State).close()
    """)
    assert output == "dropped\n"


BUSY = """
    import concurrent.futures, threading, time, warnings
    rt = chipfork.Runtime(hosts=1)
    named, started = rt.posix_shm(1, "int8"), rt.signal()
    rt.hosts[0].write_value(started, 1)
    task = rt.hosts[0].submit(time.sleep, 600)
    started.wait(1)
    report = lambda: print(named.name, rt.hosts[0].pid, rt.inspect()["supervisor"]["pid"], flush=True)
"""


def assert_nothing_is_left(report):
    name, *pids = report.split()
    eventually(lambda: all(map(is_gone, pids)) and not Path("/dev/shm" + name).exists())


def test_an_exit_without_close_leaves_nothing_while_threads_still_wait():
    ending = """
    # Whether a thread sees the task's end before the close does is a race.
    warnings.filterwarnings("ignore", "a runtime was not closed")
    threading.Thread(target=task.exception, daemon=True).start()
    concurrent.futures.wait([task], 0)
    report()
    """
    assert_nothing_is_left(run_script(BUSY + ending))


def test_killing_the_application_leaves_nothing():
    with start_script(BUSY + "    report(); task.result()") as process:
        report = process.stdout.readline()
        process.kill()
    assert_nothing_is_left(report)


@pytest.mark.parametrize("wait", ["task.result()", "rt.close(600)"])
def test_ctrl_c_at_the_terminal_reaches_only_the_application(wait):
    ending = f"""
    try:
        report()
        {wait}
    except KeyboardInterrupt:
        print(task.done(), flush=True)
        os._exit(0)
    """
    process = start_script(BUSY + ending, start_new_session=True)
    report = process.stdout.readline()
    os.killpg(process.pid, signal.SIGINT)
    assert finish(process) == "False\n"
    assert_nothing_is_left(report)


def test_a_forked_copy_is_refused_and_its_exit_harms_nothing():
    output = run_script("""
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        with chipfork.Runtime(hosts=1) as rt:
            named, task = rt.posix_shm(1, "int8"), rt.hosts[0].submit(int)
            if os.fork() == 0:
                for use in task.result, named.numpy, lambda: rt.hosts[0].submit(int):
                    try:
                        use()
                    except chipfork.Error as error:
                        print(error.code)
                with chipfork.Runtime(hosts=1) as own:
                    print(own.hosts[0].submit(abs, -1).result())
                sys.exit()
            assert os.wait()[1] == 0
            print(os.path.exists("/dev/shm" + named.name), rt.hosts[0].submit(len, named).result())
    """)
    assert output.split() == ["CLOSED"] * 3 + ["1", "True", "1"]


@pytest.mark.parametrize("leave, status", [(int, 0), (lambda: sys.exit(7), 7), (lambda: 1 / 0, 1)])
def test_a_kernels_forked_child_exits_and_never_answers_for_the_worker(rt, leave, status):
    def fork():
        if (child := os.fork()) == 0:
            return leave()
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), os.getpid()

    assert rt.hosts[0].submit(fork).result(DEADLINE) == (status, rt.hosts[0].pid)


def test_a_second_restart_waits_for_the_backoff():
    with chipfork.Runtime(hosts=1, restart_backoff=(3600, 3600)) as rt:
        worker = rt.hosts[0]
        kill(rt, worker)
        assert worker.wait_ready(DEADLINE) == 1
        kill(rt, worker)
        with refused("DEADLINE_EXCEEDED"):
            worker.wait_ready(0.3)
